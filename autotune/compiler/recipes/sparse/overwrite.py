"""Find the last index that names each output, and load its value: `scatter`, and assignment through a tensor.

tinygrad writes these with no loop, as a chain with one choice for each index, which every output goes through. Here the
chain is rolled up into a reduction, which is a scatter.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, UOp

from autotune.compiler.recipes.kind import FirstTries
from autotune.compiler.recipes.loops import KernelLoops, Unfit
from autotune.compiler.recipes.rewrites.rewriting import Rewrite, rewrite_kind

_LEAST_INDICES = 12


class _Chain(NamedTuple):
    is_hit: UOp  # whether any index names the output
    axis: UOp  # a new one, along the indices
    hit: UOp  # whether the one at that position does
    choice: UOp | None  # the last hit's value. There is none if all indices have the same
    value: UOp | None  # that of the index at the axis's position


def first_tries(loops: KernelLoops) -> FirstTries:
    if _chain(loops):
        yield {}, 4.0


def build(loops: KernelLoops) -> UOp:
    if not (chain := _chain(loops)):
        raise Unfit("it does not choose among many indices")
    rewrite, number = Rewrite(loops), chain.axis.cast(dtypes.int32)
    latest = chain.hit.where(number, number.const_like(dtypes.int32.min)).reduce(chain.axis, arg=Ops.MAX)
    last = rewrite.set_aside(latest, loops.outputs_of(latest))
    rewrite.replace(chain.is_hit, last >= 0)
    if chain.choice is not None and chain.value is not None:
        place = last.maximum(0).minimum(chain.axis.vmax).cast(dtypes.weakint)
        rewrite.replace(chain.choice, chain.value.substitute({chain.axis: place}, walk=True))
    return rewrite.finish()


@functools.lru_cache(maxsize=8)
def _chain(loops: KernelLoops) -> _Chain | None:
    nodes = [] if loops.reductions else loops.store.toposort()
    for node in (each for each in nodes if each.op is Ops.WHERE and each.src[0].op is Ops.OR):
        is_hit, choice = node.src[:2]
        if len(hits := _alternatives(is_hit)) < _LEAST_INDICES:
            continue
        axis = UOp.range(len(hits), 1 + max((each.arg[0] for each in loops.axes), default=0), AxisType.REDUCE)
        hit, values = _rolled(hits, axis), _values(choice, hits)
        if hit is None or axis not in hit.ranges:
            continue
        if values is None and choice.op is not Ops.WHERE:
            return _Chain(is_hit, axis, hit, None, None)
        if values is not None and (value := _rolled(values, axis)) is not None:
            return _Chain(is_hit, axis, hit, choice, value)
    return None


def _alternatives(either: UOp) -> tuple[UOp, ...]:
    """In order. The chain is too deep for recursion."""
    found, left = [], [either]
    while left:
        if (node := left.pop()).op is Ops.OR:
            left += node.src[::-1]
        else:
            found.append(node)
    return tuple(found)


def _values(choice: UOp, hits: tuple[UOp, ...]) -> tuple[UOp, ...] | None:
    """The value for each hit, if this takes that of the last one that holds, or else the first."""
    found = []
    for hit in hits[:0:-1]:
        if choice.op is not Ops.WHERE:
            return None
        test, yes, no = choice.src
        if test is not hit and test.logical_not() is not hit:
            return None
        value, choice = (yes, no) if test is hit else (no, yes)
        found.append(value)
    return choice, *found[::-1]


def _rolled(nodes: tuple[UOp, ...], axis: UOp) -> UOp | None:
    """One expression that gives each of these along the axis, if only their addresses differ, by even steps."""

    @functools.cache
    def roll(nodes: tuple[UOp, ...]) -> UOp | None:
        first = nodes[0]
        if all(node is first for node in nodes):
            return first
        if first.dtype == dtypes.weakint and (step := _step(nodes)) is not None:
            return first + axis * step
        if not first.src or len({(node.op, node.dtype, node.arg, len(node.src)) for node in nodes}) > 1:
            return None
        sources = [found for each in zip(*(node.src for node in nodes)) if (found := roll(each)) is not None]
        return first.replace(src=tuple(sources)) if len(sources) == len(first.src) else None

    return roll(nodes)


def _step(addresses: tuple[UOp, ...]) -> int | None:
    terms = [list(address.split_uop(Ops.ADD)) for address in addresses]
    if any(each.is_invalid for own in terms for each in own):
        return None
    moving = [Counter(each for each in own if each.op is not Ops.CONST) for own in terms]
    starts = [sum(each.arg for each in own if each.op is Ops.CONST) for own in terms]
    step = int(starts[1] - starts[0])
    is_even = all(
        own == moving[0] and start == starts[0] + at * step for at, (own, start) in enumerate(zip(moving, starts))
    )
    return step if is_even else None


KIND = rewrite_kind({}, first_tries, build)
