"""Vectors along an output axis: depthwise convolution, pooling, vector times matrix, and elementwise work."""

from __future__ import annotations

from autotune.compiler.recipes.kind import CLOSELY, FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, size, volume
from autotune.compiler.recipes.products import suits_plain_vectors
from autotune.compiler.recipes.vector import sums, tasks
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.writer import LANES, Blocks, is_clang, vector_unit

# `axis` counts the output axes from the innermost.
NUMBERS = {
    "axis": (0, 1, 2, 3),
    "lanes": LANES,
    "vectors": (1, 2, 4),
    "block": (256, 1024, 4096),
    "depth": (4, 8, 16, 64),
    CLOSELY: (0, 1),
    tasks.GRAIN: tasks.GRAINS,
}
_WINDOW = 64  # a sum of up to this many terms is a window over neighbours


def first_tries(loops: KernelLoops) -> FirstTries:
    lanes, _ = vector_unit(loops.renderer)
    total = max(loops.sums, key=lambda each: volume(each.src[0].ranges), default=None)
    body = loops.store if total is None else total.src[0]
    axes = [axis for axis in loops.outputs[-len(NUMBERS["axis"]) :] if size(axis) >= LANES[0] and axis in body.ranges]
    if axes:
        axis = min(reversed(axes), key=lambda each: loops.step(body, each))
        terms = 1 if total is None else volume(total.src[1:])
        depth = _WINDOW if terms <= _WINDOW else 8
        numbers = {"axis": loops.outputs[::-1].index(axis), "lanes": lanes, "vectors": 4, "block": 1024, "depth": depth}
        fits = loops.step(body, axis) < 1 or terms <= _WINDOW
        chance = (1.0 if fits else 0.02) * (1 if total is None else suits_plain_vectors(loops, total))
        yield from tasks.with_and_without(loops, numbers, chance)


def why_illegal(loops: KernelLoops, axis: int, **_: int) -> str:
    return "it has no such output axis" if axis >= len(loops.outputs) else ""


def build(loops: KernelLoops, axis: int, lanes: int, vectors: int, block: int, depth: int, grain: int) -> VectorSource:
    code, order = tasks.writer(loops, lanes, grain), list(loops.outputs)
    order.append(order.pop(-1 - axis))
    with code.output_blocks(Blocks(order, block, lanes), vectors * lanes) as spans:
        for total in loops.sums:
            sums.along_outputs(code, total, spans, vectors, depth)
        sums.store(code, sorted(spans, key=lambda span: loops.outputs.index(span.axis)))
    return code.source("columns")


KIND = Kind("source", is_clang, NUMBERS, first_tries, build, why_illegal, settled=(CLOSELY, tasks.GRAIN))
