"""One block of a product's outputs, as register tiles of outer products."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes import masks
from autotune.compiler.recipes.vector import expressions, narrow_integers, packing, repair, sums
from autotune.compiler.recipes.vector.sharing import SharedRows, SharedVectors
from autotune.compiler.recipes.vector.writer import Blocks, Span, Writer, count, most, round_up, typed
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
        code, name = self.code, self._array_for(product.total)
        is_packed = pack or isinstance(product.shared, SharedRows)
        in_place = product.tall if isinstance(product.tall, UOp) and not is_packed else None
        with (
            self._with_vectors(name, product) as terms,
            code.scope(f"for (int row = 0; row < {count(self.down)}; row += {self.rows})"),
        ):
            if in_place is None:
                self._pack_rows(name, product, terms)
            for vectors in self._each_tile():
                self._tile(name, in_place, terms, vectors)
        if masks.unmasked(product.total.src[0])[1]:
            repair.redo_nans(code, product.total, self.down, self.across, self._pitch)

    def multiply_integers(self, product: Product, bits: int) -> None:
        code, name = self.code, self._array_for(product.total)
        with self._with_vectors(name, product) as terms:
            narrow = narrow_integers.Operands(code, bits, self.across, terms, self.rows)
            narrow.narrow_vectors()
            with code.scope(f"for (int row = 0; row < {count(self.down)}; row += {self.rows})"):
                self._pack_rows(name, product, terms)
                narrow.narrow_rows()
                for vectors in self._each_tile():
                    cells = self._cells(name, vectors, narrow.words)
                    narrow.tile(vectors)
                    self._add_earlier_blocks(cells, terms)
                    self._keep(cells)

    @contextlib.contextmanager
    def _with_vectors(self, name: str, product: Product) -> Iterator[list[Span]]:
        """Loop over the blocks of terms, with each one's vectors packed."""
        code, shared, blocks = self.code, product.shared, product.terms
        with contextlib.ExitStack() as scopes:
            if shared:
                scopes.enter_context(shared.terms.loop("0", shared.terms.count))
                terms = shared.terms.spans
            else:
                terms = scopes.enter_context(code.blocks(blocks.axes, blocks.limit, blocks.unit))
            if isinstance(shared, SharedVectors):
                shared.point_at_block()
            else:
                packing.pack_vectors(code, f"{name}_vectors", product.wide, self.across, terms)
            yield terms

    def _pack_rows(self, name: str, product: Product, terms: Sequence[Span]) -> None:
        if isinstance(product.shared, SharedRows):
            product.shared.point_at_row(self.down, "row")
        else:
            packing.pack_rows(self.code, f"{name}_rows", product.tall, self.down, "row", self.rows, terms)

    def store(self, products: Sequence[UOp], is_transposed: bool) -> None:
        """Where the output is contiguous along the rows, strips of the sums are transposed first."""
        code = self.code
        if not is_transposed:
            return sums.store(code, [*self.down, *self.across])
        pitch = packing.pitch(self.down)
        with code.scope(f"for (int column = 0; column < {count(self.across)}; column += {code.lanes})"):
            for at, total in enumerate(products):
                strip = code.array(f"strip{at or ''}", code.lanes * pitch)
                with code.scope(f"for (int row = 0; row < {count(self.down)}; row += {code.lanes})"):
                    source = f"{code.name(total)} + row * {self._pitch} + column"
                    packing.transpose(code, f"{strip} + row", pitch, source, self._pitch)
                code.addresses[total] = f"{typed(strip, total)} + lane * {pitch} + {code.position(self.down)}"
            with (
                code.scope(f"for (int lane = 0; lane < LEAST({code.lanes}, {count(self.across)} - column); lane++)"),
                code.at(self.across, "column + lane"),
            ):
                sums.store(code, self.down)

    def _array_for(self, total: UOp) -> str:
        code = self.code
        name = code.array(code.name(total), round_up(round_up(most(self.down), self.rows), code.lanes) * self._pitch)
        place = f"{code.position(self.down)} * {self._pitch} + {code.position(self.across)}"
        code.addresses[total] = f"{typed(name, total)} + {place}"
        return name

    def _each_tile(self) -> Iterator[int]:
        """Loop along a strip of rows: full tiles, then narrower ones for what is left. Yields each one's vectors."""
        code, lanes = self.code, self.code.lanes
        whole, rest = divmod(-(-most(self.across) // lanes), self.vectors)
        widths = [self.vectors if whole else 0, rest, 0 if count(self.across).isdigit() else 1]
        code.line("int column = 0;")
        for vectors in dict.fromkeys(filter(None, widths)):
            reaches = f"column + {(vectors - 1) * lanes} < {count(self.across)}"
            with code.scope(f"for (; {reaches}; column += {vectors * lanes})"):
                yield vectors

    def _cells(self, name: str, vectors: int, kind: str = "vector") -> dict[str, str]:
        """Declare a tile's registers. Returns each one with its place in memory."""
        cells = {
            f"tile{row}_{at}": f"(({kind}*)({name} + (row + {row}) * {self._pitch} + column))[{at}]"
            for row in range(self.rows)
            for at in range(vectors)
        }
        zero = "0.0f" if kind == "vector" else "0"
        self.code.line(f"{kind} {', '.join(f'{cell} = {zero}' for cell in cells)};")
        return cells

    def _tile(self, name: str, unpacked: UOp | None, terms: Sequence[Span], vectors: int) -> None:
        """It goes on from the earlier blocks' sums, so that terms are added one by one, as the default adds them."""
        code, pitch, cells = self.code, self._pitch, self._cells(name, vectors)
        self._add_earlier_blocks(cells, terms)
        with code.each(terms):
            term = code.position(terms)
            code.line(f"const vector *vectors = (vector*)({packing.VECTORS} + {term} * {pitch} + column);")
            code.line("float number;")
            for row in range(self.rows):
                if unpacked is None:
                    code.line(f"number = {packing.ROWS}[{row * packing.pitch(terms)} + {term}];")
                else:
                    with code.at(self.down, f"row + {row}"):
                        code.call(f"{name}_rows", expressions.result().store(unpacked), "&number")
                code.line(" ".join(f"tile{row}_{at} += number * vectors[{at}];" for at in range(vectors)))
        self._keep(cells)

    def _add_earlier_blocks(self, cells: Mapping[str, str], terms: Sequence[Span]) -> None:
        """Add to a tile what earlier blocks of terms have left in memory."""
        code = self.code
        if later := " || ".join(span.first for span in terms if span.first != "0"):
            with code.scope(f"if ({later})"):
                for cell, memory in cells.items():
                    code.line(f"{cell} += {memory};")

    def _keep(self, cells: Mapping[str, str]) -> None:
        for cell, memory in cells.items():
            self.code.line(f"{memory} = {cell};")
