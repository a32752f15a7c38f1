"""Cut a long sum with few outputs into pieces for more threads, and then add up the pieces."""

from __future__ import annotations

from collections.abc import Iterator

from tinygrad.uop.ops import AxisType, UOp

from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.rewriting import Rewrite

VERSION, HAS_PARTS = 1, True
NUMBERS = {"pieces": (2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64, 128, 256)}
_MOST_OUTPUTS, _LEAST_TERMS = 4096, 128  # of a piece


def first_tries(loops: KernelLoops) -> Iterator[tuple[dict[str, int], float]]:
    if loops.sums and loops.renderer.has_local and volume(loops.outputs) <= _MOST_OUTPUTS:
        total, axis = _longest(loops)
        most = volume(total.src[1:]) // _LEAST_TERMS
        if fitting := [
            each for each in NUMBERS["pieces"] if 8 <= each <= most and axis.src[0].const_factor() % each == 0
        ]:
            yield {"pieces": fitting[-1]}, 0.05


def build(loops: KernelLoops, pieces: int) -> UOp:
    if not loops.sums:
        raise Unfit("it has no float sum or maximum")
    total, axis = _longest(loops)
    if (length := axis.src[0].divides(pieces)) is None or length.vmax < 2:
        raise Unfit("the pieces do not divide the sum into sums")
    number = max(each.arg[0] for each in loops.axes) + 1
    piece, within = UOp.range(pieces, number, AxisType.REDUCE), axis.replace(src=(length,))
    terms = total.src[0].substitute({axis: piece * length + within}, walk=True)
    partial = total.replace(src=(terms, *(within if each is axis else each for each in total.src[1:])))
    rewrite = Rewrite(loops)
    rewrite.replace(total, total.replace(src=(rewrite.set_aside(partial, [piece, *loops.outputs_of(total)]), piece)))
    return rewrite.finish()


def _longest(loops: KernelLoops) -> tuple[UOp, UOp]:
    total = max(loops.sums, key=lambda each: volume(each.src[0].ranges))
    return total, max(total.src[1:], key=size)
