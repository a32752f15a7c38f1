"""Evaluate a block of a product's operand into scratch memory, in the order in which a register tile reads it."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import COSTLY, KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.vector import expressions, unpacking
from autotune.compiler.recipes.vector.lanes import Row
from autotune.compiler.recipes.vector.writer import LANES, Span, Writer, c_type, count, most, round_up
from autotune.compiler.recipes.weights import Weights

VECTORS, ROWS = "packed", "strip"  # the arrays
_CACHE_LINE = 16  # floats


def pitch(spans: Sequence[Span]) -> int:
    """The floats from one row of a scratch matrix to the next. An odd number of cache lines spreads over the cache."""
    return round_up(most(spans), _CACHE_LINE) | _CACHE_LINE


def goes_by_rows(loops: KernelLoops, value: UOp, outputs: Sequence[UOp], terms: Sequence[UOp]) -> bool:
    """Whether an operand is more nearly contiguous along the sum than along its outputs."""
    return size(terms[-1]) >= 2 * LANES[0] and loops.step(value, terms[-1]) + 1 < loops.step(value, outputs[-1])


def pack_vectors(code: Writer, name: str, value: UOp | Weights, outputs: Sequence[Span], terms: Sequence[Span]) -> None:
    """Fill VECTORS with a row for each term. A row is filled up to a whole vector."""
    lanes, row_pitch = code.lanes, pitch(outputs)
    code.array(VECTORS, round_up(most(terms), lanes) * row_pitch)
    if isinstance(value, Weights) or goes_by_rows(
        code.loops, value, [span.axis for span in outputs], [span.axis for span in terms]
    ):
        with code.scope(f"for (int column = 0; column < {count(outputs)}; column += {lanes})"):
            pack_rows(code, name, value, outputs, "column", lanes, terms)
            with code.scope(f"for (int term = 0; term < {count(terms)}; term += {lanes})"):
                transpose(code, f"{VECTORS} + term * {row_pitch} + column", row_pitch, f"{ROWS} + term", pitch(terms))
        return
    with code.each(terms):
        row = f"{VECTORS} + {code.position(terms)} * {row_pitch}"
        if not count(outputs).isdigit() or most(outputs) % lanes:  # what was there may be denormal, and so slow
            code.line(f"((vector*)({row}))[({count(outputs)} - 1) / {lanes}] = 0.0f;")
        with code.each(outputs, _gains_by_vectors(code.loops, value, outputs)):
            _evaluate(code, name, value, f"{row} + {code.position(outputs)}")


def pack_rows(
    code: Writer, name: str, value: UOp | Weights, outputs: Sequence[Span], first: str, rows: int, terms: Sequence[Span]
) -> None:
    """Fill ROWS with a row of terms for each of some outputs."""
    code.array(ROWS, rows * pitch(terms))
    if isinstance(value, Weights):
        return _unpack_rows(code, name, value, outputs, first, rows, terms)
    code.line("#pragma nounroll")
    with (
        code.scope(f"for (int at = 0; at < {rows}; at++)"),
        code.at(outputs, f"{first} + at"),
        code.each(terms, _gains_by_vectors(code.loops, value, terms)),
    ):
        _evaluate(code, name, value, f"{ROWS} + at * {pitch(terms)} + {code.position(terms)}")


def _unpack_rows(
    code: Writer, name: str, weights: Weights, outputs: Sequence[Span], first: str, rows: int, terms: Sequence[Span]
) -> None:
    """The same for stored weights. While a row is unpacked, the one that will take its place is prefetched."""
    period, length = weights.period, unpacking.step_length(weights, code.lanes)
    cut = next((at for at, span in enumerate(terms) if span.most > 1), 0)
    inner = volume(weights.axes[cut + 1 :])
    if any(each * inner % period for each in (terms[cut].most, size(terms[cut].axis))):
        raise Unfit("its depth cuts a block of weights")
    start = " + ".join(f"{span.first} * {volume(weights.axes[at + 1 :])}" for at, span in enumerate(terms))
    ahead = rows * code.loops.stride(weights.main.buffer.index(weights.main.row), outputs[-1].axis)
    with code.scope():
        code.line("#pragma nounroll")
        with code.scope(f"for (int at = 0; at < {rows}; at++)"), code.at(outputs, f"{first} + at"):
            (row := Row(code, weights, "weights")).find(name)
            code.line(f"const int first_period = ({start}) / {period};")
            code.line("int term = 0;")
            is_whole = all(each * inner % length == 0 for each in (terms[cut].most, size(terms[cut].axis)))
            for step in [length] * (length <= most(terms)) + [period] * (not is_whole):
                code.line("#pragma nounroll")
                with code.scope(f"for (; term + {step} <= {count(terms)}; term += {step})"):
                    periods = f"(first_period + (unsigned)term / {period})"
                    if step == length:
                        unpacking.prefetch(row, periods, step, str(ahead * weights.main.buffer.dtype.itemsize), 2)
                    unpacking.unpack_in_order(row, periods, step, f"{ROWS} + at * {pitch(terms)} + term")


def _evaluate(code: Writer, name: str, value: UOp, address: str) -> None:
    address = address if c_type(value) == "float" else f"(int*)({address})"
    code.call(name, expressions.result(value.dtype).store(value), address)


def _gains_by_vectors(loops: KernelLoops, value: UOp, spans: Sequence[Span]) -> bool:
    """Gathering a vector takes longer than copying its elements, unless there is much to compute."""
    return not loops.step(value, spans[-1].axis) or any(node.op in COSTLY for node in value.toposort())


def transpose(code: Writer, to: str, to_pitch: int, source: str, source_pitch: int) -> None:
    """Copy a square of one vector's width."""
    code.helpers["transpose"] = _transpose_function(code.lanes)
    code.line(f"transpose({to}, {to_pitch}, {source}, {source_pitch});")


def _transpose_function(lanes: int) -> str:
    """Each round interleaves the first half of the rows with the second. After log2(lanes) of them it is done."""
    half, rounds = lanes // 2, lanes.bit_length() - 1
    lines = [f"{expressions.INLINE} transpose(float* to, int to_pitch, const float* from, int from_pitch) {{"]
    lines += [f"  vector r0_{row} = *(const vector*)(from + {row} * from_pitch);" for row in range(lanes)]
    for done in range(rounds):
        for row in range(lanes):
            order = ", ".join(str(row % 2 * half + lane // 2 + lane % 2 * lanes) for lane in range(lanes))
            pair = f"r{done}_{row // 2}, r{done}_{row // 2 + half}"
            lines.append(f"  vector r{done + 1}_{row} = __builtin_shufflevector({pair}, {order});")
    lines += [f"  *(vector*)(to + {row} * to_pitch) = r{rounds}_{row};" for row in range(lanes)]
    return "\n".join([*lines, "}"])
