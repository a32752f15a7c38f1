"""Copy an operand of a product once, so that neighbouring outputs read neighbouring elements of it."""

from __future__ import annotations

from collections.abc import Iterator

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import KernelLoops, Unfit, volume
from autotune.compiler.recipes.products import Operand, operands
from autotune.compiler.recipes.rewriting import Rewrite

VERSION, HAS_PARTS = 1, True
NUMBERS: dict[str, tuple[int, ...]] = {}
_LEAST_USES = 64  # of each element, for the copy to be a small part of the work


def first_tries(loops: KernelLoops) -> Iterator[tuple[dict[str, int], float]]:
    if _strided_operand(loops):
        yield {}, 0.05


def build(loops: KernelLoops) -> UOp:
    if not (found := _strided_operand(loops)):
        raise Unfit("it has no product whose operand would gain")
    load, operand = found
    axes = sorted((axis for axis in load.ranges if axis not in operand.axes), key=lambda a: -loops.stride(load, a))
    rewrite = Rewrite(loops)
    rewrite.replace(load, rewrite.set_aside(load, [*axes, *operand.axes]))
    return rewrite.finish()


def _strided_operand(loops: KernelLoops) -> tuple[UOp, Operand] | None:
    """The operand that follows the output's innermost axis, and its one load, if that has gaps along the axis."""
    total = max(loops.sums, key=lambda each: volume(each.src[0].ranges), default=None)
    if total is None or not (pair := operands(loops, total)):
        return None
    ours, other = pair
    loads = [load for load in loops.loads(ours.value) if load.ranges.keys() == ours.value.ranges.keys()]
    if len(loads) != 1 or loops.stride(loads[0], ours.axes[-1]) < 2 or volume(other.axes) < _LEAST_USES:
        return None
    return loads[0], ours
