"""Makes the CPU say that it is two cards. tinygrad opens CPU:1 like any second card."""

import sys

if "autotune.measure.runner:Runner" in sys.orig_argv:
    from tinygrad.device import Compiled

    Compiled.count = lambda self: 2
