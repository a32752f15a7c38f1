"""A vector kernel keeps its scratch memory on the stack, so the process that runs it must have room there."""

from __future__ import annotations

import resource
import threading

MOST_SCRATCH_BYTES = 1 << 20
_LEAST_BYTES = 4 * MOST_SCRATCH_BYTES
TOO_SMALL = f"a vector kernel needs a stack of {_LEAST_BYTES >> 20} MB"


def has_room() -> bool:
    of_threads = threading.stack_size()
    threading.stack_size(of_threads)  # asking for it resets it
    return not any(0 < each < _LEAST_BYTES for each in (of_threads, resource.getrlimit(resource.RLIMIT_STACK)[0]))
