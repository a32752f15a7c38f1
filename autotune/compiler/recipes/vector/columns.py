"""Vectors along an output axis: depthwise convolution, pooling, vector times matrix, and elementwise work."""

from __future__ import annotations

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.products import suits_plain_vectors
from autotune.compiler.recipes.vector import sums, tasks
from autotune.compiler.recipes.vector.code import LANES
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.writer import Blocks, is_clang, vector_unit
from autotune.model.numbers import Size

NUMBERS = {
    # The axis of the vectors. `axis` counts tinygrad's output axes from the innermost. Taking a division out of the
    # indices may have cut some of them in two, so `outward` counts on from there, through the halves too.
    "axis": Size((0, 1, 2, 3), default=0),
    "outward": Size((0, 1, 2, 3), default=0, settled=True),
    "lanes": Size(LANES, default=4),
    "vectors": Size((1, 2, 4), default=1),
    "block": Size((256, 1024, 4096), default=256),
    "depth": Size((4, 8, 16, 64), default=4),
    "grain": tasks.GRAIN,
}
_WINDOW = 64  # a sum of up to this many terms is a window over neighbours


def first_tries(loops: KernelLoops) -> FirstTries:
    lanes, _ = vector_unit(loops.renderer)
    total = next(iter(loops.heaviest_first), None)
    body = loops.store if total is None else total.src[0]
    innermost = loops.outputs[-len(NUMBERS["axis"].values) :]
    axes = [axis for axis in innermost if size(axis) >= LANES[0] and axis in body.ranges]
    if axes:
        axis = min(reversed(axes), key=lambda each: loops.step(body, each))
        terms = 1 if total is None else volume(total.src[1:])
        depth = _WINDOW if terms <= _WINDOW else 8
        numbers = _numbers_for(loops, axis) | {"lanes": lanes, "vectors": 4, "block": 1024, "depth": depth}
        fits = loops.step(body, axis) < 1 or terms <= _WINDOW
        chance = (1.0 if fits else 0.02) * (1 if total is None else suits_plain_vectors(loops, total))
        yield from tasks.with_and_without(loops, numbers, chance)


def build(
    loops: KernelLoops, axis: int, outward: int, lanes: int, vectors: int, block: int, depth: int, grain: int
) -> VectorSource:
    code, along = tasks.writer(loops, lanes, grain), _axis_of(loops, axis, outward)
    order = sorted(loops.outputs, key=lambda each: each is along)
    with code.output_blocks(Blocks(order, block, lanes), vectors * lanes) as spans:
        for total in loops.sums:
            sums.along_outputs(code, total, spans, vectors, depth)
        sums.store(code, sorted(spans, key=lambda span: loops.outputs.index(span.axis)))
    return code.source("columns")


def _axis_of(loops: KernelLoops, axis: int, outward: int) -> UOp:
    """Of an axis that was cut, the inner half, unless that cannot fill a vector."""
    axes = loops.outputs[::-1]
    starts = [at for at, each in enumerate(axes) if each not in loops.outer_halves]
    if axis >= len(starts) or (at := starts[axis] + outward) >= len(axes):
        raise Unfit("it has no such output axis")
    is_short_half = not outward and size(axes[at]) < LANES[0] and bool(set(axes[at + 1 : at + 2]) & loops.outer_halves)
    return axes[at + is_short_half]


def _numbers_for(loops: KernelLoops, axis: UOp) -> dict[str, int]:
    inside = loops.outputs[loops.outputs.index(axis) :]
    numbers = {"axis": sum(each not in loops.outer_halves for each in inside) - 1}
    return numbers | {"outward": 1} if axis in loops.outer_halves else numbers


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
