"""The hash by which a record names the compiled code that was verified. Records store it, so it must not change."""

from __future__ import annotations

import hashlib
import pickletools

from autotune.types import digest


def binary_hash(payload: bytes) -> str:
    """`payload` is a pickled program, whose only byte strings are its parts' binaries.

    They are read without unpickling, because a worker never loads tinygrad.
    """
    found = {hashlib.sha256(arg).hexdigest() for _, arg, _ in pickletools.genops(payload) if isinstance(arg, bytes)}
    return digest(*sorted(found)) if found else ""
