"""An exported store, in place of Redis."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from autotune.db import wire
from autotune.db.export_index import ExportIndex
from autotune.store import KernelRecords
from autotune.types import Kernel, Target


class FileReader:
    """It answers as `Reader` does."""

    def __init__(self, path: Path) -> None:
        self._index = ExportIndex(path)

    def read(self, kernels: Sequence[str]) -> list[KernelRecords]:
        found = map(self._index.records, kernels)
        return [KernelRecords({each.target.key: wire.pack(each) for each in records}, False) for records in found]

    def sizes(self, target: Target, layers: Sequence[str]) -> list[dict[str, tuple[int, ...]]]:
        found = map(self._index.of_layer, layers)
        return [
            {each.kernel: each.sizes for each in records if each.is_lent and each.target.family == target.family}
            for records in found
        ]

    def kernels(self, keys: Sequence[str]) -> list[Kernel]:
        return list(map(self._index.kernel_or_empty, keys))

    def count(self, device: str, is_hit: bool) -> None:
        """No exporter watches a file."""

    def close(self) -> None:
        """The file was read whole, and is closed already."""
