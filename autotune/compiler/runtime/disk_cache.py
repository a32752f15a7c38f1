"""The user's own cache of programs and schedules that are ready to load. Many processes may share it.

It holds pickles, as tinygrad's own cache does. So only this machine's compiles fill it, never Redis or an export, and a
file of another user is not read. A damaged, stale or half-written entry is a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tinygrad.uop.ops import UOp

from autotune import settings
from autotune.compiler import version
from autotune.system import cache_folder, files

MOST_BYTES = 128 << 20  # beyond this, the entries that were used longest ago are forgotten
_FORMAT = 1
_TIDY_EVERY_BYTES, _LEAST_FILE_BYTES = 8 << 20, 4096  # reading a full folder takes far longer than writing an entry
_SEAL_BYTES = 32
_untidy_bytes: dict[Path, int] = {}


def name(*depends_on: object) -> str:
    """An entry's name. It also covers tinygrad's code and environment variables, and our own code."""
    everything = _FORMAT, sys.version_info[:2], version.whole_compiler(), version.generators(), depends_on
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:32]


def read(name: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path := _folder() / name, "rb") as file:
        seal, data = file.read(_SEAL_BYTES), file.read()
        if os.fstat(file.fileno()).st_uid == os.geteuid() and seal == _seal(name, data):
            cache_folder.mark_used(path)
            return data
    return None


def write(name: str, data: bytes) -> None:
    """A home that cannot be written only costs the next start its time."""
    folder = _folder()
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        files.write_atomically(folder / name, _seal(name, data) + data)
        _untidy_bytes[folder] = _untidy_bytes.get(folder, _TIDY_EVERY_BYTES) + max(len(data), _LEAST_FILE_BYTES)
        if _untidy_bytes[folder] > _TIDY_EVERY_BYTES:
            _untidy_bytes[folder] = 0
            cache_folder.forget_least_used(folder, MOST_BYTES)


def dumps(graph: UOp, left_out: Sequence[str] = ()) -> bytes:
    """It is empty for a graph that is too deep, or that holds an object of the user's own.

    The strings that are `left_out` must be given to `loads`.
    """
    with contextlib.suppress(pickle.PicklingError, RecursionError, TypeError, AttributeError):
        _Pickler(file := io.BytesIO(), left_out).dump(graph)
        return file.getvalue()
    return b""


def loads(data: bytes | None, left_out: Sequence[str] = ()) -> UOp | None:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, at: int) -> str:
            return left_out[at]

    with contextlib.suppress(Exception):
        return Unpickler(io.BytesIO(data)).load() if data else None
    return None


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, left_out: Sequence[str]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._left_out = left_out

    def persistent_id(self, value: Any) -> int | None:
        return self._left_out.index(value) if type(value) is str and value in self._left_out else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is UOp:  # tinygrad's own way would add the contents of any buffer with the same number
            return UOp, (value.op, value.dtype, value.src, value.arg, value.tag)
        module = value.__module__ if callable(value) else type(value).__module__
        if module.partition(".")[0] not in ("tinygrad", "builtins", "copyreg"):
            raise pickle.PicklingError(module)
        return NotImplemented


def _seal(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _folder() -> Path:
    return settings.home() / "ready"
