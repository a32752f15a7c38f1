"""Load the one term that an index names, where tinygrad has left a reduction over all of them."""

from __future__ import annotations

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import sparse_reductions
from autotune.compiler.kernel.identities import identity
from autotune.compiler.recipes.kind import FirstTries
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size
from autotune.compiler.recipes.rewrites.rewriting import Rewrite, rewrite_kind

_LEAST_TERMS = 8


def first_tries(loops: KernelLoops) -> FirstTries:
    if any(found and size(found.axis) >= _LEAST_TERMS for found in map(sparse_reductions.gather, loops.reductions)):
        yield {}, 4.0


def build(loops: KernelLoops) -> UOp:
    if not any(map(sparse_reductions.gather, loops.reductions)):
        raise Unfit("none of its reductions takes one term by an index")
    rewrite = Rewrite(loops)
    for total in loops.reductions:
        rewrite.replace(total, _collapsed(rewrite.replaced(total)))
    return rewrite.finish()


def _collapsed(total: UOp) -> UOp:
    if total.op is not Ops.REDUCE or not (found := sparse_reductions.gather(total)):
        return total
    is_inside = (found.source >= 0) & (found.source < found.axis.src[0].cast(dtypes.int64))
    nearest = found.source.maximum(0).minimum(found.axis.vmax).cast(dtypes.weakint)  # so that no load leaves its buffer
    nothing = total.const_like(identity(total))
    term = is_inside.where(found.term.substitute({found.axis: nearest}, walk=True), nothing)
    if others := [axis for axis in total.src[1:] if axis is not found.axis]:
        return _collapsed(total.replace(src=(term, *others)))
    is_float_maximum = total.arg[0] is Ops.MAX and dtypes.is_float(total.dtype)
    return term.ne(term).where(nothing, term) if is_float_maximum else term  # a loop's maximum passes over a NaN


KIND = rewrite_kind({}, first_tries, build)
