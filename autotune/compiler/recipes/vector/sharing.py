"""Pack one of a product's operands once, in a phase of its own, for all tasks to read."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.vector import packing
from autotune.compiler.recipes.vector.tasks import TaskWriter
from autotune.compiler.recipes.vector.units import Numbered, Units, first_position
from autotune.compiler.recipes.vector.values import Index
from autotune.compiler.recipes.vector.writer import Blocks, Span, count, most, round_up
from autotune.compiler.recipes.weights import Weights

NOTHING, VECTORS, ROWS = 0, 1, 2  # what is shared
_TO_PACK = 8  # an element, in operations


class SharedVectors:
    """Each block of outputs and of terms lies as `packing.pack_vectors` leaves it."""

    def __init__(self, code: TaskWriter, name: str, value: UOp | Weights, across: Units, terms: Blocks) -> None:
        self._code, self._across, self.terms = code, across, Units(code, terms)
        self._floats = round_up(most(self.terms.spans), code.lanes) * packing.pitch(across.spans)
        self._start = code.shared(everything := across.most * self.terms.most * self._floats)
        with code.phase(_TO_PACK * everything, across, self.terms):
            self.point_at_block()
            packing.pack_vectors(code, f"{name}_vectors", value, across.spans, self.terms.spans)

    def point_at_block(self) -> None:
        block = self._across.number * self.terms.most + self.terms.number
        self._code.point_at(packing.VECTORS, self._start + block * self._floats)


class SharedRows:
    """Each block of terms has a row for every output. A tile may start at any row, so the last is repeated."""

    def __init__(
        self, code: TaskWriter, name: str, value: UOp | Weights, axes: Sequence[UOp], rows: int, terms: Blocks
    ) -> None:
        self._code, self.terms, outputs = code, Units(code, terms), [code.whole(axis) for axis in axes]
        spare = 2 * rows - 2
        strips = Numbered(code, (count(outputs) + spare) // rows, (most(outputs) + spare) // rows, rows)
        self._rows, self._pitch = strips.most * rows, packing.pitch(self.terms.spans)
        self._start = code.shared(everything := self.terms.most * self._rows * self._pitch)
        with code.phase(_TO_PACK * everything, strips, self.terms):
            self._point_at(first := strips.number * rows)
            packing.pack_rows(code, f"{name}_rows", value, outputs, first, rows, self.terms.spans)

    def point_at_row(self, block: Sequence[Span], row: Index) -> None:
        self._point_at(first_position(self._code, block) + row)

    def _point_at(self, row: Index) -> None:
        place = self._start + (self.terms.number * self._rows + row) * self._pitch
        self._code.point_at(packing.ROWS, place)
