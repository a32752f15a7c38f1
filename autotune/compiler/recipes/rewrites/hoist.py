"""Compute once what a sum would repeat for many outputs, such as the exponential in attention's second product.

In a kernel with no sum, it takes what an outer axis would repeat, such as a position's sine for each head.
"""

from __future__ import annotations

from collections import Counter

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes import rounding
from autotune.compiler.recipes.kind import FirstTries
from autotune.compiler.recipes.loops import COSTLY, KernelLoops, Unfit, volume
from autotune.compiler.recipes.rewrites.rewriting import Rewrite, rewrite_kind

_LEAST_REPEATS = 4
_TRANSCENDENTAL = Ops.EXP2, Ops.LOG2, Ops.SIN, Ops.POW


def first_tries(loops: KernelLoops) -> FirstTries:
    if _repeated(loops):
        yield {}, 0.3


def build(loops: KernelLoops) -> UOp:
    if not (repeated := _repeated(loops)):
        raise Unfit("it repeats no costly work")
    rewrite = Rewrite(loops)
    for node in () if loops.reductions else _shared_products(loops, repeated):
        inlined = node.replace(src=tuple(map(rewrite.replaced, node.src)))
        rewrite.replace(node, rounding.in_a_variable(inlined))
    for node in repeated:
        axes = sorted(node.ranges, key=lambda axis: (-loops.step(node, axis), axis.arg[:-1]))
        rewrite.replace(node, rewrite.set_aside(node, axes))
    return rewrite.finish()


def _repeated(loops: KernelLoops) -> list[UOp]:
    """The largest costly expressions inside a sum that change with each term, but are shared by several outputs."""
    if not loops.reductions:
        return _repeated_by_outer_axes(loops)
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


def _repeated_by_outer_axes(loops: KernelLoops) -> list[UOp]:
    """Those that lack only inner axes are left out, since a compiler moves them out of those loops by itself."""

    def can_stand_apart(node: UOp) -> bool:
        """A float product or sum that is stored could no longer be fused with its user, and would round otherwise."""
        is_whole = node.dtype == dtypes.float32 and node.op in _TRANSCENDENTAL
        if not (axes := loops.outputs_of(node)) or not (is_whole or node.dtype in (dtypes.int32, dtypes.int64)):
            return False
        around = loops.outputs[: loops.outputs.index(axes[-1]) + 1]
        return node.op is not Ops.INDEX and volume(around) >= _LEAST_REPEATS * volume(axes)

    above = loops.store.src[1].toposort(lambda node: not can_stand_apart(node))
    edge = {source for node in above for source in node.src if source not in above}

    def is_costly(node: UOp) -> bool:
        return any(each.op in _TRANSCENDENTAL for each in node.toposort(lambda each: each is node or each not in edge))

    return [node for node in loops.store.toposort() if node in edge and is_costly(node)]


def _shared_products(loops: KernelLoops, repeated: list[UOp]) -> list[UOp]:
    """The default rounds these, since they have several users. A part with only one of them would fuse the two."""
    users = Counter(source for node in loops.store.toposort() for source in node.src)
    products = (node for node in UOp.sink(*repeated).toposort() if node.op is Ops.MUL and dtypes.is_float(node.dtype))
    return [node for node in products if users[node] > 1]


KIND = rewrite_kind({}, first_tries, build)
