"""Work a sum out again term by term, where multiplying by a zero in place of leaving a term out has given NaN.

All of it is in functions of its own. Inlined, it has made the kernel's loops take twice as long.
"""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.vector import expressions
from autotune.compiler.recipes.vector.writer import Span, Writer, c_type, count

_HAS_NAN = """\
__attribute__((noinline)) static int has_nan(const float* sums, int rows, int columns, int pitch) {
  int found = 0;
  for (int row = 0; row < rows; row++, sums += pitch) {
    #pragma clang loop interleave_count(1) unroll(disable)
    for (int column = 0; column < columns; column++) found |= sums[column] != sums[column];
  }
  return found;
}"""


def redo_nans(code: Writer, total: UOp, down: Sequence[Span], across: Sequence[Span], pitch: int) -> None:
    """Replace each NaN in a block of this sum's values, which lie in rows of `pitch`, with the plain sum."""
    code.helpers["has_nan"], name, value = _HAS_NAN, code.name(total), f"*({code.addresses[total]})"
    with (
        code.scope(f"if (__builtin_expect(has_nan({name}, {count(down)}, {count(across)}, {pitch}), 0))"),
        code.each([*down, *across]),
        code.scope(f"if ({value} != {value})"),
    ):
        code.line(f"{value} = {_plain_sum(code, total)};")


def _plain_sum(code: Writer, total: UOp) -> str:
    """A call that gives it at the present position."""
    loops, name, result = code.loops, code.name(total), expressions.result()
    terms = [code.whole(axis) for axis in loops.reduced_axes(total)]
    earlier = {each: f"{code.name(each)}_here" for each in loops.sums if each in total.src[0].toposort()}
    for each, pointer in earlier.items():
        code.line(f"{c_type(each)}* {pointer} = {code.addresses[each]};")
    parameters = [f"const int {code.name(axis)}" for axis in loops.outputs_of(total)]
    parameters += [f"const int {span.count}" for span in terms if not span.count.isdigit()]
    parameters += [f"const long long {code.name(each)}" for each in loops.variables]
    parameters += [f"{c_type(each)}* {pointer}" for each, pointer in earlier.items()]
    with code.rare_function(f"{name}_plainly", parameters) as call:
        code.line("float total = 0.0f;")
        with code.each(terms):
            code.call(f"{name}_plain_term", result.store(result + total.src[0].cast(result.dtype)), "&total", earlier)
        code.line("return total;")
    return call
