"""Give each of a kernel's sums its own part, since a single kernel's opts can suit only one of them."""

from __future__ import annotations

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.kind import FirstTries
from autotune.compiler.recipes.loops import KernelLoops, Unfit, volume
from autotune.compiler.recipes.rewrites.rewriting import Rewrite, rewrite_kind


def first_tries(loops: KernelLoops) -> FirstTries:
    if len(loops.reductions) > 1:
        has_inner_sum = any(axis not in loops.outputs for total in loops.reductions for axis in total.ranges)
        yield {}, 1.0 if has_inner_sum else 0.3


def build(loops: KernelLoops) -> UOp:
    if len(totals := loops.reductions) < 2:
        raise Unfit("it does not have two sums")
    rewrite = Rewrite(loops)
    # One sum may stay in the last part, if it spans the whole output and no other sum uses it.
    unused = [total for total in totals if not any(total in other.backward_slice for other in totals)]
    whole = [total for total in unused if loops.outputs_of(total) == loops.outputs]
    kept = max(reversed(whole), key=lambda total: volume(total.src[1:]), default=None)
    for total in (total for total in totals if total is not kept):
        terms = [axis for axis in total.ranges if axis not in loops.outputs]  # the axes of any sum around this one
        terms.sort(key=lambda axis: (-loops.step(total.src[0], axis), axis.arg[:-1]))
        rewrite.replace(total, rewrite.set_aside(total, [*loops.outputs_of(total), *terms]))
    return rewrite.finish()


KIND = rewrite_kind({}, first_tries, build)
