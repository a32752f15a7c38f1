"""The export file: `autotune store` and a newline, then one checksummed document."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, ClassVar, TypeVar

from autotune.db import wire
from autotune.errors import AutotuneError, FormatError
from autotune.model.kernel import Kernel
from autotune.model.progress import Progress
from autotune.model.record import Record
from autotune.model.structure import KernelStructure
from autotune.model.trial import Trial
from autotune.system import files

T = TypeVar("T")
_MAGIC = b"autotune store\n"
LARGEST_BYTES = 1 << 30  # a file is decoded whole, in memory
_TOO_LARGE = "an export may hold at most 1 GiB; export it in parts, with --target or --workload"


@dataclass(frozen=True)
class Item:
    record: Record
    settled: dict[str, float] = field(default_factory=dict)  # the budget that each search has had
    trials: tuple[Trial, ...] = ()
    structure: KernelStructure | None = None
    progress: Progress | None = None


@dataclass(frozen=True)
class Export:
    FORMAT: ClassVar[int] = 2

    items: tuple[Item, ...]
    kernels: tuple[Kernel, ...]
    workloads: dict[str, tuple[str, ...]]  # the kernel keys of each, by name


def write(path: Path, export: Export) -> None:
    data = _MAGIC + wire.pack(export)
    if len(data) > LARGEST_BYTES:
        raise AutotuneError(f"{path} was not written: {_TOO_LARGE}")
    files.write_atomically(path, data)


def read(path: Path) -> Export:
    """Read a whole export. Raises FormatError if any part of it is damaged."""
    return _read(path, lambda data: wire.unpack(Export, data))


def read_body(path: Path) -> wire.Body:
    """An export's document, checked but not decoded."""
    return _read(path, lambda data: wire.checked_body(Export, data))


def _read(path: Path, unpack: Callable[[bytes], T]) -> T:
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) == _MAGIC:
                return unpack(_read_within_limit(file))
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise FormatError(f"cannot read {path}: it does not fit in memory") from None
    except FormatError as error:
        raise FormatError(f"{path} was refused: {error}") from None
    raise FormatError(f"{path} is not a file from `autotune store export`")


def _read_within_limit(file: BinaryIO) -> bytes:
    """Read the rest of the file. A pipe, which does not tell its size, goes by chunks."""
    stated_size, size, chunks = os.fstat(file.fileno()).st_size, len(_MAGIC), []
    while max(stated_size, size) <= LARGEST_BYTES and (chunk := file.read(max(stated_size - size, 1 << 20))):
        size += len(chunk)
        chunks.append(chunk)
    if max(stated_size, size) > LARGEST_BYTES:
        raise FormatError(_TOO_LARGE)
    return b"".join(chunks)
