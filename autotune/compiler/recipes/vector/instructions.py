"""Small C functions that use one of the CPU's instructions where it has one, and portable code where it has not.

The preprocessor chooses, so a kernel's source is the same on every CPU and never names an instruction that it lacks.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer

from autotune.compiler.recipes.vector.lanes import shuffled, vector_type
from autotune.compiler.recipes.vector.writer import Writer

_ANY_WIDTH = '#pragma clang diagnostic ignored "-Wpsabi"'  # of a vector that is wider than the CPU's
_INLINE = "static inline __attribute__((always_inline))"
_VNNI, _SHORT_VNNI, _SDOT = "__AVX512VNNI__", "__AVXVNNI__", "__ARM_FEATURE_DOTPROD"
_ONE_BYTE_LANE = 16  # a byte shuffle reaches no further than this


def _vnni(name: str, prefix: str, registers: str) -> str:
    operands = f'"+{registers}"(sums) : "{registers}"(a), "{registers}"(b)'
    return f'__asm__("{prefix}{name} %2, %1, %0" : {operands}); return sums;'


# By lanes: the body of each function, under the macro that says that the CPU can run it.
_DOT_OF_PAIRS = {
    16: {
        _VNNI: _vnni("vpdpwssd", "", "v"),
        "__AVX512BW__": "return sums + (u32x16)__builtin_ia32_pmaddwd512((s16x32)a, (s16x32)b);",
    },
    8: {
        _SHORT_VNNI: _vnni("vpdpwssd", "%{vex%} ", "x"),
        _VNNI: _vnni("vpdpwssd", "", "v"),
        "__AVX2__": "return sums + (u32x8)__builtin_ia32_pmaddwd256((s16x16)a, (s16x16)b);",
    },
    4: {"__SSE2__": "return sums + (u32x4)__builtin_ia32_pmaddwd128((s16x8)a, (s16x8)b);"},
}
_DOT_OF_BYTES = {
    16: {_VNNI: _vnni("vpdpbusd", "", "v")},
    8: {_SHORT_VNNI: _vnni("vpdpbusd", "%{vex%} ", "x"), _VNNI: _vnni("vpdpbusd", "", "v")},
    4: {_SDOT: '__asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b)); return sums;'},
}
_SHUFFLE_OF_BYTES = {
    16: {},
    8: {"__AVX2__": "return (u8x32)__builtin_ia32_pshufb256((chars)table, (chars)index);"},
    4: {
        "__SSSE3__": "return (u8x16)__builtin_ia32_pshufb128((chars)table, (chars)index);",
        "__aarch64__": '__asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(index) : "w"(table), "w"(index)); return index;',
    },
}


@functools.lru_cache(maxsize=8)
def has_dot_of_bytes(renderer: Renderer) -> bool:
    probe = _first_of(dict.fromkeys((_VNNI, _SHORT_VNNI, _SDOT), 'char has[] = "it has one";'), "char has;")
    return b"it has one" in renderer.compiler.compile(probe)


def dot(code: Writer, bits: int) -> None:
    """`dot(sums, a, b)` adds to each 32-bit lane the products of the narrow numbers in that lane of `a` and `b`.

    Those of `b` are signed. Those of `a` start at LEAST_OF_A: x86 wants its bytes unsigned, and Arm wants them signed.
    """
    lanes, words = code.lanes, vector_type(code, dtypes.uint32, code.lanes)
    signed = vector_type(code, dtypes.int32, lanes)
    vector_type(code, dtypes.int16, 2 * lanes)

    def part(name: str, at: int, is_signed: bool) -> str:
        moved = f"({signed if is_signed else words})({name} << {32 - bits - at})"
        return f"({words})({moved} >> {32 - bits})"

    portable = " + ".join(f"{part('a', at, bits == 16)} * {part('b', at, True)}" for at in range(0, 32, bits))
    bodies = (_DOT_OF_PAIRS if bits == 16 else _DOT_OF_BYTES)[lanes]
    least = _first_of(
        {_SDOT: "#define LEAST_OF_A -128"} if _SDOT in bodies else {}, f"#define LEAST_OF_A {-32768 * (bits == 16)}"
    )
    body = _first_of(bodies, f"return sums + {portable};")
    code.helpers["dot"] = (
        f"{_ANY_WIDTH}\n{least}\n{_INLINE} {words} dot({words} sums, {words} a, {words} b) {{\n{body}\n}}"
    )


def look_up(code: Writer) -> None:
    """`look_up(found, &table, index)` reads a table of 16 floats for each byte of a vector.

    Lane `i` of `found[k]` is the entry of byte `4 * i + k`. `table_of(floats, count)` makes the table.
    """
    lanes, wide = code.lanes, 4 * code.lanes
    floats = vector_type(code, dtypes.float32, lanes)
    raw, halves = vector_type(code, dtypes.uint8, wide), vector_type(code, dtypes.uint16, 2 * lanes)
    for dtype in (dtypes.int32, dtypes.uint32):
        vector_type(code, dtype, lanes)

    def woven(first: str, second: str, per_lane: int, half: int) -> str:
        """Within each 128 bits, one half of the elements of two vectors, in turn."""
        count, starts = per_lane * lanes // 4, range(0, per_lane * lanes // 4, per_lane)
        order = (start + half * per_lane // 2 + at // 2 + at % 2 * count for start in starts for at in range(per_lane))
        return shuffled(first, second, order)

    # Each of a float's four bytes is looked up in a table of its own, and the results are woven into floats.
    across = (at // 16 * 16 + at % 4 * 4 + at % 16 // 4 for at in range(wide))
    by_bytes = [f"index = {shuffled('index', 'index', across)};"]
    by_bytes += [f"const {raw} byte{at} = shuffle_bytes(table->bytes[{at}], index);" for at in range(4)]
    for half in range(2):
        by_bytes += [
            f"const {halves} pair{at}_{half} = ({halves}){woven(f'byte{at}', f'byte{at + 1}', 16, half)};"
            for at in (0, 2)
        ]
        by_bytes += [
            f"found[{2 * half + at}] = ({floats}){woven(f'pair0_{half}', f'pair2_{half}', 8, at)};" for at in range(2)
        ]
    permute = "found[k] = __builtin_ia32_permvarsf512(*(const f32x16*)table->floats, (s32x16)((u32x16)index >> 8 * k));"
    bodies = dict.fromkeys(_SHUFFLE_OF_BYTES[lanes], "\n".join(by_bytes))
    bodies |= {"__AVX512F__": f"for (int k = 0; k < 4; k++) {permute}"} if lanes == 16 else {}
    one_by_one = f"for (int at = 0; at < {wide}; at++) found[at % 4][at / 4] = table->floats[index[at]];"
    code.helpers["look_up"] = "\n".join(
        [
            _ANY_WIDTH,
            f"typedef char chars __attribute__((vector_size({wide})));",
            f"struct table {{ float floats[16]; {raw} bytes[4]; }};",
            f"{_INLINE} struct table table_of(const float* floats, int count) {{",
            "  struct table table;",
            "  for (int at = 0; at < 16; at++) table.floats[at] = floats[LEAST(at, count - 1)];",
            f"  for (int at = 0; at < {4 * wide}; at++)",
            f"    table.bytes[at % 4][at / 4] = ((const unsigned char*)table.floats)[at % {4 * _ONE_BYTE_LANE}];",
            "  return table;",
            "}",
            f"{_INLINE} {raw} shuffle_bytes({raw} table, {raw} index) {{",
            _first_of(_SHUFFLE_OF_BYTES[lanes], "__builtin_trap();"),
            "}",
            f"{_INLINE} void look_up({floats}* found, const struct table* table, {raw} index) {{",
            _first_of(bodies, one_by_one),
            "}",
        ]
    )


def _first_of(bodies: Mapping[str, str], otherwise: str) -> str:
    if not bodies:
        return otherwise
    branches = (
        f"#{'elif' if at else 'if'} defined({macro})\n{body}" for at, (macro, body) in enumerate(bodies.items())
    )
    return "\n".join([*branches, "#else", otherwise, "#endif"])
