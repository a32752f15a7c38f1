"""One block of a product's outputs, as register tiles of outer products."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes import masks
from autotune.compiler.recipes.vector import narrow_integers, packing, repair, sums
from autotune.compiler.recipes.vector.sharing import SharedRows, SharedVectors
from autotune.compiler.recipes.vector.values import (
    FLOAT,
    INT,
    Index,
    Int,
    Pointer,
    Scalar,
    Vector,
    VectorType,
    either,
    floats,
    least,
)
from autotune.compiler.recipes.vector.writer import Blocks, Span, Writer, c_type, count, most, round_up
from autotune.compiler.recipes.weights import Weights


@dataclass(frozen=True)
class Product:
    total: UOp
    wide: UOp | Weights  # the operand that gives the vectors
    tall: UOp | Weights
    terms: Blocks
    shared: SharedVectors | SharedRows | None = None

    @classmethod
    def of(cls, code: Writer, total: UOp, wide: UOp | Weights, tall: UOp | Weights, depth: int) -> Product:
        stored = next((each for each in (wide, tall) if isinstance(each, Weights)), None)
        axes, unit = (stored.axes, stored.period) if stored else (code.loops.reduced_axes(total), 1)
        return cls(total, wide, tall, Blocks(axes, depth, math.lcm(unit, code.lanes)))


@dataclass(frozen=True)
class Block:
    code: Writer
    across: Sequence[Span]  # the axes of the vectors
    down: Sequence[Span]  # the axes of the rows
    vectors: int
    rows: int

    @property
    def _pitch(self) -> int:
        return packing.pitch(self.across)

    def multiply(self, product: Product, pack: bool) -> None:
        code, totals = self.code, self._array_for(product.total)
        is_packed = pack or isinstance(product.shared, SharedRows)
        in_place = product.tall if isinstance(product.tall, UOp) and not is_packed else None
        with self._with_vectors(product) as terms, code.loop("row", count(self.down), self.rows) as row:
            if in_place is None:
                self._pack_rows(product, row, terms)
            for column, vectors in self._each_tile():
                tile = _Tile(code, self._tile_rows(totals, row, column, code.vector), vectors)
                tile.add_earlier_blocks(terms)  # first, so that terms are added one by one, as the default adds them
                with code.each(terms):
                    wide = code.let((packing.VECTORS + code.position(terms) * self._pitch + column).to(code.vector))
                    for at, registers in enumerate(tile.registers):
                        number = self._number(product.total, in_place, terms, row, at)
                        for vector, register in enumerate(registers):
                            code.add(register, number * wide[vector])
                tile.keep()
        if masks.unmasked(product.total.src[0])[1]:
            repair.redo_nans(code, product.total, self.down, self.across, self._pitch)

    def multiply_integers(self, product: Product, bits: int) -> None:
        code, totals = self.code, self._array_for(product.total)
        with self._with_vectors(product) as terms:
            narrow = narrow_integers.Operands(code, bits, self.across, terms, self.rows)
            vectors_span = narrow.narrow_vectors()
            with code.loop("row", count(self.down), self.rows) as row:
                self._pack_rows(product, row, terms)
                rows = narrow.narrow_rows(vectors_span)
                for column, vectors in self._each_tile():
                    tile = _Tile(code, self._tile_rows(totals, row, column, narrow.words), vectors)
                    narrow.multiply(tile.registers, rows, column)
                    tile.add_earlier_blocks(terms)
                    tile.keep()

    def store(self, products: Sequence[UOp], is_transposed: bool) -> None:
        """Where the output is contiguous along the rows, strips of the sums are transposed first."""
        code, lanes = self.code, self.code.lanes
        if not is_transposed:
            return sums.store(code, [*self.down, *self.across])
        pitch = packing.pitch(self.down)
        strips = {total: code.reserve(floats(f"strip{at or ''}"), lanes * pitch) for at, total in enumerate(products)}
        with code.loop("column", count(self.across), lanes) as column:
            for total, strip in strips.items():
                with code.loop("row", count(self.down), lanes) as row:
                    source = code.values_of(total) + row * self._pitch + column
                    packing.transpose(code, strip + row, pitch, source, self._pitch)
            with (
                code.loop("lane", least(lanes, count(self.across) - column)) as lane,
                code.at(self.across, column + lane),
            ):
                for total, strip in strips.items():
                    code.addresses[total] = strip.to(c_type(total)) + lane * pitch + code.position(self.down)
                sums.store(code, self.down)

    def _array_for(self, total: UOp) -> Pointer[Scalar]:
        code, rows = self.code, round_up(most(self.down), self.rows)
        array = code.reserve(code.values_of(total), round_up(rows, code.lanes) * self._pitch)
        start = array.to(c_type(total)) + code.position(self.down) * self._pitch
        code.addresses[total] = start + code.position(self.across)
        return array

    @contextlib.contextmanager
    def _with_vectors(self, product: Product) -> Iterator[list[Span]]:
        """Loop over the blocks of terms, with each one's vectors packed."""
        code, shared = self.code, product.shared
        with contextlib.ExitStack() as scopes:
            if shared:
                scopes.enter_context(shared.terms.loop(0, shared.terms.count))
                terms = shared.terms.spans
            else:
                terms = scopes.enter_context(code.blocks(product.terms))
            if isinstance(shared, SharedVectors):
                shared.point_at_block()
            else:
                packing.pack_vectors(code, f"{code.name(product.total)}_vectors", product.wide, self.across, terms)
            yield terms

    def _pack_rows(self, product: Product, row: Index, terms: Sequence[Span]) -> None:
        if isinstance(product.shared, SharedRows):
            product.shared.point_at_row(self.down, row)
        else:
            name = f"{self.code.name(product.total)}_rows"
            packing.pack_rows(self.code, name, product.tall, self.down, row, self.rows, terms)

    def _tile_rows(self, totals: Pointer[Scalar], row: Int, column: Int, kind: VectorType) -> list[Pointer[Vector]]:
        return [(totals + (row + at) * self._pitch + column).to(kind) for at in range(self.rows)]

    def _number(self, total: UOp, in_place: UOp | None, terms: Sequence[Span], row: Index, at: int) -> Scalar:
        """The present term of the rows' operand, `at` rows below `row`. It has been packed, unless it is `in_place`."""
        code = self.code
        if in_place is None:
            return code.let(packing.ROWS[at * packing.pitch(terms) + code.position(terms)])
        number = code.variable(FLOAT)
        with code.at(self.down, row + at):
            code.evaluate(f"{code.name(total)}_rows", in_place, number)
        return number

    def _each_tile(self) -> Iterator[tuple[Int, int]]:
        """Loop along a strip of rows: full tiles, then narrower ones for what is left. Yields columns and vectors."""
        code, lanes, columns = self.code, self.code.lanes, count(self.across)
        whole, rest = divmod(-(-most(self.across) // lanes), self.vectors)
        widths = [self.vectors if whole else 0, rest, 0 if isinstance(columns, int) else 1]
        column = code.variable(INT, "column", 0)
        for vectors in dict.fromkeys(filter(None, widths)):
            with code.loop_while(column, column + (vectors - 1) * lanes < columns, vectors * lanes):
                yield column, vectors


class _Tile:
    """Rows of vector registers, which start at zero, and their places in the array of a block's sums."""

    def __init__(self, code: Writer, rows: Sequence[Pointer[Vector]], vectors: int) -> None:
        self._code, kind = code, rows[0].type.element
        self.registers = [
            [code.variable(kind, f"tile{row}_{at}", 0) for at in range(vectors)] for row in range(len(rows))
        ]
        self._places = [(each[at], row[at]) for each, row in zip(self.registers, rows) for at in range(vectors)]

    def add_earlier_blocks(self, terms: Sequence[Span]) -> None:
        """Add what earlier blocks of terms have left in memory."""
        if starts := [span.first for span in terms if isinstance(span.first, Int)]:
            with self._code.when(either(*starts)):
                for register, place in self._places:
                    self._code.add(register, place)

    def keep(self) -> None:
        for register, place in self._places:
            self._code.set(place, register)
