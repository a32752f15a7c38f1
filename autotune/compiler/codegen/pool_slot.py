"""How a kernel finds the thread pool. Its binary has a marked slot, which gets the pool's address as it is loaded.

Stock tinygrad leaves the slot empty, and the kernel then does its tasks itself. Saved JITs hold such binaries, so
`INTERFACE` and the mark are a stored format.
"""

from __future__ import annotations

import struct

OWN_SCRATCH_BYTES = 1 << 20  # that each thread has
INTERFACE = """\
typedef void phase(const void* job, int first, int end, float* own);
struct pool { void (*run)(struct pool*, phase*, const void* job, int tasks, float* own); int threads; };"""
_MARK = "autotune pool v1"
SLOT = (
    "__attribute__((used)) static const volatile "
    f'struct {{ char mark[{len(_MARK)}]; struct pool* pool; }} slot = {{"{_MARK}", 0}};'
)
EMPTY = _MARK.encode() + bytes(8)


def is_in(binary: bytes) -> bool:
    return EMPTY in binary


def filled(binary: bytes, address: int) -> bytes:
    return binary.replace(EMPTY, _MARK.encode() + struct.pack("P", address))
