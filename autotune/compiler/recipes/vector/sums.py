"""Two ways to compute a sum or a maximum for a block of outputs: with vectors along its terms, or along the outputs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import COSTLY, KernelLoops, working_type
from autotune.compiler.recipes.vector import expressions
from autotune.compiler.recipes.vector.values import INT, Index, Int, Pointer, Scalar, choose, least
from autotune.compiler.recipes.vector.writer import Blocks, Span, Writer, c_type, count, most


def along_terms(code: Writer, total: UOp, block: Sequence[Span], rows: int) -> None:
    """Each of `rows` neighbouring outputs keeps a vector of partial results, whose lanes are joined at the end."""
    spans, lanes, kind = own_spans(code, total, block), code.lanes, c_type(total)
    *outer, terms = map(code.whole, code.loops.reduced_axes(total))
    last = next((span for span in reversed(spans) if span.most > 1), None)
    rows = min(rows, last.most) if last else 1
    first, end = (last.first, last.first + last.count) if last else (0, 1)

    with code.each([span for span in spans if span is not last]), code.loop("row", end, rows, first) as row:
        # The last rows are filled up with copies of the very last, so that no load leaves its buffer.
        shifts = [{last.axis: code.let(least(row + at, end - 1), f"row{at}")} if last else {} for at in range(rows)]
        partial = code.local_array(kind, "partial", rows * lanes, aligned=True)
        with code.loop("at", rows) as at:
            code.set(partial.to(code.vector)[at], _start(total))
        with code.each(outer):
            for term, length in code.pieces("term", terms, lanes):
                with code.vector_loop("lane", length, lanes) as lane:
                    for number, shift in enumerate(shifts):
                        with code.scope():  # the address of an earlier sum names the row's own index
                            for axis, position in shift.items():
                                code.define(code.index(axis), position)
                            _add_term(code, total, partial + number * lanes + lane, {terms.axis: term + lane})
        with code.loop("at", least(rows, end - row)) as at:
            joined = _joined(code, total, partial + at * lanes)
            if last:
                code.define(code.index(last.axis), row + at)
            code.set(code.addresses[total][0], joined)


def along_outputs(code: Writer, total: UOp, block: Sequence[Span], vectors: int, depth: int) -> None:
    """Each lane is one output. Up to `depth` terms are added while a few vectors of results stay in registers."""
    if not (spans := own_spans(code, total, block)):
        return along_terms(code, total, block, 1)
    (*outer, last), kind, kept = spans, c_type(total), code.addresses[total][0]
    with code.loop("at", count(spans)) as at:
        code.set(code.values_of(total).to(kind)[at], _start(total))

    @contextlib.contextmanager
    def each_lane(start: Int, length: Index) -> Iterator[Int]:
        with code.vector_loop("lane", length, length if isinstance(length, int) else last.most, vectors) as lane:
            code.define(code.index(last.axis), last.first + start + lane)
            yield lane

    with code.blocks(Blocks(code.loops.reduced_axes(total), depth)) as terms, code.each(outer):
        for start, length in code.pieces("start", last, vectors * code.lanes):
            partial = code.local_array(kind, "partial", vectors * code.lanes, aligned=True)
            with each_lane(start, length) as lane:
                code.set(partial[lane], kept)
            with code.each(terms), each_lane(start, length) as lane:
                _add_term(code, total, partial + lane)
            with each_lane(start, length) as lane:
                code.set(kept, partial[lane])


def store(code: Writer, block: Sequence[Span]) -> None:
    """Finish a block: the work that is fused after the sums, and the store."""
    with code.each(block, True, at_once(code.loops, code.loops.store)):
        code.call("finish", code.loops.store)


def at_once(loops: KernelLoops, value: UOp) -> int:
    """How many vectors to work on together. An exponential is one long chain, in which each step waits for the last."""
    return 2 if any(node.op in COSTLY for node in value.toposort(lambda node: node not in loops.sums)) else 1


def own_spans(code: Writer, total: UOp, block: Sequence[Span]) -> list[Span]:
    """The part of the block that a sum varies over. Its values get an array."""
    spans = [span for span in block if span.axis in total.ranges]
    code.addresses[total] = code.reserve(code.values_of(total), most(spans)).to(c_type(total)) + code.position(spans)
    return spans


def _start(total: UOp) -> float:
    if c_type(total) == INT:
        return 0
    return 0.0 if total.arg[0] is Ops.ADD else -math.inf


def _joined(code: Writer, total: UOp, partial: Pointer[Scalar]) -> Scalar:
    """The sum or the maximum of one vector of partial results."""
    joined = code.variable(kind := c_type(total), "joined", _start(total))
    with code.vector_loop("lane", code.lanes, code.lanes) as lane:
        each = partial[lane]
        code.set(joined, joined + each if total.arg[0] is Ops.ADD else choose(kind, joined < each, each, joined))
    return joined


def _add_term(code: Writer, total: UOp, partial: Pointer[Scalar], instead: Mapping[UOp, Int] = {}) -> None:
    result = expressions.result(working_type(total))
    step = result.store(result.alu(total.arg[0], total.src[0].cast(result.dtype)))
    code.call(f"{code.name(total)}_term", step, partial, instead)
