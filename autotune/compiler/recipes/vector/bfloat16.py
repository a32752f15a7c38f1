"""Hold a bfloat16 as a 16-bit integer.

tinygrad does all of its arithmetic in float32, and converts with shifts. But where clang meets the type `__bf16` in a
choice, it keeps the loop scalar, and calls a helper that an older libgcc lacks.
"""

from __future__ import annotations

import struct
from typing import Any

from tinygrad.dtype import dtypes, float_to_bf16
from tinygrad.uop.ops import PatternMatcher, UOp, UPat

from autotune.compiler.recipes.vector.code import INLINE
from autotune.compiler.recipes.vector.values import Vector

AS_INTEGERS = "#define __bf16 unsigned short"


def _bits(c: UOp) -> str:
    bits = struct.unpack("I", struct.pack("f", float_to_bf16(float(c.arg))))[0] >> 16
    return f"((__bf16){bits}u)"


_CONSTANTS = PatternMatcher([(UPat.cvar("c").cast(dtypes.bfloat16), _bits)])


def is_in(ast: UOp) -> bool:
    return any(node.dtype == dtypes.bfloat16 for node in ast.toposort())


def write_constants_as_bits(renderer: Any) -> None:
    """For a copy of a renderer, whose code goes after AS_INTEGERS."""
    renderer.string_rewrite = _CONSTANTS + renderer.string_rewrite


def rounded(vector: Vector) -> Vector:
    """Each float32 becomes the nearest bfloat16, and is still held as a float32."""
    kind, words = vector.type, vector.type.like(dtypes.uint32).name
    name = f"to_bfloat16_{kind.lanes}"
    kind.typedefs[name] = f"""\
#pragma clang diagnostic ignored "-Wpsabi"
{INLINE} {kind.name} {name}({kind.name} x) {{
  const {words} bits = ({words})x, is_nan = ({words})(x != x), nearest = bits + (bits >> 16 & 1) + 0x7fff;
  return ({kind.name})((is_nan & 0x7fc00000 | ~is_nan & nearest) & 0xffff0000);
}}"""
    return kind.call(name, vector)
