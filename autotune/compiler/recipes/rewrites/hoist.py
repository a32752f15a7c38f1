"""Compute once what a sum would repeat for many outputs, such as the exponential in attention's second product."""

from __future__ import annotations

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.kind import FirstTries
from autotune.compiler.recipes.loops import COSTLY, KernelLoops, Unfit, volume
from autotune.compiler.recipes.rewrites.rewriting import Rewrite, rewrite_kind

_LEAST_REPEATS = 4


def first_tries(loops: KernelLoops) -> FirstTries:
    if _repeated(loops):
        yield {}, 0.3


def build(loops: KernelLoops) -> UOp:
    if not (repeated := _repeated(loops)):
        raise Unfit("none of its sums repeats costly work")
    rewrite = Rewrite(loops)
    for node in repeated:
        axes = sorted(node.ranges, key=lambda axis: (-loops.step(node, axis), axis.arg[:-1]))
        rewrite.replace(node, rewrite.set_aside(node, axes))
    return rewrite.finish()


def _repeated(loops: KernelLoops) -> list[UOp]:
    """The largest costly expressions inside a sum that change with each term, but are shared by several outputs."""
    found: dict[UOp, None] = {}
    for total in loops.float_sums:

        def is_per_term(node: UOp, total: UOp = total) -> bool:
            return node.op is not Ops.INDEX and any(axis in node.ranges for axis in total.src[1:])

        def is_repeated(node: UOp, total: UOp = total) -> bool:
            return volume(total.src[0].ranges) >= _LEAST_REPEATS * volume(node.ranges)

        above = total.src[0].toposort(lambda node: is_per_term(node) and not is_repeated(node))
        for node in (source for each in above for source in each.src if source not in above):
            if any(each.op in COSTLY for each in node.toposort(is_per_term)):
                found[node] = None
    return list(found)


KIND = rewrite_kind({}, first_tries, build)
