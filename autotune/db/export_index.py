"""Find a few kernels' records in an export without decoding the rest, so that a large file costs a program little."""

from __future__ import annotations

import bisect
import functools
import io
import itertools
import re
from collections import defaultdict
from pathlib import Path
from typing import TypeVar

import msgpack

from autotune.db import exports, wire
from autotune.db.exports import Item
from autotune.errors import FormatError, one_line
from autotune.model.kernel import Kernel
from autotune.model.record import Record

T = TypeVar("T")
_KEY_BYTES = 64
# A record's first field is its kernel's key: the field's name, then the header of a string of 64 bytes.
_KERNEL_FIELD = msgpack.packb("kernel") + msgpack.packb("0" * _KEY_BYTES)[:-_KEY_BYTES]


class ExportIndex:
    def __init__(self, path: Path) -> None:
        """Reads the file and tests its checksum. Raises FormatError, as do the other methods."""
        self._path, self._body = path, exports.read_body(path)

    def records(self, kernel: str) -> list[Record]:
        found = (self._record(at) for at in self._by_kernel.get(kernel.encode(), ()))
        return [record for record in found if record.kernel == kernel]

    def of_layer(self, layer: str) -> list[Record]:
        found = (self._record(at) for at in self._by_layer.get(layer.encode(), ()))
        return [record for record in found if record.layer == layer]

    def kernel_or_empty(self, key: str) -> Kernel:
        return self._decode(Kernel, *self._kernels[key]) if key in self._kernels else Kernel(b"")

    @functools.cached_property
    def _by_kernel(self) -> dict[bytes, list[int]]:
        return self._items_by(re.escape(_KERNEL_FIELD) + b"(.{%d})" % _KEY_BYTES)

    @functools.cached_property
    def _by_layer(self) -> dict[bytes, list[int]]:
        return self._items_by(re.escape(msgpack.packb("layer")) + b".([0-9a-f]{16})")

    @functools.cached_property
    def _kernels(self) -> dict[str, tuple[int, int]]:
        bounds = self._bounds("kernels")
        return {self._decode(Kernel, *span).key: span for span in itertools.pairwise(bounds)}

    @functools.cached_property
    def _items(self) -> list[int]:
        return self._bounds("items")

    def _items_by(self, pattern: bytes) -> dict[bytes, list[int]]:
        """The items in which each value of the pattern's group stands. A chance match only costs a decode."""
        found, items = defaultdict(list), self._items
        for match in re.compile(pattern, re.DOTALL).finditer(self._body.data, items[0], items[-1]):
            found[match[1]].append(match.start())
        return found

    def _record(self, position: int) -> Record:
        at = bisect.bisect_right(self._items, position)
        return self._decode(Item, self._items[at - 1], self._items[at]).record

    def _decode(self, kind: type[T], start: int, end: int) -> T:
        return wire.decode(kind, self._body.part(start, end))

    def _bounds(self, field: str) -> list[int]:
        """Where each element of one of the export's lists starts, and where the last ends."""
        reader = msgpack.Unpacker(io.BytesIO(self._body.data), max_buffer_size=exports.LARGEST_BYTES)
        try:
            for _ in range(reader.read_map_header()):
                if reader.unpack() == field:
                    count = reader.read_array_header()
                    return [reader.tell(), *(reader.skip() or reader.tell() for _ in range(count))]
                reader.skip()
        except (ValueError, msgpack.UnpackException) as error:
            raise FormatError(f"{self._path} is damaged: {one_line(error)}") from None
        raise FormatError(f"{self._path} is damaged: it has no {field}")
