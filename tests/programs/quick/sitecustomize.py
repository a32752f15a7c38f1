"""Makes the processes that the tests start quicker: short slices and pauses, one compile process, and a quick start.

Each compile process takes a second to start. The `measurer` fixture and the tests that set their own PYTHONPATH keep
one for each core.
"""

import functools
import gc
import os
import sys

_HOT_AFTER_TRIES = 400
_SHORT_LIVED = {
    "autotune.compiler.codegen.lowering:Lowerer",
    "autotune.measure.runner:Runner",
    "autotune.workloads.builtin",
}
_SHORT_LIVED |= {"layer.py", "growing.py", "run_model.py", "sized.py", "endless.py", "gated.py"}


def _compile_only_hot_rules():
    """tinygrad compiles each rewrite rule when it is first tried, which is a third of a short process's time."""
    from tinygrad.uop import ops, upat

    compile_rule = upat.upat_compile

    @functools.cache
    def interpret_at_first(pattern, action):
        match, tries = ops.upat_interpret(pattern, action), 0

        def counted(node, context):
            nonlocal match, tries
            if (tries := tries + 1) == _HOT_AFTER_TRIES:
                match = compile_rule(pattern, action) or match
            return match(node, context)

        return counted

    upat.upat_compile = interpret_at_first


gc.set_threshold(50_000)
if _SHORT_LIVED & {*sys.orig_argv, os.path.basename(sys.argv[0])}:
    _compile_only_hot_rules()
elif {"worker", "tune", "compare", "policy", "replay", "verify", "collect"} & set(sys.orig_argv):
    from autotune.fleet import health, schedule
    from autotune.measure import measurer

    schedule.SLICE_S = 1.0
    measurer.MOST_PROCESSES = 1
    measurer._RECOVERY_S = 0.1
    health._FIRST_PAUSE_S = 0.5
