"""Sum a row of stored weights again in the plain way, where taking its scales and offsets out may have gone wrong.

A kernel looks at its activations and at its rows' sums, which costs far less than looking at every weight.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.vector import unpacking
from autotune.compiler.recipes.vector.lanes import Row
from autotune.compiler.recipes.vector.values import (
    FLOAT,
    INT,
    UNSIGNED,
    Int,
    Pointer,
    Scalar,
    choose,
    either,
    floats,
    least,
    seldom,
)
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


def find_least_trusted(code: Writer, activations: Pointer[Scalar], terms: int) -> Scalar:
    """The size from which a row's sum can be trusted. It is 0 for ordinary activations, and may be infinite."""
    trusted = code.reserve(floats(f"{activations}_trusted"), 1)[0]
    with code.scope():
        # Sizes are compared by their bits. Taking 1 off those of a zero makes it the largest.
        smallest, largest = code.variable(UNSIGNED, "least", -1), code.variable(UNSIGNED, "greatest", 0)
        with code.vector_loop("at", terms, terms, 2) as at:
            size = code.let(code.bits_at(activations + at, "bits") & 0x7FFFFFFF, "size")
            code.set(smallest, least(size - 1, smallest))
            code.set(largest, choose(UNSIGNED, size > largest, size, largest))
        is_extreme = either(largest > _bits(_HUGE), largest - 1 < _bits(_CLEAR_OF_TINY))
        code.set(
            trusted, choose(FLOAT, is_extreme, math.inf, choose(FLOAT, smallest < _bits(_TINY), _CLEAR_OF_TINY, 0.0))
        )
    return trusted


def repair(
    code: Writer,
    total: UOp,
    weights: Weights,
    block: Sequence[Span],
    activations: Pointer[Scalar],
    trusted: Scalar | float,
) -> None:
    """Replace each sum that is infinite, NaN, or smaller than what `find_least_trusted` has found."""
    code.helpers["has_untrusted"], name, sums = _HAS_UNTRUSTED, code.name(total), code.values_of(total)
    with (
        code.when(seldom(INT.call("has_untrusted", sums, count(block), trusted))),
        code.loop("row", count(block)) as at,
        code.when(INT.call("UNTRUSTED", sums[at], trusted)),
    ):
        row = Row(code, weights, "row0")
        with code.at(block, at):
            row.find(f"{name}_row")
        with code.rare_function(f"{name}_plainly", [*row.constants.values(), activations]) as call:
            _sum_plainly(row, activations)
        code.set(sums[at], call)


def _sum_plainly(row: Row, activations: Pointer[Scalar]) -> None:
    """Each weight is worked out in full before it meets its activation."""
    code, period, terms = row.code, row.weights.period, row.weights.terms
    length = max(each for each in range(period, max(period, _STEP) + 1, period) if terms % each == 0)
    unpacked, total = code.local_array(FLOAT, "unpacked", length), code.variable(FLOAT, "total", 0.0)
    with code.loop("step", terms // length, unroll=False) as step:
        unpacking.unpack_in_order(row, step * (length // period), length, unpacked)
        code.pragma("clang loop unroll(disable) interleave_count(1)")
        with code.loop("at", length) as at:
            code.pragma("clang fp reassociate(on)")
            code.add(total, unpacked[at] * activations[step * length + at])
    code.give_back(total)


def _bits(number: float) -> Int:
    return UNSIGNED.named(f"{int.from_bytes(struct.pack('>f', number), 'big'):#x}u")
