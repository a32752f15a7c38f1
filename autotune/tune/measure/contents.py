"""What a buffer holds in one case: a short block that repeats, with a few elements changed.

So a large buffer is filled at the speed of a copy, and any of its elements is known without reading the device.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np

from autotune.compiler.device.launch import Slot
from autotune.tune.measure import inputs

_LEAST_COPY = 1 << 14  # elements. numpy is slow over a shorter block
_MOST_SPELLED_OUT = 1 << 18  # a smaller buffer is quicker to look up whole
_FEW_PLACES = 4


@dataclass(frozen=True, eq=False)
class Contents:
    """Both arrays of elements are raw bits of the slot's type."""

    slot: Slot
    block: np.ndarray
    places: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # in rising order
    changed: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))  # what those hold instead

    def whole(self) -> np.ndarray:
        self.write(raw := inputs.empty(self.slot))
        return raw

    def write(self, raw: np.ndarray, held: Contents | None = None) -> None:
        """`held` is what `raw` holds now, if that is known."""
        if held is not None and held.block is self.block:
            raw[held.places] = self.block[held.places % len(self.block)]
        else:
            rows, rest = self._in_rows(raw)
            rows[:], rest[:] = self._long_block, self._long_block[: len(rest)]
        raw[self.places] = self.changed

    def is_in(self, raw: np.ndarray) -> bool:
        if len(self.places):
            return np.array_equal(bits(raw), bits(self.whole()))
        (rows, rest), block = self._in_rows(bits(raw)), bits(self._long_block)
        return all(np.array_equal(row, block[: len(row)]) for row in (*rows, rest))

    def numbers(self, addresses: np.ndarray) -> np.ndarray:
        """An address outside the buffer gives any number."""
        if len(known := self._numbers) >= self.slot.size:
            return known.take(addresses, mode="clip")
        found = known.take(addresses - addresses // len(known) * len(known))
        changed = inputs.as_numbers(self.changed, self.slot.dtype) if len(self.places) else self.changed
        if len(self.places) > _FEW_PLACES:
            nearest = np.searchsorted(self.places[:-1], addresses)
            return np.where(self.places[nearest] == addresses, changed[nearest], found)
        for place, number in zip(self.places, changed):
            found = np.where(addresses == place, number, found)
        return found

    @functools.cached_property
    def _numbers(self) -> np.ndarray:
        raw = self.whole() if self.slot.size <= max(_MOST_SPELLED_OUT, len(self.block)) else self.block
        return inputs.as_numbers(raw, self.slot.dtype)

    @functools.cached_property
    def _long_block(self) -> np.ndarray:
        repeats = -(-min(_LEAST_COPY, self.slot.size) // len(self.block))
        return np.tile(self.block, repeats) if repeats > 1 else self.block

    def _in_rows(self, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        length = len(self._long_block)
        end = len(raw) // length * length
        return raw[:end].reshape(-1, length), raw[end:]


def bits(raw: np.ndarray) -> np.ndarray:
    return raw.view(f"u{raw.itemsize}")
