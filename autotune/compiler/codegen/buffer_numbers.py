"""Numbers for the buffers that autotune puts into a TinyJit.

tinygrad numbers buffers from 0 in each process and takes two with one number for the same, so a new tensor could land
on a buffer of a JIT that was loaded from a pickle. Numbers from far away stay right in any process that loads them.
"""

from __future__ import annotations

import itertools
import os

_numbers = itertools.count((1 << 48) + (int.from_bytes(os.urandom(3)) << 24))


def far_number() -> int:
    return next(_numbers)
