"""One block of a product's outputs, as register tiles of outer products."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes import masks
from autotune.compiler.recipes.loops import volume
from autotune.compiler.recipes.vector import narrow_integers, packing, repair, sums
from autotune.compiler.recipes.vector.addresses import Strided, firsts
from autotune.compiler.recipes.vector.prefetch import Cursor, Matrix
from autotune.compiler.recipes.vector.sharing import SharedRows, SharedVectors
from autotune.compiler.recipes.vector.units import first_position
from autotune.compiler.recipes.vector.values import (
    FLOAT,
    INT,
    LONG,
    Index,
    Int,
    Pointer,
    Scalar,
    Vector,
    VectorType,
    divided_up,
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


class _Rows(NamedTuple):
    """Where a strip's rows have their first terms. Packed rows need only the first's."""

    starts: Sequence[Pointer[Scalar]]
    load: Strided | None  # None if they have been packed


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

    def multiply(self, product: Product, pack: bool, then_store: bool = False) -> None:
        """With `then_store`, each strip of rows is finished as soon as it has all its terms, while it is in cache."""
        code = self.code
        is_packed = pack or isinstance(product.shared, SharedRows)
        in_place = product.tall if isinstance(product.tall, UOp) and not is_packed else None
        with self._with_vectors(product) as terms:
            is_whole = most(terms) == volume(span.axis for span in terms)
            totals = code.values_of(product.total)
            if then_store and is_whole:
                code.reserve(totals, self.rows * self._pitch)
            else:
                self._array_for(product.total)
            tiles = divided_up(count(self.across), self.vectors * code.lanes)
            wide, tall = self._to_prefetch(product, terms)
            cursors = [wide.next_block(tiles * divided_up(count(self.down), self.rows))] if wide else []
            with code.loop("row", count(self.down), self.rows) as row:
                strip = code.let(totals if then_store and is_whole else totals + row * self._pitch, "sums")
                if in_place is None:
                    self._pack_rows(product, row, terms)
                cursors += [tall.next_rows(row, self.rows, tiles)] if tall else []
                self._multiply_strip(product.total, in_place, strip, row, terms, cursors)
                if then_store:
                    self._store_strip(product.total, strip, row, terms)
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
                    tile = _Tile(code, self._tile_rows(totals + row * self._pitch, column, narrow.words), vectors)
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

    def _multiply_strip(
        self,
        total: UOp,
        in_place: UOp | None,
        strip: Pointer[Scalar],
        row: Index,
        terms: Sequence[Span],
        cursors: Sequence[Cursor],
    ) -> None:
        """In a function of its own, if it needs only pointers. Among other loops, clang may spill a tile to memory."""
        code, rows = self.code, self._row_pointers(in_place, terms, row)
        bounds = [each for span in (*self.across, *terms) for each in (span.first, span.count) if isinstance(each, Int)]
        given = [strip, packing.VECTORS, *(rows.starts if rows else ()), *bounds, *(each.pointer for each in cursors)]
        with code.apart(f"{code.name(total)}_strip", given) if rows else contextlib.nullcontext():
            for column, vectors in self._each_tile():
                for cursor in cursors:
                    cursor.fetch_some()
                tile = _Tile(code, self._tile_rows(strip, column, code.vector), vectors)
                tile.add_earlier_blocks(terms)  # first, so that terms are added one by one, as the default adds them
                for term, numbers in self._each_term(total, in_place, rows, terms, row):
                    wide = code.let((packing.VECTORS + column + term * self._pitch).to(code.vector))
                    for number, registers in zip(numbers, tile.registers):
                        for vector, register in enumerate(registers):
                            code.add(register, number * wide[vector])
                tile.keep()

    def _to_prefetch(self, product: Product, terms: Sequence[Span]) -> tuple[Matrix | None, Matrix | None]:
        """The operands of the vectors and of the rows. One that is shared has just been packed."""
        wide, tall = (
            None if isinstance(product.shared, shared) else Matrix.of(self.code, value, outputs, terms)
            for value, outputs, shared in (
                (product.wide, self.across, SharedVectors),
                (product.tall, self.down, SharedRows),
            )
        )
        return wide if wide and wide.fits_the_cache else None, tall if tall and tall.has_short_runs else None

    def _store_strip(self, total: UOp, strip: Pointer[Scalar], row: Index, terms: Sequence[Span]) -> None:
        code = self.code
        everything = count([code.whole(span.axis) for span in terms])
        with (
            code.when(first_position(code, terms) + count(terms) > everything - 1),
            code.loop("at", least(self.rows, count(self.down) - row), unroll=False) as at,
            code.at(self.down, row + at),
        ):
            code.addresses[total] = strip + at * self._pitch + code.position(self.across)
            sums.store(code, self.across)

    def _tile_rows(self, strip: Pointer[Scalar], column: Int, kind: VectorType) -> list[Pointer[Vector]]:
        return [(strip + at * self._pitch + column).to(kind) for at in range(self.rows)]

    def _row_pointers(self, in_place: UOp | None, terms: Sequence[Span], row: Index) -> _Rows | None:
        """None if the rows' operand is more than a plain load. Rows past the end repeat the last."""
        code = self.code
        if in_place is None:
            return _Rows([code.let(packing.ROWS, "numbers")], None)
        if not (load := Strided.of(in_place)) or in_place.src[1].op is Ops.WHERE:
            return None
        starts = [code.variable(FLOAT.pointer) for _ in range(self.rows)]
        for at, start in enumerate(starts):
            with code.at(self.down, row + at):
                code.set(start, load.address(code, firsts(terms)))
        return _Rows(starts, load)

    def _each_term(
        self, total: UOp, in_place: UOp | None, rows: _Rows | None, terms: Sequence[Span], row: Index
    ) -> Iterator[tuple[Index, Iterable[Scalar]]]:
        """Loop over a block of terms. Yields the term's number, and its value in each row."""
        code = self.code
        if rows is None:
            assert in_place is not None
            with code.each(terms):
                yield code.position(terms), (self._evaluated(total, in_place, row + at) for at in range(self.rows))
            return
        # The inner axes that lie evenly in memory make one loop.
        steps = (rows.load.step(terms[at:]) if rows.load else 1 for at in range(len(terms)))
        cut, step = next((at, step) for at, step in enumerate(steps) if step is not None)
        outer, inner = terms[:cut], count(terms[cut:])
        offset: Index = 0
        with contextlib.ExitStack() as scopes:
            for span in outer:
                assert rows.load
                index = scopes.enter_context(
                    code.loop(code.name(span.axis), span.first + span.count, 1, span.first, False)
                )
                offset = offset + LONG.cast(index - span.first) * rows.load.strides[span.axis]
            term = LONG.named("term")
            code.pragma("clang loop unroll_count(2)")  # left to itself, clang may unroll until the tile spills
            with code.loop_while(term, term < inner, 1, start=0):
                packed = [rows.starts[0] + at * packing.pitch(terms) for at in range(self.rows)]
                numbers = (code.let((start + offset)[term * step]) for start in (rows.starts if rows.load else packed))
                yield code.position(outer) * inner + term if outer else term, numbers

    def _evaluated(self, total: UOp, value: UOp, row: Index) -> Scalar:
        code, number = self.code, self.code.variable(FLOAT)
        with code.at(self.down, row):
            code.evaluate(f"{code.name(total)}_rows", value, number)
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
