"""Work a sum out again term by term, for the rare inputs on which a quicker form of it goes wrong.

Taking a scale out of a sum, or multiplying by a zero in place of leaving a term out, is right only for ordinary
numbers. A kernel looks at a block's results once it has them, which costs far less than looking at every weight.
"""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.vector import expressions
from autotune.compiler.recipes.vector.writer import Span, Writer

_LARGEST = "0x1.fffffep127f"  # float32


def is_nan(number: str) -> str:
    return f"({number} != {number})"


def is_untrusted(number: str, least: str) -> str:
    """In C: whether it is infinite, NaN, or smaller than `least`."""
    return f"!((__builtin_fabsf({number}) >= {least}) & (__builtin_fabsf({number}) <= {_LARGEST}))"


def has_untrusted(code: Writer, array: str, length: str, least: str) -> str:
    """The same for any of an array's numbers. Inlined, its constants would take registers from the kernel's loops."""
    code.helpers["has_untrusted"] = f"""\
__attribute__((noinline)) static int has_untrusted(const float* numbers, int length, float least) {{
  int found = 0;
  #pragma clang loop interleave_count(1) unroll(disable)
  for (int at = 0; at < length; at++) found |= {is_untrusted("numbers[at]", "least")};
  return found;
}}"""
    return f"has_untrusted({array}, {length}, {least})"


def redo(code: Writer, total: UOp, block: Sequence[Span], condition: str) -> None:
    """At each of the block's positions where the condition holds, replace the sum's value with the plain sum."""
    result = expressions.result()
    step = result.store(result + total.src[0].cast(result.dtype))
    with code.each(block), code.scope(f"if ({condition})"):
        code.line("float plain = 0.0f;")
        with code.each([code.whole(axis) for axis in sorted(total.src[1:], key=lambda axis: axis.arg[:-1])]):
            code.line('__asm__("" : "+m"(plain));')  # or clang would spend long on making these loops quick
            code.call(f"{code.name(total)}_plain_term", step, "&plain")
        code.line(f"*({code.addresses[total]}) = plain;")
