"""Vectors along the terms of each sum: matrix times vector, softmax, layer norm."""

from __future__ import annotations

from autotune.compiler.kernel import packed_bytes
from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size
from autotune.compiler.recipes.products import suits_plain_vectors
from autotune.compiler.recipes.vector import sums, tasks
from autotune.compiler.recipes.vector.code import LANES
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.writer import Blocks, is_clang, vector_unit
from autotune.model.numbers import Size

NUMBERS = {"lanes": Size(LANES, default=4), "rows": Size((1, 2, 4, 8), default=1), "grain": tasks.GRAIN}
_BLOCK = 4096


def first_tries(loops: KernelLoops) -> FirstTries:
    lanes, _ = vector_unit(loops.renderer)
    if loops.sums:
        total = loops.heaviest_first[0]
        axis = loops.reduced_axes(total)[-1]
        if size(axis) >= LANES[0]:
            fits = not loops.step(total.src[0], axis) and size(axis) >= lanes
            fits = fits and not packed_bytes.packed_buffers(total)  # clang does not vectorise their unpacking
            chance = (1.0 if fits else 0.02) * suits_plain_vectors(loops, total)
            yield from tasks.with_and_without(loops, {"lanes": lanes, "rows": 4}, chance)


def build(loops: KernelLoops, lanes: int, rows: int, grain: int) -> VectorSource:
    if not loops.sums:
        raise Unfit("it has no float sum or maximum")
    code = tasks.writer(loops, lanes, grain)
    with code.output_blocks(Blocks(loops.outputs, _BLOCK, lanes), rows) as block:
        for total in loops.sums:
            sums.along_terms(code, total, block, rows)
        sums.store(code, block)
    return code.source("rows")


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
