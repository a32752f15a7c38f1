"""Two ways to compute a sum or a maximum for a block of outputs: with vectors along its terms, or along the outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import working_type
from autotune.compiler.recipes.vector import expressions
from autotune.compiler.recipes.vector.writer import Span, Writer, c_type, count, most, typed


def along_terms(code: Writer, total: UOp, block: Sequence[Span], rows: int) -> None:
    """Each of `rows` neighbouring outputs keeps a vector of partial results, whose lanes are joined at the end."""
    spans, lanes, kind = own_spans(code, total, block), code.lanes, c_type(total)
    *outer, terms = map(code.whole, code.loops.reduced_axes(total))
    last = next((span for span in reversed(spans) if span.most > 1), None)
    rows = min(rows, last.most) if last else 1
    # The last rows are filled up with copies of the very last, so that no load leaves its buffer.
    shifts = [{last.axis: f"row{row}"} if last else {} for row in range(rows)]
    first, end = (last.first, f"{last.first} + {last.count}") if last else ("0", "1")

    with (
        code.each([span for span in spans if span is not last]),
        code.scope(f"for (int row = {first}; row < {end}; row += {rows})"),
    ):
        code.line(f"const int {', '.join(f'row{row} = LEAST(row + {row}, {end} - 1)' for row in range(rows))};")
        code.line(f"{kind} partial[{rows}][{lanes}] __attribute__((aligned(64)));")
        code.line(f"for (int at = 0; at < {rows}; at++) *(vector*)partial[at] = {_start(total)};")
        with code.each(outer):
            for length in code.pieces("term", terms, lanes):
                code.ask_for_vectors(length, lanes)
                with code.scope(f"for (int lane = 0; lane < {length}; lane++)"):
                    for row, shift in enumerate(shifts):
                        _add_term(code, total, f"&partial[{row}][lane]", shift | {terms.axis: "term + lane"})
        with code.scope(f"for (int at = 0; at < LEAST({rows}, {end} - row); at++)"):
            code.line(f"{kind} *lanes = partial[at], joined = {_start(total)};")
            code.ask_for_vectors(str(lanes), lanes)
            join = "joined + lanes[lane]" if total.arg[0] is Ops.ADD else "joined < lanes[lane] ? lanes[lane] : joined"
            code.line(f"for (int lane = 0; lane < {lanes}; lane++) joined = {join};")
            if last:
                code.line(f"const int {code.name(last.axis)} = row + at;")
            code.line(f"*({code.addresses[total]}) = joined;")


def along_outputs(code: Writer, total: UOp, block: Sequence[Span], vectors: int, depth: int) -> None:
    """Each lane is one output. Up to `depth` terms are added while a few vectors of results stay in registers."""
    spans, name = own_spans(code, total, block), code.name(total)
    if not spans:
        return along_terms(code, total, block, 1)
    *outer, last = spans
    code.line(f"for (int at = 0; at < {count(spans)}; at++) {typed(name, total)}[at] = {_start(total)};")

    def over_lanes(length: str, statement: Callable[[], None]) -> None:
        code.ask_for_vectors(length, int(length) if length.isdigit() else last.most, vectors)
        with code.scope(f"for (int lane = 0; lane < {length}; lane++)"):
            code.line(f"const int {code.name(last.axis)} = {last.first} + start + lane;")
            statement()

    with code.blocks(code.loops.reduced_axes(total), depth) as terms, code.each(outer):
        for length in code.pieces("start", last, vectors * code.lanes):
            code.line(f"{c_type(total)} partial[{vectors * code.lanes}] __attribute__((aligned(64)));")
            over_lanes(length, lambda: code.line(f"partial[lane] = *({code.addresses[total]});"))
            with code.each(terms):
                over_lanes(length, lambda: _add_term(code, total, "&partial[lane]", {}))
            over_lanes(length, lambda: code.line(f"*({code.addresses[total]}) = partial[lane];"))


def store(code: Writer, block: Sequence[Span]) -> None:
    """Finish a block: the work that is fused after the sums, and the store."""
    with code.each(block, vectorise=True):
        code.call("finish", code.loops.store)


def own_spans(code: Writer, total: UOp, block: Sequence[Span]) -> list[Span]:
    """The part of the block that a sum varies over. Its values get an array."""
    spans = [span for span in block if span.axis in total.ranges]
    code.addresses[total] = f"{typed(code.array(code.name(total), most(spans)), total)} + {code.position(spans)}"
    return spans


def _start(total: UOp) -> str:
    if c_type(total) == "int":
        return "0"
    return "0.0f" if total.arg[0] is Ops.ADD else "-__builtin_inff()"


def _add_term(code: Writer, total: UOp, partial: str, instead: dict[UOp, str]) -> None:
    result = expressions.result(working_type(total))
    step = result.store(result.alu(total.arg[0], total.src[0].cast(result.dtype)))
    code.call(f"{code.name(total)}_term", step, partial, instead)
