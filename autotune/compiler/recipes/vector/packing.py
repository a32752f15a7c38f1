"""Evaluate a block of a product's operand into scratch memory, in the order in which a register tile reads it."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import COSTLY, KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.vector import sums, unpacking
from autotune.compiler.recipes.vector.code import INLINE, LANES
from autotune.compiler.recipes.vector.lanes import Row
from autotune.compiler.recipes.vector.units import first_position
from autotune.compiler.recipes.vector.values import INT, UNSIGNED, Index, Pointer, Scalar, floats, is_multiple
from autotune.compiler.recipes.vector.writer import CACHE_LINE, Span, Writer, c_type, count, most, round_up
from autotune.compiler.recipes.weights import Weights

VECTORS, ROWS = floats("packed"), floats("strip")


def pitch(spans: Sequence[Span]) -> int:
    """The floats from one row of a scratch matrix to the next. An odd number of cache lines spreads over the cache."""
    return round_up(most(spans), CACHE_LINE) | CACHE_LINE


def goes_by_rows(loops: KernelLoops, value: UOp, outputs: Sequence[UOp], terms: Sequence[UOp]) -> bool:
    """Whether an operand is more nearly contiguous along the sum than along its outputs."""
    return size(terms[-1]) >= 2 * LANES[0] and loops.step(value, terms[-1]) + 1 < loops.step(value, outputs[-1])


def pack_vectors(code: Writer, name: str, value: UOp | Weights, outputs: Sequence[Span], terms: Sequence[Span]) -> None:
    """Fill VECTORS with a row for each term. A row is filled up to a whole vector."""
    lanes, row_pitch = code.lanes, pitch(outputs)
    code.reserve(VECTORS, round_up(most(terms), lanes) * row_pitch)
    if isinstance(value, Weights) or goes_by_rows(
        code.loops, value, [span.axis for span in outputs], [span.axis for span in terms]
    ):
        with code.loop("column", count(outputs), lanes) as column:
            pack_rows(code, name, value, outputs, column, lanes, terms)
            with code.loop("term", count(terms), lanes) as term:
                transpose(code, VECTORS + term * row_pitch + column, row_pitch, ROWS + term, pitch(terms))
        return
    with code.each(terms):
        row = VECTORS + code.position(terms) * row_pitch
        if not is_multiple(count(outputs), lanes):  # what was there may be denormal, and so slow
            code.set(row.to(code.vector)[(count(outputs) - 1) // lanes], 0.0)
        with code.each(outputs, _gains_by_vectors(code.loops, value, outputs), sums.at_once(code.loops, value)):
            code.evaluate(name, value, row.to(c_type(value))[code.position(outputs)])


def pack_rows(
    code: Writer,
    name: str,
    value: UOp | Weights,
    outputs: Sequence[Span],
    first: Index,
    rows: int,
    terms: Sequence[Span],
) -> None:
    """Fill ROWS with a row of terms for each of some outputs."""
    code.reserve(ROWS, rows * pitch(terms))
    with code.loop("at", rows, unroll=False) as at, code.at(outputs, first + at):
        row = ROWS + at * pitch(terms)
        if isinstance(value, Weights):
            ahead = rows * code.loops.stride(value.main.buffer.index(value.main.row), outputs[-1].axis)
            return _unpack_row(Row(code, value, "weights"), name, terms, row, ahead)
        with code.each(terms, _gains_by_vectors(code.loops, value, terms), sums.at_once(code.loops, value)):
            code.evaluate(name, value, row.to(c_type(value))[code.position(terms)])


def _unpack_row(row: Row, name: str, terms: Sequence[Span], to: Pointer[Scalar], ahead: int) -> None:
    """Meanwhile the row that will take its place, `ahead` elements on, is prefetched."""
    code, weights = row.code, row.weights
    period, length = weights.period, unpacking.step_length(weights, code.lanes)
    cut = next((at for at, span in enumerate(terms) if span.most > 1), 0)
    lengths = [each * volume(weights.axes[cut + 1 :]) for each in (terms[cut].most, size(terms[cut].axis))]
    if any(each % period for each in lengths):
        raise Unfit("its depth cuts a block of weights")
    row.find(name)
    first_period = code.let(first_position(code, terms) // period, "first_period")
    term = code.variable(INT, "term", 0)
    for step in [length] * (length <= most(terms)) + [period] * any(each % length for each in lengths):
        with code.loop_while(term, term + step <= count(terms), step, unroll=False):
            periods = first_period + UNSIGNED.cast(term) // period
            if step == length:
                unpacking.prefetch(row, periods, step, ahead * weights.main.buffer.dtype.itemsize, 2)
            unpacking.unpack_in_order(row, periods, step, to + term)


def _gains_by_vectors(loops: KernelLoops, value: UOp, spans: Sequence[Span]) -> bool:
    """Gathering a vector takes longer than copying its elements, unless there is much to compute."""
    return not loops.step(value, spans[-1].axis) or any(node.op in COSTLY for node in value.toposort())


def transpose(code: Writer, to: Pointer[Scalar], to_pitch: int, source: Pointer[Scalar], source_pitch: int) -> None:
    """Copy a square of one vector's width."""
    if "transpose" not in code.helpers:
        _write_transpose(code)
    code.do("transpose", to, to_pitch, source, source_pitch)


def _write_transpose(code: Writer) -> None:
    """Each round interleaves the first half of the rows with the second. After log2(lanes) of them it is done."""
    lanes, half = code.lanes, code.lanes // 2
    to, to_pitch, source, source_pitch = floats("to"), INT.named("to_pitch"), floats("from"), INT.named("from_pitch")
    orders = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    with code.function(f"{INLINE} void", "transpose", [to, to_pitch, source, source_pitch]):
        rows = [code.let((source + row * source_pitch).to(code.vector)[0]) for row in range(lanes)]
        for _ in range(half.bit_length()):
            rows = [code.let(rows[at].shuffled(order, rows[at + half])) for at in range(half) for order in orders]
        for row, vector in enumerate(rows):
            code.set((to + row * to_pitch).to(code.vector)[0], vector)
