"""Recognise the reductions of which most terms change nothing, or have been added for the output before.

tinygrad writes a scatter, a gather, a scan and a sort's indices as dense reductions under a mask. All of the functions
here take a reduction of a simplified kernel, and give None if it is not of their form.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tinygrad.dtype import Invalid, dtypes
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import AxisType, UOp, exec_alu

from autotune.compiler.kernel.identities import identity


@dataclass(frozen=True)
class Scatter:
    """Each term belongs to one position along an output axis."""

    total: UOp
    axis: UOp
    target: UOp  # that position, as an int64. It may lie outside the axis
    term: UOp  # as it is there


@dataclass(frozen=True)
class Gather:
    """Along one reduced axis, only one position counts."""

    total: UOp
    axis: UOp
    source: UOp  # that position, as an int64. It may lie outside the axis
    term: UOp  # as it is there


@dataclass(frozen=True)
class Shift:
    """Of terms `exp2((x + value) * scale)`, where the value changes along a scan, as in `logcumsumexp`."""

    value: UOp
    scale: float


@dataclass(frozen=True)
class Scan:
    """Along an output axis, each result has the terms of the one before it, and some more.

    A window that slides in from a padding gains its last term at each step. Otherwise the terms before `end` count.
    """

    total: UOp
    axis: UOp
    term: UOp
    end: UOp | None = None
    first: int = 0  # of the window's terms at the axis's start, the first that may count
    shift: Shift | None = None


@dataclass(frozen=True)
class Join:
    """A term counts for the outputs whose keys equal its own, and perhaps only if it comes before their `end`."""

    total: UOp
    axes: tuple[UOp, ...]  # the output axes along which the terms stay the same. `end` grows in their order
    keys: tuple[tuple[UOp, UOp], ...]  # a term's, and an output's
    term: UOp
    start: Any  # the result where none counts
    end: UOp | None


@functools.lru_cache(maxsize=64)
def scatter(total: UOp) -> Scatter | None:
    found = [
        Scatter(total, axis, target, _assuming(total.src[0], {test: False}))
        for test, axis, target in _index_tests(total, _outputs(total))
        if _moves(target, total.src[1:])
    ]
    return max(found, key=lambda each: each.axis.vmax, default=None)


@functools.lru_cache(maxsize=64)
def gather(total: UOp) -> Gather | None:
    for test, axis, source in _index_tests(total, total.src[1:]):
        if not any(node.op is Ops.REDUCE and axis in node.ranges for node in total.src[0].toposort()):
            return Gather(total, axis, source, _assuming(total.src[0], {test: False}))
    return None


@functools.lru_cache(maxsize=64)
def scan(total: UOp) -> Scan | None:
    if len(total.src) != 2 or not _is_plain(total):
        return None
    found = (
        _sliding(total, axis) or _triangular(total, axis) or _from_the_end(total, axis) for axis in _outputs(total)
    )
    return next(filter(None, found), None)


@functools.lru_cache(maxsize=64)
def join(total: UOp) -> Join | None:
    if len(total.src) != 2 or not _is_plain(total):
        return None
    term, reduced = total.src
    keys, misses = {}, set()
    for test in _tests(total, Ops.CMPNE):
        ours, theirs = sorted(test.src, key=lambda side: reduced not in side.ranges)
        is_key = reduced not in theirs.ranges and set(theirs.ranges) - set(ours.ranges)
        if is_key and (miss := _constant(term, {test: True})) is not None:
            keys[test] = ours, theirs
            misses.add(miss)
    if len(misses) != 1:
        return None
    [start] = misses
    known = dict.fromkeys(keys, False)
    order, holds, end = next(_prefixes(total, start), (None, False, None))
    term = _assuming(term, known if order is None else known | {order: holds})
    is_floor = total.arg[0] is Ops.MAX and not dtypes.is_float(total.dtype) and term.vmin >= start
    fixed = UOp.sink(term, *(ours for ours, _ in keys.values())).ranges
    axes = [axis for axis in _outputs(total) if axis not in fixed]
    growing = [] if end is None else _in_growing_order(end, axes)
    if not axes or growing is None or not (is_floor or start == identity(total)):
        return None
    return Join(total, tuple(dict.fromkeys([*growing, *axes])), tuple(keys.values()), term, start, end)


def _in_growing_order(end: UOp, axes: list[UOp]) -> list[UOp] | None:
    """Those of the axes that move `end`, if nested loops over them can be made never to move it back."""
    slopes = {axis: _slope(end, {axis: 1}) or 0 for axis in axes if axis in end.ranges}
    ordered, reach = sorted(slopes, key=lambda axis: slopes[axis]), 0
    for axis in ordered:
        if slopes[axis] <= reach:
            return None
        reach += slopes[axis] * int(axis.vmax)
    return ordered[::-1]


def index_bounds(ast: UOp) -> dict[int, int]:
    """By slot, the buffers of integers that index a scatter or a gather, each with the length of the indexed axis."""
    bounds: dict[int, int] = {}
    for total in (node for node in ast.toposort() if node.op is Ops.REDUCE):
        if found := scatter(total) or gather(total):
            index = found.target if isinstance(found, Scatter) else found.source
            bounds |= dict.fromkeys(_integer_slots(index), int(found.axis.vmax) + 1)
    tests = [node for node in ast.toposort() if node.op is Ops.CMPNE and dtypes.is_int(node.src[0].dtype)]
    for counter, index in (sides for test in tests for sides in (test.src, test.src[::-1])):
        if counter.op is Ops.CAST and counter.src[0].op is Ops.RANGE:  # also where there is no reduction
            bounds |= dict.fromkeys(_integer_slots(index), int(counter.vmax) + 1)
    return bounds


def _integer_slots(index: UOp) -> list[int]:
    return [node.buf_uop.arg.slot for node in index.toposort() if node.op is Ops.INDEX and dtypes.is_int(node.dtype)]


def _sliding(total: UOp, axis: UOp) -> Scan | None:
    term, reduced = total.src
    if axis.src[0].op is not Ops.CONST or reduced.src[0].op is not Ops.CONST or not axis.vmax or not reduced.vmax:
        return None
    if _slope(term, {reduced: 1, axis: -1}) != 0:
        return None

    def is_padding(first: UOp, all_but_last: UOp) -> bool:
        shorter = all_but_last.replace(src=(all_but_last.src[0].const_like(all_but_last.vmax),))
        there = term.substitute({first: first.const_like(0), all_but_last: shorter}, walk=True)
        return bool(_constant(there, {}) == identity(total))

    if not is_padding(reduced, axis):  # the terms that leave the window
        return None
    return Scan(total, axis, term, first=int(reduced.vmax) if is_padding(axis, reduced) else 0)


def _triangular(total: UOp, axis: UOp) -> Scan | None:
    reduced = total.src[1]
    for test, holds, end in _prefixes(total, identity(total)):
        if _slope(end, {axis: 1}) == 1:
            term = _assuming(total.src[0], {test: holds})
            if axis not in term.ranges:
                return Scan(total, axis, term, end)
            if total.arg[0] is Ops.ADD and (shift := _shift(term.simplify(), axis, reduced)):
                return Scan(total, axis, term, end, shift=shift)
    return None


def _from_the_end(total: UOp, axis: UOp) -> Scan | None:
    """An `arange` of symbolic length counts the last of its terms. Integers may be taken in any order."""
    term, reduced = total.src
    if not dtypes.is_int(total.dtype) or reduced.src[0].op is Ops.CONST:
        return None
    backwards = term.substitute({reduced: reduced * -1 + reduced.src[0] + -1}, walk=True)
    found = _triangular(total.replace(src=(backwards, reduced)), axis)
    return found and replace(found, total=total)


def _shift(term: UOp, axis: UOp, reduced: UOp) -> Shift | None:
    if term.op is not Ops.EXP2 or term.dtype != dtypes.float32 or term.src[0].op is not Ops.MUL:
        return None
    exponent, scale = term.src[0].src
    if exponent.op is not Ops.ADD or scale.op is not Ops.CONST or not scale.arg:
        return None
    own, shift = sorted(exponent.src, key=lambda side: axis in side.ranges)
    return Shift(shift, float(scale.arg)) if axis not in own.ranges and reduced not in shift.ranges else None


def _index_tests(total: UOp, axes: Collection[UOp]) -> Iterator[tuple[UOp, UOp, UOp]]:
    """Each `!=` that leaves a term out at all but one position of one of these axes, with the axis and the position."""
    for test in _tests(total, Ops.CMPNE) if all(axis.op is Ops.RANGE for axis in total.src[1:]) else ():
        for counter, index in (test.src, test.src[::-1]):
            if dtypes.is_int(counter.dtype) and not _has_loads(counter) and _is_index(index, total):
                own = [axis for axis in axes if axis not in index.ranges and _slope(counter, {axis: 1}) == 1]
                if own and _constant(total.src[0], {test: True}) == identity(total):
                    first = counter.substitute({own[0]: own[0].const_like(0)}, walk=True)
                    yield test, own[0], index.cast(dtypes.int64) - first.cast(dtypes.int64)


def _is_index(value: UOp, total: UOp) -> bool:
    """Loaded, or worked out unevenly from a term's position, as in the gradient of a resize."""
    is_uneven = any(_slope(value, {axis: 1}) is None for axis in total.src[1:])
    return _has_loads(value) or (is_uneven and value.dtype != dtypes.weakint)


def _prefixes(total: UOp, miss: Any) -> Iterator[tuple[UOp, bool, UOp]]:
    """Each `<` that makes the terms from some position on `miss`, with its value before there, and the position."""
    term, reduced = total.src
    for test in _tests(total, Ops.CMPLT):
        if dtypes.is_int(test.src[0].dtype) and not _has_loads(test):
            gap = test.src[1].cast(dtypes.weakint) - test.src[0].cast(dtypes.weakint)
            slope = _slope(gap, {reduced: 1})
            if slope in (1, -1) and _constant(term, {test: slope == 1}) == miss:
                first = gap.substitute({reduced: reduced.const_like(0)}, walk=True)
                yield test, slope == -1, first if slope == -1 else first * -1 + 1


def _tests(total: UOp, op: Ops) -> list[UOp]:
    """The comparisons that change from term to term."""
    nodes = total.src[0].toposort(lambda node: node.op not in (Ops.INDEX, Ops.REDUCE))
    return [
        node for node in nodes if node.op is op and node.src[0].dtype != dtypes.bool and _moves(node, total.src[1:])
    ]


def _outputs(total: UOp) -> list[UOp]:
    return [axis for axis in total.ranges if axis.arg[-1] is not AxisType.REDUCE]


def _is_plain(total: UOp) -> bool:
    return total.src[1].op is Ops.RANGE and len(_outputs(total)) == len(total.ranges)


def _moves(node: UOp, axes: Collection[UOp]) -> bool:
    return any(axis in node.ranges for axis in axes)


def _has_loads(node: UOp) -> bool:
    return any(each.op is Ops.INDEX for each in node.toposort())


def _assuming(term: UOp, known: Mapping[UOp, bool]) -> UOp:
    return term.substitute({test: test.const_like(value) for test, value in known.items()}, walk=True)


def _slope(value: UOp, steps: Mapping[UOp, int]) -> int | None:
    """By how much it changes when the axes move by these steps. None unless that is the same everywhere."""
    slopes: dict[UOp, int | None] = {}
    for node in value.toposort():
        known = [slope for source in node.src if (slope := slopes[source]) is not None]
        if node in steps or len(known) < len(node.src):
            slopes[node] = steps.get(node)
        elif not any(known) or (node.op in GroupOp.Comparison and known[0] == known[1]):
            slopes[node] = 0
        elif not _cannot_wrap(node):
            slopes[node] = None
        elif node.op is Ops.MUL and node.src[1].op is Ops.CONST:
            slopes[node] = known[0] * node.src[1].arg
        else:
            slopes[node] = sum(known) if node.op in (Ops.ADD, Ops.CAST) else None
    return slopes[value]


def _cannot_wrap(node: UOp) -> bool:
    """Of an integer that is made from positions."""
    if node.op is Ops.CAST and node.dtype in dtypes.ints:
        return bool(node.dtype.min <= node.src[0].vmin and node.src[0].vmax <= node.dtype.max)
    return node.dtype in (dtypes.weakint, dtypes.int32, dtypes.int64)


def _constant(value: UOp, known: Mapping[UOp, bool]) -> Any:
    """Its value wherever these tests come out so, or None. Unlike in tinygrad, a float times zero is not known."""
    values: dict[UOp, Any] = {}
    for node in value.toposort(lambda node: node.op not in (Ops.INDEX, Ops.REDUCE)):
        values[node] = known[node] if node in known else _folded(node, values.get)
    return values.get(value)


def _folded(node: UOp, value_of: Callable[[UOp], Any]) -> Any:
    sources = list(map(value_of, node.src))
    if node.op is Ops.CONST:
        return None if node.arg is Invalid else float(node.arg) if isinstance(node.arg, float) else node.arg
    if node.op is Ops.WHERE:
        return sources[2 - sources[0]] if sources[0] is not None else sources[1] if sources[1] == sources[2] else None
    if node.op is Ops.CAST and sources[0] is not None:
        is_exact = sources[0] in (0, 1) or (dtypes.is_float(node.dtype) and math.isinf(sources[0]))
        return (float if dtypes.is_float(node.dtype) else int)(sources[0]) if is_exact else None
    if node.op not in GroupOp.ALU:
        return None
    if None not in sources:
        return exec_alu(node.op, node.dtype, sources)
    if node.op in (Ops.AND, Ops.MUL) and not dtypes.is_float(node.dtype) and 0 in sources:
        return 0
    if node.op is Ops.OR and node.dtype == dtypes.bool and True in sources:
        return True
    return node.vmin if node.op is Ops.CMPLT and node.vmin == node.vmax and not _has_loads(node) else None
