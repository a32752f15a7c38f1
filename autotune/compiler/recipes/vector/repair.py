"""Work a sum out again term by term, where multiplying by a zero in place of leaving a term out has given NaN.

All of it is in functions of its own. Inlined, it has made the kernel's loops take twice as long.
"""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.vector import expressions
from autotune.compiler.recipes.vector.values import FLOAT, INT, Int, Scalar, Value, seldom
from autotune.compiler.recipes.vector.writer import Span, Writer, count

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
    code.helpers["has_nan"], value = _HAS_NAN, code.addresses[total][0]
    has_nan = INT.call("has_nan", code.values_of(total), count(down), count(across), pitch)
    with code.when(seldom(has_nan)), code.each([*down, *across]), code.when(value.differs_from(value)):
        code.set(value, plain_sum(code, total))


def plain_sum(code: Writer, total: UOp) -> Scalar:
    """A call that gives it at the present position."""
    loops, name, result = code.loops, code.name(total), expressions.result()
    terms = [code.whole(axis) for axis in loops.reduced_axes(total)]
    used = (each for each in loops.sums if each in total.src[0].toposort())
    earlier = {each: code.let(code.addresses[each], f"{code.name(each)}_here") for each in used}
    parameters: list[Value] = [*map(code.index, loops.outputs_of(total))]
    parameters += [span.count for span in terms if isinstance(span.count, Int)]
    with code.rare_function(f"{name}_plainly", [*parameters, *code.variables, *earlier.values()]) as call:
        plain, step = code.variable(FLOAT, "total", 0.0), result.store(result + total.src[0].cast(result.dtype))
        with code.each(terms):
            code.call(f"{name}_plain_term", step, plain.address, earlier)
        code.give_back(plain)
    return call
