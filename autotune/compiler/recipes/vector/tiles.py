"""Matrix products and convolutions, as register tiles of outer products.

One operand is packed, so that a vector of its values lies together. Packing evaluates whatever is fused into it, such
as padding, a change of type or an exponential, once for a whole block. The other is read one number at a time.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes import masks
from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.products import Operand, matrix_products
from autotune.compiler.recipes.vector import instructions, packing, prefetch, sharing, sums, tasks
from autotune.compiler.recipes.vector.code import LANES
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.tile_block import Block, Product
from autotune.compiler.recipes.vector.units import Units
from autotune.compiler.recipes.vector.writer import (
    CACHE_LINE,
    Blocks,
    Span,
    Writer,
    block_sizes,
    is_clang,
    round_up,
    vector_unit,
)
from autotune.compiler.recipes.weights import Weights, weights_of
from autotune.model.numbers import Choice, Size, switch

NUMBERS = {
    "side": Choice((0, 1), default=0, settled=True),  # which operand gives the vectors
    "lanes": Size(LANES, default=4),
    "vectors": Size((1, 2, 3, 4), default=1),  # a tile is this many vectors wide, and has this many rows
    "rows": Size((2, 3, 4, 5, 6, 7, 8, 12), default=2),
    "width": Size((32, 64, 128, 256, 512), default=32),  # a block's limits, in outputs and in terms
    "height": Size((64, 128, 256, 512, 1024), default=64),
    "depth": Size((64, 128, 256, 512, 1024), default=64),
    "pack": switch(),  # whether the rows' operand is packed too
    "unpack": switch(settled=True),  # whether quantised weights are unpacked with vector code
    "bits": Choice((16, 8), default=16, settled=True),  # of the numbers that a sum of integers is narrowed to
    "grain": tasks.GRAIN,
    # The operand that is packed once for all tasks.
    "share": Choice((sharing.NOTHING, sharing.VECTORS, sharing.ROWS), default=sharing.NOTHING, settled=True),
}
_Spans = tuple[list[Span], list[Span]]  # of a block, across and down
_MOST_SHARED = 1 << 20  # floats
_FLOATS_OF_SUMS, _PACKED = 128 << 10, 64 << 10  # what a first try aims for, to stay in the second-level cache
_FEW_ROWS = 320  # so few that waiting for the other operand shows, unless its blocks are prefetched
_FAR_APART = 1.25  # how much longer a tile takes if each term of its rows is in another cache line
# What moving one element costs, in the time of one vector's multiply and add.
_COPY, _TRANSPOSE, _SCALAR_COPY = 0.2, 0.4, 2.0


def first_tries(loops: KernelLoops) -> FirstTries:
    """One for each side. The side that is expected to be slower promises less."""
    lanes, registers = vector_unit(loops.renderer)
    if products := matrix_products(loops, 0):
        firsts = (_first_try(loops, side, lanes, registers) for side in (0, 1))
        tries = [(numbers, _cost(loops, **numbers)) for numbers in firsts]
        least = min(cost for _, cost in tries)
        worth = min(1.0, min(volume(side.axes) for side in next(iter(products.values()))) / 8)
        for numbers, cost in sorted(tries, key=lambda each: each[1]):
            share = _to_share(loops, **numbers)
            yield from tasks.with_and_without(loops, numbers, worth * (least / cost) ** 4, share=share)


def build(
    loops: KernelLoops,
    side: int,
    lanes: int,
    vectors: int,
    rows: int,
    width: int,
    height: int,
    depth: int,
    pack: int,
    unpack: int,
    bits: int,
    grain: int,
    share: int,
) -> VectorSource:
    if not (products := matrix_products(loops, side)):
        raise Unfit("none of its sums is a matrix product")
    code, (wide, tall) = tasks.writer(loops, lanes, grain), next(iter(products.values()))
    # Outputs that repeat the products lie inside a block, where they share them.
    repeats = [axis for axis in loops.outputs if unpack and all(axis not in total.ranges for total in loops.sums)]
    batch = [axis for axis in loops.outputs if axis not in (*wide.axes, *tall.axes, *repeats)]
    ours = {}
    for total, pair in products.items():
        first, second = ((unpack and _stored(loops, total, each)) or each.value for each in pair)
        ours[total] = Product.of(code, total, first, second, depth)
    across, down = Blocks(wide.axes, width, vectors * lanes), Blocks(tall.axes, height, rows)
    if isinstance(code, tasks.TaskWriter):
        each_block = _in_tasks(code, batch, across, down, ours, share)
    else:
        each_block = _in_turn(code, batch, across, down)
    with each_block as spans:
        block, last = Block(code, *spans, vectors, rows), loops.sums[-1]
        is_plain = last in products and dtypes.is_float(last.dtype) and not masks.unmasked(last.src[0])[1]
        by_strips = is_plain and not side and not repeats
        for total in loops.sums:
            if total not in products:
                sums.along_terms(code, total, [*block.down, *block.across], 4)
            elif dtypes.is_int(total.dtype):
                block.multiply_integers(ours[total], bits)
            else:
                block.multiply(ours[total], bool(pack), by_strips and total is last)
        if not by_strips:
            with code.each([code.whole(axis) for axis in repeats]):
                block.store(list(products), is_transposed=bool(side))
    return code.source("tiles")


@contextlib.contextmanager
def _in_turn(code: Writer, batch: Sequence[UOp], across: Blocks, down: Blocks) -> Iterator[_Spans]:
    with (
        code.blocks(Blocks(batch, 1)) as outer,
        code.blocks(across) as columns,
        code.blocks(down) as rows,
        code.each(outer),
    ):
        yield columns, rows


@contextlib.contextmanager
def _in_tasks(
    code: tasks.TaskWriter,
    batch: Sequence[UOp],
    across: Blocks,
    down: Blocks,
    products: dict[UOp, Product],
    share: int,
) -> Iterator[_Spans]:
    """Tasks go along the operand that is not shared, so that it too is packed once. `products` get what is shared."""
    if share == sharing.VECTORS:
        major, minor = Units(code, replace(down, apart=batch), down.unit, down.unit), Units(code, across)
    else:
        major = Units(code, replace(across, apart=batch), across.unit, code.lanes)
        minor = Units(code, down, down.unit, down.unit)
    for total, each in products.items():
        if share == sharing.VECTORS:
            products[total] = replace(
                each, shared=sharing.SharedVectors(code, code.name(total), each.wide, minor, each.terms)
            )
        elif share == sharing.ROWS:
            products[total] = replace(
                each, shared=sharing.SharedRows(code, code.name(total), each.tall, down.axes, down.unit, each.terms)
            )
    outer, spans = major.spans[: len(batch)], major.spans[len(batch) :]
    with code.phase(code.loops.operations(), major, minor), code.each(outer):
        yield (minor.spans, spans) if share == sharing.VECTORS else (spans, minor.spans)


def why_illegal(loops: KernelLoops, side: int, grain: int, share: int, **_: int) -> str:
    if share and not (grain and _can_share(loops, side, share)):
        return "that operand cannot be packed once for all tasks"
    return ""


def _can_share(loops: KernelLoops, side: int, share: int) -> bool:
    """Not if it differs from one product of a batch to the next, or waits for another sum."""
    shared = [pair[share == sharing.ROWS] for pair in matrix_products(loops, side).values()]
    return all(
        set(loops.outputs_of(each.value)) <= set(each.axes) and not set(loops.sums) & set(each.value.toposort())
        for each in shared
    )


def _to_share(loops: KernelLoops, side: int, pack: int, **_: int) -> int:
    """The smaller operand, if it is packed at all."""
    products = matrix_products(loops, side)
    columns, rows = (volume(each.axes) for each in next(iter(products.values())))
    share = sharing.VECTORS if columns < rows else sharing.ROWS * pack
    floats = min(columns, rows) * sum(volume(total.src[1:]) for total in products)
    return share if floats <= _MOST_SHARED and _can_share(loops, side, share) else sharing.NOTHING


def _stored(loops: KernelLoops, total: UOp, operand: Operand) -> Weights | None:
    """An operand that is unpacked from bytes, along the sum."""
    if not dtypes.is_float(total.dtype) or not any(dtypes.is_int(load.dtype) for load in loops.loads(operand.value)):
        return None
    weights = weights_of(loops, total, operand.value)
    return weights if weights and weights.is_packed else None


def _first_try(loops: KernelLoops, side: int, lanes: int, registers: int) -> dict[str, int]:
    """The largest tile that the registers hold, in blocks that waste few lanes and stay in the cache."""
    products = matrix_products(loops, side)
    wide, tall = next(iter(products.values()))
    width = min((256, 128, 512), key=lambda each: _padded(wide.axes, each, lanes) * (1 if each == 256 else 1.05))
    block = round_up(math.prod(block_sizes(wide.axes, width, lanes)), lanes)
    vectors = min(block // lanes, 2 if registers < 32 else 4 if lanes == LANES[-1] else 3)

    def largest(name: str, limit: int) -> int:
        return max((each for each in NUMBERS[name].values if each <= limit), default=NUMBERS[name].default)

    rows = largest("rows", min((registers - 1) // vectors - 1, volume(tall.axes)))
    if rows == 6 and round_up(volume(tall.axes), 5) * 1.05 < round_up(volume(tall.axes), 6):
        rows = 5
    height, depth = largest("height", _FLOATS_OF_SUMS // block // len(products)), largest("depth", _PACKED // block)
    if volume(tall.axes) <= _FEW_ROWS and volume(wide.axes) > volume(tall.axes) and not _is_padded(loops, wide.value):
        depth = largest("depth", prefetch.LARGEST_BLOCK // block)
    is_plain = all(each.value.op is Ops.INDEX and not _is_padded(loops, each.value) for _, each in products.values())
    numbers = dict(zip(NUMBERS, (side, lanes, vectors, rows, width, height, depth, int(not is_plain))))
    if any(_stored(loops, total, each) for total, pair in products.items() for each in pair):
        numbers |= {"unpack": 1, "depth": max(depth, 512)}
    if any(dtypes.is_int(total.dtype) for total in products):
        numbers |= {"bits": 8 if instructions.has_dot_of_bytes(loops.renderer) else 16, "depth": max(depth, 512)}
    return numbers


def _is_padded(loops: KernelLoops, value: UOp) -> bool:
    return any(load.src[1].op is Ops.WHERE for load in loops.loads(value) if len(load.src) > 1)


def _cost(loops: KernelLoops, side: int, lanes: int, rows: int, width: int, height: int, pack: int, **_: int) -> float:
    """Roughly, in the time of one vector's multiply and add."""
    cost = 0.0
    for total, (wide, tall) in matrix_products(loops, side).items():
        axes, columns, all_rows = loops.reduced_axes(total), volume(wide.axes), volume(tall.axes)

        stored = [each.value for each in (wide, tall) if _stored(loops, total, each)]

        def to_copy(value: UOp, axis: UOp, stored: Sequence[UOp] = stored) -> float:
            if value in stored:
                return 2 * _COPY
            is_scalar = loops.step(value, axis) or (size(axis) < LANES[1] and _is_padded(loops, value))
            return (_SCALAR_COPY if is_scalar else _COPY) + 2 / size(axis)

        by_rows = wide.value in stored or packing.goes_by_rows(loops, wide.value, wide.axes, axes)
        to_pack = _TRANSPOSE + to_copy(wide.value, axes[-1]) if by_rows else to_copy(wide.value, wide.axes[-1])
        each_term = _padded(wide.axes, width, lanes) / lanes * round_up(all_rows, rows)
        each_term *= _FAR_APART if not pack and loops.stride(tall.value, axes[-1]) >= CACHE_LINE else 1
        each_term += to_pack * columns * math.ceil(all_rows / height)
        each_term += (to_copy(tall.value, axes[-1]) if pack else _COPY) * all_rows * math.ceil(columns / width)
        cost += each_term * volume(axes) + side * _TRANSPOSE * columns * all_rows
    return cost


def _padded(axes: Sequence[UOp], width: int, lanes: int) -> int:
    """How many lanes the blocks of these axes take."""
    block = math.prod(block_sizes(axes, width, lanes))
    whole, rest = divmod(volume(axes), block)
    return whole * round_up(block, lanes) + round_up(rest, lanes)


KIND = Kind("source", is_clang, NUMBERS, first_tries, build, why_illegal)
