"""A clock on which every candidate wins, so that no test depends on what is faster on this machine at this moment.

Kernels still run and are checked. A kernel's first program, its default, keeps the time that it first took.
"""

VARIABLE = "MADE_UP_CLOCK"  # the share of the default's time that any other program takes


def timing(call, share):
    """Wraps `Sandbox._call`."""
    defaults = {}

    def made_up(instance, program, seconds):
        default, default_s = defaults.setdefault(instance, (program.code, seconds))
        return default_s if program.code == default else share * default_s

    def call_on_this_clock(sandbox, method, instance, *args, **options):
        found = call(sandbox, method, instance, *args, **options)
        if method == "times":
            return [made_up(instance, program, seconds) for program, seconds in zip(args[0], found)]
        if method == "glimpse":
            return type(found)(made_up(instance, args[0], found.seconds), is_whole=True)
        return made_up(instance, args[0], found) if method == "time_on_one_thread" else found

    return call_on_this_clock
