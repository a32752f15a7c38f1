"""Sum a row of stored weights again in the plain way, where taking its scales and offsets out may have gone wrong.

A kernel looks at its activations and at its rows' sums, which costs far less than looking at every weight. For a sum
called `name`, the array `name` has a block's results, and `name_plain` the activations.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

from tinygrad.dtype import dtypes

from autotune.compiler.recipes.vector import unpacking
from autotune.compiler.recipes.vector.lanes import Row
from autotune.compiler.recipes.vector.writer import Span, Writer, count
from autotune.compiler.recipes.weights import Weights

# Activations that are smaller may underflow when they are divided by a code's place value. One that is larger swamps
# the others in its group's sum, even in a row whose weight for it is zero.
_TINY, _HUGE = 2.0**-80, 2.0**20
_CLEAR_OF_TINY = 2.0**-60  # beside a number of this size, what such an underflow loses does not show
_STEP = 32  # the terms that are unpacked at a time, unless a period has more
# It is not inlined, or its constants would take registers from the kernel's loops.
_HAS_UNTRUSTED = """\
#define UNTRUSTED(sum, least) !((__builtin_fabsf(sum) >= least) & (__builtin_fabsf(sum) <= __FLT_MAX__))
__attribute__((noinline)) static int has_untrusted(const float* sums, int length, float least) {
  int found = 0;
  #pragma clang loop interleave_count(1) unroll(disable)
  for (int at = 0; at < length; at++) found |= UNTRUSTED(sums[at], least);
  return found;
}"""


def find_least_trusted(code: Writer, name: str, terms: int) -> None:
    """The size from which a row's sum can be trusted. It is 0 for ordinary activations, and may be infinite."""
    with code.scope():
        # Sizes are compared by their bits. Taking 1 off those of a zero makes it the largest.
        code.line("unsigned least = -1, greatest = 0;")
        code.ask_for_vectors(str(terms), terms, 2)
        with code.scope(f"for (int at = 0; at < {terms}; at++)"):
            code.line(f"unsigned size; __builtin_memcpy(&size, {name}_plain + at, 4); size &= 0x7fffffff;")
            code.line("least = LEAST(size - 1, least), greatest = size > greatest ? size : greatest;")
        is_extreme = f"greatest > {_bits(_HUGE)} || greatest - 1 < {_bits(_CLEAR_OF_TINY)}"
        least = f"{is_extreme} ? __builtin_inff() : least < {_bits(_TINY)} ? {_CLEAR_OF_TINY.hex()}f : 0.0f"
        code.line(f"*{code.array(f'{name}_trusted', 1)} = {least};")


def repair(code: Writer, name: str, weights: Weights, block: Sequence[Span], has_least: bool) -> None:
    """Replace each sum that is infinite, NaN, or smaller than what `find_least_trusted` has found."""
    code.helpers["has_untrusted"], least = _HAS_UNTRUSTED, f"*{name}_trusted" if has_least else "0.0f"
    with (
        code.scope(f"if (__builtin_expect(has_untrusted({name}, {count(block)}, {least}), 0))"),
        code.scope(f"for (int row = 0; row < {count(block)}; row++)"),
        code.scope(f"if (UNTRUSTED({name}[row], {least}))"),
    ):
        row = Row(code, weights, "row0")
        with code.at(block, "row"):
            row.find(f"{name}_row")
        given = [f"{'float' if dtypes.is_float(node.dtype) else 'long'} {each}" for node, each in row.constants.items()]
        with code.rare_function(f"{name}_plainly", [*given, f"const float* {name}_plain"]) as call:
            _sum_plainly(row, f"{name}_plain")
        code.line(f"{name}[row] = {call};")


def _sum_plainly(row: Row, activations: str) -> None:
    """Each weight is worked out in full before it meets its activation."""
    code, period, terms = row.code, row.weights.period, row.weights.terms
    length = max(each for each in range(period, max(period, _STEP) + 1, period) if terms % each == 0)
    code.line(f"float unpacked[{length}], total = 0.0f;")
    code.line("#pragma nounroll")
    with code.scope(f"for (int step = 0; step < {terms // length}; step++)"):
        unpacking.unpack_in_order(row, f"step * {length // period}", length, "unpacked")
        code.line("#pragma clang loop unroll(disable) interleave_count(1)")
        with code.scope(f"for (int at = 0; at < {length}; at++)"):
            code.line("#pragma clang fp reassociate(on)")
            code.line(f"total += unpacked[at] * {activations}[step * {length} + at];")
    code.line("return total;")


def _bits(number: float) -> str:
    return f"{int.from_bytes(struct.pack('>f', number), 'big'):#x}u"
