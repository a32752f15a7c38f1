"""Evaluate a block of a product's operand into scratch memory, in the order in which a register tile reads it."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import COSTLY, KernelLoops, size
from autotune.compiler.recipes.vector import expressions
from autotune.compiler.recipes.vector.writer import LANES, Span, Writer, count, most, round_up

VECTORS, ROWS = "packed", "strip"  # the arrays
_CACHE_LINE = 16  # floats


def pitch(spans: Sequence[Span]) -> int:
    """The floats from one row of a scratch matrix to the next. An odd number of cache lines spreads over the cache."""
    return round_up(most(spans), _CACHE_LINE) | _CACHE_LINE


def goes_by_rows(loops: KernelLoops, value: UOp, outputs: Sequence[UOp], terms: Sequence[UOp]) -> bool:
    """Whether an operand is more nearly contiguous along the sum than along its outputs."""
    return size(terms[-1]) >= 2 * LANES[0] and loops.step(value, terms[-1]) + 1 < loops.step(value, outputs[-1])


def pack_vectors(code: Writer, name: str, value: UOp, outputs: Sequence[Span], terms: Sequence[Span]) -> None:
    """Fill VECTORS with a row for each term. A row is filled up to a whole vector."""
    lanes, row_pitch = code.lanes, pitch(outputs)
    code.array(VECTORS, round_up(most(terms), lanes) * row_pitch)
    if goes_by_rows(code.loops, value, [span.axis for span in outputs], [span.axis for span in terms]):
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
            code.call(name, expressions.result().store(value), f"{row} + {code.position(outputs)}")


def pack_rows(
    code: Writer, name: str, value: UOp, outputs: Sequence[Span], first: str, rows: int, terms: Sequence[Span]
) -> None:
    """Fill ROWS with a row of terms for each of some outputs."""
    code.array(ROWS, rows * pitch(terms))
    code.line("#pragma nounroll")
    with (
        code.scope(f"for (int at = 0; at < {rows}; at++)"),
        code.at(outputs, f"{first} + at"),
        code.each(terms, _gains_by_vectors(code.loops, value, terms)),
    ):
        code.call(name, expressions.result().store(value), f"{ROWS} + at * {pitch(terms)} + {code.position(terms)}")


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
