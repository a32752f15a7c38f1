"""The hash by which a record names the compiled code that was verified. Records store it, so it must not change."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from autotune.types import digest


def hash_of(binaries: Iterable[bytes]) -> str:
    """Of a program's parts' binaries, as the compiler made them. The thread pool's address is put in only later."""
    found = {hashlib.sha256(each).hexdigest() for each in binaries}
    return digest(*sorted(found)) if found else ""


def binary_hash(payload: bytes) -> str:
    """`payload` is a pickled program, whose only byte strings are its parts' binaries.

    They are read without unpickling, because a worker never loads tinygrad.
    """
    import pickletools

    return hash_of(arg for _, arg, _ in pickletools.genops(payload) if isinstance(arg, bytes))
