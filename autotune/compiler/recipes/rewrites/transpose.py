"""Copy one operand of each product once, so that neighbouring outputs read neighbouring elements of it."""

from __future__ import annotations

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.kind import FirstTries
from autotune.compiler.recipes.loops import KernelLoops, Unfit, volume
from autotune.compiler.recipes.products import Operand, operands
from autotune.compiler.recipes.rewrites.rewriting import Rewrite, rewrite_kind
from autotune.model.numbers import Choice

NUMBERS = {"side": Choice((0, 1), default=0, settled=True)}  # which operand of each product
_LEAST_USES = 64  # each element must be read this often, so that copying it is a small part of the work


def first_tries(loops: KernelLoops) -> FirstTries:
    """The side with less to copy is more likely to win."""
    sizes = {side: sum(volume(load.ranges) for load in _strided_loads(loops, side)) for side in NUMBERS["side"].values}
    for side, copied in sizes.items():
        if copied:
            yield {"side": side}, 0.2 * min(filter(None, sizes.values())) / copied


def build(loops: KernelLoops, side: int) -> UOp:
    if not (found := _strided_loads(loops, side)):
        raise Unfit("it has no product whose operand would gain")
    rewrite = Rewrite(loops)
    for load, operand in found.items():
        others = {axis: loops.stride(load, axis) for axis in load.ranges if axis not in operand.axes}
        rewrite.replace(load, rewrite.set_aside(load, [*sorted(others, key=lambda a: -others[a]), *operand.axes]))
    return rewrite.finish()


def _strided_loads(loops: KernelLoops, side: int) -> dict[UOp, Operand]:
    """The main load of this side of each product, if it is not contiguous along its innermost output axis."""
    found = {}
    for pair in filter(None, (operands(loops, total) for total in loops.float_sums)):
        ours, uses = pair[side], volume(pair[1 - side].axes)
        loads = [load for load in loops.loads(ours.value) if load.ranges.keys() == ours.value.ranges.keys()]
        if len(loads) == 1 and loops.stride(loads[0], ours.axes[-1]) > 1 and uses >= _LEAST_USES:
            found[loads[0]] = ours
    return found


KIND = rewrite_kind(NUMBERS, first_tries, build)
