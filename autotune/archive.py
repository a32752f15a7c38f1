"""The export file: `autotune store` and a newline, then one checksummed document."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from autotune import files, wire
from autotune.errors import FormatError
from autotune.types import Anatomy, Kernel, Progress, Record, Trial

_MAGIC = b"autotune store\n"


@dataclass(frozen=True)
class Item:
    record: Record
    settled: dict[str, float] = field(default_factory=dict)  # the budget that each search has had
    trials: tuple[Trial, ...] = ()
    anatomy: Anatomy | None = None
    progress: Progress | None = None


@dataclass(frozen=True)
class Export:
    items: tuple[Item, ...]
    kernels: tuple[Kernel, ...]
    workloads: dict[str, tuple[str, ...]]  # the kernel keys of each, by name


def write(path: Path, export: Export) -> None:
    files.write_atomically(path, _MAGIC + wire.pack(export))


def read(path: Path) -> Export:
    """All of it, or a FormatError."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    if not data.startswith(_MAGIC):
        raise FormatError(f"{path} is not a file from `autotune store export`")
    try:
        return wire.unpack(Export, data.removeprefix(_MAGIC))
    except FormatError as error:
        raise FormatError(f"{path} was refused: {error}") from None
