"""Copy a tensor, and then write only where its indices say: `scatter`, and assignment through a tensor.

tinygrad writes these with no loop, as a chain with one choice for each index, which every output goes through. Here the
chain is rolled up into a loop. Each block of outputs goes through it in order, so the last of equal indices wins.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, UOp

from autotune.compiler.kernel import sparse_reductions
from autotune.compiler.kernel.sparse_reductions import Scatter
from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.sparse import cells
from autotune.compiler.recipes.vector import tasks
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.values import INT, LONG, UNSIGNED_LONG
from autotune.compiler.recipes.vector.writer import Blocks, is_clang, vector_unit

_LEAST_INDICES = 12
_LEAST_BLOCK, _OUTPUTS_AN_INDEX = 8192, 64  # so that reading the indices again for each block takes little time


class _Chain(NamedTuple):
    is_hit: UOp  # whether any index names the output
    axis: UOp  # a new one, along the indices
    hit: UOp  # whether the one at that position does
    choice: UOp | None  # the last hit's value. There is none if all indices have the same
    value: UOp | None  # that of the index at the axis's position


def first_tries(loops: KernelLoops) -> FirstTries:
    if _chain(loops):
        _stores(loops)
        yield from cells.with_and_without_tasks({}, volume(loops.outputs), 4.0)


def build(loops: KernelLoops, grain: int) -> VectorSource:
    (chain, scatter, missed, hit), code = _stores(loops), tasks.writer(loops, vector_unit(loops.renderer)[0], grain)
    number = cells.cell(0, chain.axis.cast(dtypes.int32))
    at_the_index = {chain.axis: number.index(0).cast(dtypes.weakint)}
    target, is_hit, hit = (each.substitute(at_the_index, walk=True) for each in (scatter.target, chain.hit, hit))
    block = max(_LEAST_BLOCK, _OUTPUTS_AN_INDEX * size(chain.axis))
    order = sorted(loops.outputs, key=lambda axis: axis not in target.ranges)
    if loops.outputs[-1] in target.ranges:  # keep rows whole, at the price of reading their indices again
        order, block = loops.outputs, _OUTPUTS_AN_INDEX * size(chain.axis) * size(loops.outputs[-1])
    with code.output_blocks(Blocks(order, block), block) as spans:
        spans = sorted(spans, key=lambda span: loops.outputs.index(span.axis))
        with code.each(spans, vectorise=True):
            code.call("missed", missed)
        along = next(span for span in spans if span.axis is scatter.axis)
        indexed = [span for span in spans if span.axis in target.ranges]
        with code.each(indexed), code.loop("index", size(chain.axis)) as index:
            given = {number: index.address}
            place = LONG.cast(cells.value(code, "target", target, given))
            with code.when(UNSIGNED_LONG.cast(place) - along.first < along.count):
                code.define(code.index(along.axis), place)
                row = [span for span in spans if span is not along and span not in indexed]
                with code.each(row), code.when(INT.cast(cells.value(code, "is_hit", is_hit, given))):
                    code.call("hit", hit, instead=given)
    return code.source("overwrite")


def _stores(loops: KernelLoops) -> tuple[_Chain, Scatter, UOp, UOp]:
    """The chain, where its indices go, and the kernel's store for an output that none names and for one that is hit."""
    if not (chain := _chain(loops)):
        raise Unfit("it does not choose among many indices")
    hits = chain.hit.cast(dtypes.int32).reduce(chain.axis, arg=Ops.ADD)
    chosen = {chain.choice: chain.value} if chain.choice is not None and chain.value is not None else {}
    missed, hit = (_given(loops.store, chain.is_hit, holds).substitute(chosen, walk=True) for holds in (False, True))
    output = loops.store.src[0].buf_uop
    is_overwritten = any(output in each.toposort() for each in (hit.src[1], chain.hit))
    if is_overwritten or chain.axis in missed.ranges or not (scatter := sparse_reductions.scatter(hits)):
        raise Unfit("a hit reads the output, or has no one place")
    return chain, scatter, missed, hit


def _given(store: UOp, test: UOp, holds: bool) -> UOp:
    choices = (node for node in store.toposort() if node.op is Ops.WHERE and node.src[0] is test)
    return store.substitute({node: node.src[1 if holds else 2] for node in choices} | {test: test.const_like(holds)})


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


KIND = Kind("source", is_clang, {"grain": tasks.GRAIN}, first_tries, build)
