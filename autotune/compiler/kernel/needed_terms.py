"""How many of a reduction's terms its result needs. One that a mask removes is not work."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import index_arrays, sparse_reductions
from autotune.compiler.kernel.identities import identity

_SAMPLES = 16384  # positions, at which the masks are evaluated
_Mask = tuple[UOp, bool]  # a test of the position, and its value where the term counts


def count(ast: UOp, total: UOp, sizes: Mapping[UOp, int], values: Mapping[str, int]) -> int:
    """For all of the outputs of a simplified kernel. It is an estimate where there are masks."""
    dense = math.prod(sizes[axis] for axis in total.src[0].ranges)
    if sparse_reductions.gather(total):
        return dense // max(1, math.prod(sizes[axis] for axis in _gathered_axes(total)))
    if found := sparse_reductions.scatter(total):
        return dense // max(1, sizes[found.axis])
    if sparse_reductions.scan(total):
        return dense // max(1, sizes[total.src[1]])
    if join := sparse_reductions.join(total):
        terms, lookups = sizes[total.src[1]], math.prod(sizes[axis] for axis in join.axes)
        return min(dense, dense * (terms + lookups) // max(1, terms * lookups))
    masks = [*_masks_inside(total.src[0], identity(total)), *_masks_around(ast, total)]
    rng, counts = np.random.default_rng(0), np.ones(_SAMPLES, bool)
    position = {axis: rng.integers(0, max(1, size), _SAMPLES) for axis, size in sizes.items()} if masks else {}
    for test, holds in masks:
        if index_arrays.can_evaluate(test) and set(test.ranges) <= set(total.src[0].ranges):
            counts &= index_arrays.evaluate(test, position, values) == holds
    return round(dense * counts.mean())


def _gathered_axes(total: UOp) -> Iterator[UOp]:
    return (axis for axis in total.src[1:] if sparse_reductions.gather(total.replace(src=(total.src[0], axis))))


def _masks_inside(value: UOp, nothing: float) -> Iterator[_Mask]:
    """Those outside which the value is `nothing`, as a transposed convolution's inserted zeros are."""
    if value.op is Ops.CAST or (value.op is Ops.MUL and nothing == 0):
        for source in value.src:
            yield from _masks_inside(source, nothing)
    elif value.op is Ops.WHERE:
        test, yes, no = value.src
        for holds, kept, other in ((True, yes, no), (False, no, yes)):
            if other.op is Ops.CONST and (other.is_invalid or other.arg == nothing):
                yield test, holds
                yield from _masks_inside(kept, nothing)


def _masks_around(ast: UOp, total: UOp) -> Iterator[_Mask]:
    """Those outside which the result is thrown away, or has minus infinity added, as under a causal mask."""
    nodes, value = ast.toposort(), total
    while len(users := [node for node in nodes if value in node.src]) == 1 and users[0].op is not Ops.STORE:
        [user] = users
        if user.op is Ops.WHERE and user.src.count(value) == 1 and value is not user.src[0]:
            yield user.src[0], value is user.src[1]
        elif user.op is Ops.ADD:
            yield from _masks_inside(user.src[user.src[0] is value], -math.inf)
        value = user
