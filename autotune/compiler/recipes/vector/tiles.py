"""Matrix products and convolutions, as register tiles of outer products.

One operand is packed, so that a vector of its values lies together. Packing evaluates whatever is fused into it, such
as padding, a change of type or an exponential, once for a whole block. The other is read one number at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.products import Operand, operands
from autotune.compiler.recipes.vector import expressions, packing, sums
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.writer import (
    LANES,
    Span,
    Writer,
    block_sizes,
    count,
    is_clang,
    most,
    round_up,
    vector_unit,
)

NUMBERS = {
    "side": (0, 1),  # which operand gives the vectors
    "lanes": LANES,
    "vectors": (1, 2, 3, 4),  # a tile is this many vectors wide, and has this many rows
    "rows": (2, 3, 4, 5, 6, 7, 8, 12),
    "width": (32, 64, 128, 256, 512),  # a block's limits, in outputs and in terms
    "height": (64, 128, 256, 512, 1024),
    "depth": (64, 128, 256, 512, 1024),
    "pack": (0, 1),  # whether the rows' operand is packed too
}
_FLOATS_OF_SUMS, _PACKED = 128 << 10, 64 << 10  # what a first try aims for, to stay in the second-level cache
# What moving one element costs, in the time of one vector's multiply and add.
_COPY, _TRANSPOSE, _SCALAR_COPY = 0.2, 0.4, 2.0


def first_tries(loops: KernelLoops) -> FirstTries:
    """One for each side. The side that is expected to be slower promises less."""
    lanes, registers = vector_unit(loops.renderer)
    if products := _products(loops, 0):
        firsts = (_first_try(loops, side, lanes, registers) for side in (0, 1))
        tries = [(numbers, _cost(loops, **numbers)) for numbers in firsts]
        least = min(cost for _, cost in tries)
        worth = min(1.0, min(volume(side.axes) for side in next(iter(products.values()))) / 8)
        for numbers, cost in sorted(tries, key=lambda each: each[1]):
            yield numbers, worth * (least / cost) ** 4


def build(
    loops: KernelLoops, side: int, lanes: int, vectors: int, rows: int, width: int, height: int, depth: int, pack: int
) -> VectorSource:
    if not (products := _products(loops, side)):
        raise Unfit("none of its sums is a matrix product")
    code, (wide, tall) = Writer(loops, lanes), next(iter(products.values()))
    with (
        code.blocks([axis for axis in loops.outputs if axis not in (*wide.axes, *tall.axes)], 1) as batch,
        code.blocks(wide.axes, width, vectors * lanes) as across,
        code.blocks(tall.axes, height, rows) as down,
        code.each(batch),
    ):
        block = _Block(code, across, down, vectors, rows)
        for total in loops.sums:
            if total in products:
                block.multiply(total, *products[total], depth, bool(pack))
            else:
                sums.along_terms(code, total, [*down, *across], 4)
        block.store(list(products), is_transposed=bool(side))
    return code.source("tiles")


@dataclass(frozen=True)
class _Block:
    code: Writer
    across: Sequence[Span]  # the axes of the vectors
    down: Sequence[Span]  # the axes of the rows
    vectors: int
    rows: int

    @property
    def _pitch(self) -> int:
        return packing.pitch(self.across)

    def multiply(self, total: UOp, wide: Operand, tall: Operand, depth: int, pack: bool) -> None:
        code, lanes = self.code, self.code.lanes
        name = code.array(code.name(total), round_up(round_up(most(self.down), self.rows), lanes) * self._pitch)
        code.addresses[total] = f"{name} + {code.position(self.down)} * {self._pitch} + {code.position(self.across)}"
        with code.blocks(code.loops.reduced_axes(total), depth, lanes) as terms:
            packing.pack_vectors(code, f"{name}_vectors", wide.value, self.across, terms)
            with code.scope(f"for (int row = 0; row < {count(self.down)}; row += {self.rows})"):
                if pack:
                    packing.pack_rows(code, f"{name}_rows", tall.value, self.down, "row", self.rows, terms)
                code.line("int column = 0;")
                for vectors in self._tile_widths():
                    reaches = f"column + {(vectors - 1) * lanes} < {count(self.across)}"
                    with code.scope(f"for (; {reaches}; column += {vectors * lanes})"):
                        self._tile(name, None if pack else tall.value, terms, vectors)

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
                code.addresses[total] = f"{strip} + lane * {pitch} + {code.position(self.down)}"
            with (
                code.scope(f"for (int lane = 0; lane < LEAST({code.lanes}, {count(self.across)} - column); lane++)"),
                code.at(self.across, "column + lane"),
            ):
                sums.store(code, self.down)

    def _tile_widths(self) -> list[int]:
        """The full tile, then narrower ones for what a block leaves over."""
        whole, rest = divmod(-(-most(self.across) // self.code.lanes), self.vectors)
        widths = [self.vectors if whole else 0, rest, 0 if count(self.across).isdigit() else 1]
        return list(dict.fromkeys(filter(None, widths)))

    def _tile(self, name: str, unpacked: UOp | None, terms: Sequence[Span], vectors: int) -> None:
        code, pitch = self.code, self._pitch
        cells = {
            f"tile{row}_{at}": f"((vector*)({name} + (row + {row}) * {pitch} + column))[{at}]"
            for row in range(self.rows)
            for at in range(vectors)
        }
        code.line(f"vector {', '.join(f'{cell} = 0.0f' for cell in cells)};")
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
        if later := " || ".join(span.first for span in terms if span.first != "0"):
            with code.scope(f"if ({later})"):
                for cell, memory in cells.items():
                    code.line(f"{cell} += {memory};")
        for cell, memory in cells.items():
            code.line(f"{memory} = {cell};")


def _products(loops: KernelLoops, side: int) -> dict[UOp, tuple[Operand, Operand]]:
    """The heaviest product, and the others that have its axes. Each has the vectors' operand first."""
    heaviest_first = sorted(loops.sums, key=lambda total: -volume(total.src[0].ranges))
    found = {total: pair for total in heaviest_first if (pair := operands(loops, total))}
    axes = [[each.axes for each in pair] for pair in found.values()]
    return {total: (pair[side], pair[1 - side]) for (total, pair), own in zip(found.items(), axes) if own == axes[0]}


def _first_try(loops: KernelLoops, side: int, lanes: int, registers: int) -> dict[str, int]:
    """The largest tile that the registers hold, in blocks that waste few lanes and stay in the cache."""
    products = _products(loops, side)
    wide, tall = next(iter(products.values()))
    width = min((256, 128, 512), key=lambda each: _padded(wide.axes, each, lanes) * (1 if each == 256 else 1.05))
    block = round_up(math.prod(block_sizes(wide.axes, width, lanes)), lanes)
    vectors = min(block // lanes, 2 if registers < 32 else 4 if lanes == LANES[-1] else 3)

    def largest(name: str, limit: int) -> int:
        return max((each for each in NUMBERS[name] if each <= limit), default=NUMBERS[name][0])

    rows = largest("rows", min((registers - 1) // vectors - 1, volume(tall.axes)))
    height, depth = largest("height", _FLOATS_OF_SUMS // block // len(products)), largest("depth", _PACKED // block)
    is_plain = all(
        each.value.op is Ops.INDEX and each.value.src[1].op is not Ops.WHERE for _, each in products.values()
    )
    return dict(zip(NUMBERS, (side, lanes, vectors, rows, width, height, depth, int(not is_plain))))


def _cost(loops: KernelLoops, side: int, lanes: int, rows: int, width: int, height: int, pack: int, **_: int) -> float:
    """Roughly, in the time of one vector's multiply and add."""
    cost = 0.0
    for total, (wide, tall) in _products(loops, side).items():
        axes, columns, all_rows = loops.reduced_axes(total), volume(wide.axes), volume(tall.axes)

        def to_copy(value: UOp, axis: UOp) -> float:
            return _SCALAR_COPY if loops.step(value, axis) else _COPY + 2 / size(axis)

        by_rows = packing.goes_by_rows(loops, wide.value, wide.axes, axes)
        to_pack = _TRANSPOSE + to_copy(wide.value, axes[-1]) if by_rows else to_copy(wide.value, wide.axes[-1])
        each_term = _padded(wide.axes, width, lanes) / lanes * round_up(all_rows, rows)
        each_term += to_pack * columns * math.ceil(all_rows / height)
        each_term += (to_copy(tall.value, axes[-1]) if pack else _COPY) * all_rows * math.ceil(columns / width)
        cost += each_term * volume(axes) + side * _TRANSPOSE * columns * all_rows
    return cost


def _padded(axes: Sequence[UOp], width: int, lanes: int) -> int:
    """How many lanes the blocks of these axes take."""
    block = math.prod(block_sizes(axes, width, lanes))
    whole, rest = divmod(volume(axes), block)
    return whole * round_up(block, lanes) + round_up(rest, lanes)


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
