"""Makes the CPU say that it is two GPUs. tinygrad opens CPU:1 like any second GPU.

The one that UNSUPPORTED_CARD names fails to open, in the words that tinygrad has for an integrated AMD GPU.
"""

import os

import quick_start

quick_start.install()
quick_start.install_outside_pytest()


def pretend(runner):
    """Only in the process that holds the device, which is the one that makes a Runner."""
    from tinygrad.device import Compiled

    def init(self, device, *args, stock=Compiled.__init__, **options):
        assert device != os.environ.get("UNSUPPORTED_CARD"), "Unsupported arch: gfx1036"
        stock(self, device, *args, **options)

    def start(self, stock=runner.Runner.__init__):
        Compiled.count, Compiled.__init__ = lambda self: 2, init
        stock(self)

    runner.Runner.__init__ = start


quick_start.after_import("autotune.tune.measure.runner", pretend)
