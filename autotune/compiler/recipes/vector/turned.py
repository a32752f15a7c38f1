"""Elementwise work that is done along another axis than the output's innermost, and then transposed into place.

A change of layout then reads whole vectors. A resize works out where a column comes from once, for several rows.
"""

from __future__ import annotations

import functools
import operator

from tinygrad.dtype import Invalid, dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import COSTLY, KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.vector import expressions, packing, tasks
from autotune.compiler.recipes.vector.code import LANES
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.units import Units
from autotune.compiler.recipes.vector.values import INT, Pointer, Scalar, floats
from autotune.compiler.recipes.vector.writer import Blocks, Span, Writer, count, is_clang, most, round_up, vector_unit
from autotune.model.numbers import Choice, Size

NUMBERS = {
    "axis": Choice((1, 2, 3, 4), default=1, settled=True),  # of the work, counted from the output's innermost
    "lanes": Size(LANES, default=4),
    "height": Size((8, 16, 32, 64), default=16),  # a block's limits, along that axis and along the innermost
    "width": Size((32, 64, 128, 256, 512), default=128),
    "grain": Size((1, 4, 16, 64), default=16, settled=True),  # as in tasks.py
}
_STRIP, _BLOCK = floats("strip"), floats("block")
_LEAST_LENGTH = 8  # of both axes
_FAR = 16  # elements from one load to the next, so that each is in a cache line of its own
_MANY_LINES = 96
_ONE_SET = 512  # elements. Loads that are a multiple of this apart compete for a few lines of the cache


def first_tries(loops: KernelLoops) -> FirstTries:
    if not _is_elementwise(loops) or size(last := loops.outputs[-1]) < _LEAST_LENGTH:
        return
    value, (widest, _) = loops.store.src[1], vector_unit(loops.renderer)
    others = zip(NUMBERS["axis"].values, loops.outputs[-2::-1])
    even = {at: axis for at, axis in others if size(axis) >= _LEAST_LENGTH and _is_even(loops, axis)}
    if not even:
        return
    at, along = min(even.items(), key=lambda each: loops.step(value, each[1]))
    if any(dtypes.is_float(node.dtype) for node in _address_work(loops, last)):
        strides = (loops.stride(load, along) for load in loops.loads(value))
        height = 8 if any(stride and stride % _ONE_SET == 0 for stride in strides) else 64
    elif not loops.step(value, along) and _is_slow_along(loops, last):
        height = 64 if size(along) >= 512 else 32
    else:
        return
    lanes = max(each for each in LANES if each <= min(widest, height, size(last), size(along)))
    yield {"axis": at, "lanes": lanes, "height": height, "width": 256}, 1.1


def build(loops: KernelLoops, axis: int, lanes: int, height: int, width: int, grain: int) -> VectorSource:
    if not _is_elementwise(loops) or axis >= len(loops.outputs):
        raise Unfit("it is not elementwise work on floats, with that output axis")
    code, along, last = tasks.TaskWriter(loops, lanes, grain), loops.outputs[-1 - axis], loops.outputs[-1]
    others = [each for each in loops.outputs if each not in (along, last)]
    major, minor = Units(code, Blocks([along], height, lanes, others)), Units(code, Blocks([last], width, lanes))
    *outer, down = major.spans
    across, (place, value) = minor.spans, loops.store.src
    strip_pitch, pitch = packing.pitch([down]), packing.pitch(across)
    code.reserve(_STRIP, lanes * strip_pitch)
    code.reserve(_BLOCK, round_up(most([down]), lanes) * pitch)
    with code.phase(loops.operations() + 4 * volume(loops.outputs), major, minor), code.each(outer):
        with code.loop("column", count(across), lanes) as column:
            with code.loop("at", lanes, unroll=False) as at, code.at(across, column + at):
                _evaluate_along(code, value, down, _STRIP + at * strip_pitch)
            with code.loop("row", down.count, lanes) as row:
                packing.transpose(code, _BLOCK + row * pitch + column, pitch, _STRIP + row, strip_pitch)
        with code.each([down, *across], vectorise=True):
            finished = _BLOCK + code.position([down]) * pitch + code.position(across)
            code.call("finish", place.store(expressions.result().cast(value.dtype)), finished)
    return code.source("turned")


def _evaluate_along(code: Writer, value: UOp, span: Span, to: Pointer[Scalar]) -> None:
    """Masks that stay the same along the span are tested once, since clang would test them for each lane."""

    def loop(name: str, element: UOp) -> None:
        with code.vector_loop("lane", span.count, span.most) as lane:
            code.define(code.index(span.axis), span.first + lane)
            code.evaluate(name, element, to[lane])

    masks = (address.get_valid() for load in code.loops.loads(value) for address in load.src[1:])
    tests = [test for mask in masks for test in mask.split_uop(Ops.AND) if test.ranges and span.axis not in test.ranges]
    if not tests or any(node.op is Ops.INDEX for node in UOp.sink(*tests).toposort()):
        return loop("element", value)
    code.evaluate("is_inside", functools.reduce(operator.and_, dict.fromkeys(tests)), is_inside := code.variable(INT))
    with code.when(is_inside):
        loop("element_inside", value.substitute(dict.fromkeys(tests, UOp.const(True)), walk=True))
    with code.otherwise():
        loop("element", value)


def _is_elementwise(loops: KernelLoops) -> bool:
    """And each output is written, with a number that a float32 holds."""
    place, value, *mask = loops.store.src
    is_masked = bool(mask) or any(node.arg is Invalid for node in place.toposort())
    is_masked = is_masked or any(node.arg is Invalid for node in value.toposort(lambda each: each.op is not Ops.INDEX))
    is_float = value.dtype in (dtypes.float32, dtypes.float16, dtypes.bfloat16)
    return not loops.reductions and len(loops.outputs) > 1 and is_float and not is_masked


def _is_slow_along(loops: KernelLoops, last: UOp) -> bool:
    """A plain copy is quick while the lines that it reads stay in the cache. A bfloat16 would be rounded twice."""
    value = loops.store.src[1]
    stride = max((loops.stride(load, last) for load in loops.loads(value)), default=0)
    if stride < _FAR or not _is_even(loops, last) or value.dtype == dtypes.bfloat16:
        return False
    return size(last) >= _MANY_LINES or stride % _ONE_SET == 0 or any(node.op in COSTLY for node in value.toposort())


def _address_work(loops: KernelLoops, axis: UOp) -> list[UOp]:
    """What the loads' addresses work out from this axis."""
    addresses = UOp.sink(*(address.get_idx() for load in loops.loads(loops.store.src[1]) for address in load.src[1:]))
    return [node for node in addresses.toposort() if node.op not in (Ops.SINK, Ops.RANGE) and axis in node.ranges]


def _is_even(loops: KernelLoops, axis: UOp) -> bool:
    """Whether each load has one stride along it."""
    return all(node.op in (Ops.ADD, Ops.MUL) for node in _address_work(loops, axis))


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
