"""Cheaper code for the costly operations of activations and softmax. It is scalar C, which clang makes vectors of."""

from __future__ import annotations

import functools
from collections import Counter

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel.compared import Compared
from autotune.compiler.recipes import rounding
from autotune.compiler.recipes.loops import KernelLoops
from autotune.compiler.recipes.vector.code import INLINE

EXP2 = "power_of_two"
# tinygrad's polynomial, so the bits are tinygrad's for every float32, but it needs fewer choices for the special cases.
# 2^whole is applied in two factors, since it may be too large or small for one. Adding 2^23 to a small whole number
# puts it in the low bits. No multiplication underflows for an argument like a mask's -inf, which is slow on Intel.
EXP2_SOURCE = f"""\
{INLINE} float {EXP2}(float exponent) {{
  const int keep = exponent < -150.0f ? 0 : -1;
  const float capped = exponent > 128.0f ? 128.0f : exponent;
  const int bits = __builtin_bit_cast(int, capped) & keep;
  const float x = __builtin_bit_cast(float, bits), half = __builtin_copysignf(0.5f, x);
  const float whole = __builtin_truncf(x + half), s = x - whole;
  const float near_one = (((((0.1535920892e-3f * s + 0.1339262701e-2f) * s + 0.9618384764e-2f) * s
    + 0.5550347269e-1f) * s + 0.2402264476f) * s + 0.6931471825f) * s + 1.0f;
  const float biased = half * -128.0f + (0x1p23f + 127.0f);
  const float first = __builtin_bit_cast(float, __builtin_bit_cast(unsigned, biased + whole) << 23);
  const float second = bits < 0 ? 0x1p-64f : 0x1p64f;
  return __builtin_bit_cast(float, __builtin_bit_cast(int, near_one * first * second) & keep);
}}"""
_LEAST_DIVISIONS = 3


def can_use_own_exp2(store: UOp) -> bool:
    """tinygrad works out float16's and float64's in ways of their own."""
    types = {node.dtype for node in store.toposort() if node.op in (Ops.EXP2, Ops.POW)}
    return bool(types) and types <= {dtypes.float32, dtypes.bfloat16}


def with_fewer_divisions(loops: KernelLoops, store: UOp) -> UOp:
    """tinygrad turns each product with a reciprocal into a division, and erf's polynomial has five of them.

    Where no program can compare the result, they stay products. The reciprocal of `1 + x` cannot overflow.
    """
    nodes = store.toposort()
    uses = Counter(source for node in nodes if node.op is Ops.MUL for source in node.src if _is_over_one_plus(source))
    shared = [node for node, count in uses.items() if count >= _LEAST_DIVISIONS]
    if not shared or _is_compared(loops):
        return store
    return store.substitute({node: UOp(Ops.CUSTOM, node.dtype, node.src, "(1.0f/{0})") for node in shared})


def _is_over_one_plus(node: UOp) -> bool:
    if node.op is not Ops.RECIPROCAL or node.dtype != dtypes.float32 or node.src[0].op is not Ops.ADD:
        return False
    return any(each.op is Ops.CONST and each.arg == 1 for each in node.src[0].src)


@functools.lru_cache(maxsize=64)
def _is_compared(loops: KernelLoops) -> bool:
    """A part does not know what the rest of its kernel does with it."""
    compared = Compared(loops.ast)
    return compared.is_exact or bool(compared.comparisons or compared.maxima) or rounding.is_a_part(loops.ast)
