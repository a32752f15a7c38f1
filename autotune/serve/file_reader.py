"""Exported stores, in place of Redis or beside it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from autotune.db import wire
from autotune.db.export_index import ExportIndex
from autotune.model.kernel import Kernel
from autotune.model.record import Record, Verdict
from autotune.model.target import Target
from autotune.store import KernelRecords


class FileReader:
    """It answers as `Reader` does, from all the files that it has been given."""

    def __init__(self) -> None:
        self._indexes: dict[Path, ExportIndex] = {}

    def add(self, path: Path) -> None:
        """Read a file whole, or read it again. Raises FormatError, and the earlier files then stay."""
        self._indexes = self._indexes | {path.absolute(): ExportIndex(path)}  # another thread may be reading

    def read(self, kernels: Sequence[str]) -> list[KernelRecords]:
        found = ([record for index in self._indexes.values() for record in index.records(key)] for key in kernels)
        # Of two records for one target, the one that comes last stays.
        return [
            KernelRecords({each.target.key: wire.pack(each) for each in sorted(records, key=merit)}, False)
            for records in found
        ]

    def sizes(self, target: Target, layers: Sequence[str]) -> list[dict[str, tuple[int, ...]]]:
        found = ([record for index in self._indexes.values() for record in index.of_layer(key)] for key in layers)
        return [
            {each.kernel: each.sizes for each in records if each.is_lent and each.target.family == target.family}
            for records in found
        ]

    def kernels(self, keys: Sequence[str]) -> list[Kernel]:
        found = ((index.kernel_or_empty(key) for index in self._indexes.values()) for key in keys)
        return [next((each for each in kernels if each.data), Kernel(b"")) for kernels in found]


def merit(record: Record) -> tuple[bool, bool, int, float]:
    """Which of two records for one kernel and target is used. Seconds from two hosts cannot be compared."""
    speedup = record.default_s / record.tuned_s if record.tuned_s > 0 else 1.0
    return record.verdict is Verdict.TUNED, record.verdict is Verdict.DEFAULT, record.check, speedup
