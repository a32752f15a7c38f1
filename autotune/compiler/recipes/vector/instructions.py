"""Small C functions that use one of the CPU's instructions where it has one, and portable code where it has not.

The preprocessor chooses, so a kernel's source is the same on every CPU and never names an instruction that it lacks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer

from autotune.compiler.recipes.vector.code import INLINE, Code
from autotune.compiler.recipes.vector.values import INT, Pointer, Scalar, Type, Value, Vector

LEAST_OF_A = INT.named("LEAST_OF_A")  # see `dot`
_TABLE = Type("struct table", Value)
_ANY_WIDTH = '#pragma clang diagnostic ignored "-Wpsabi"'  # of a vector that is wider than the CPU's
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


def dot(code: Code, bits: int) -> Callable[[Vector, Value, Vector], Vector]:
    """`dot(sums, a, b)` adds to each 32-bit lane the products of the narrow numbers in that lane of `a` and `b`.

    Those of `b` are signed. Those of `a` start at LEAST_OF_A: x86 wants its bytes unsigned, and Arm wants them signed.
    """
    lanes, words, signed = code.lanes, code.vector_of(dtypes.uint32), code.vector_of(dtypes.int32)
    code.vector_of(dtypes.int16, 2 * lanes)

    def part(name: str, at: int, is_signed: bool) -> Vector:
        return words.cast((signed if is_signed else words).cast(words.named(name) << 32 - bits - at) >> 32 - bits)

    portable = words.named("sums")
    for at in range(0, 32, bits):
        portable += part("a", at, bits == 16) * part("b", at, True)
    bodies = (_DOT_OF_PAIRS if bits == 16 else _DOT_OF_BYTES)[lanes]
    least = _first_of(
        {_SDOT: "#define LEAST_OF_A -128"} if _SDOT in bodies else {}, f"#define LEAST_OF_A {-32768 * (bits == 16)}"
    )
    body = _first_of(bodies, f"return {portable.text};")
    head = f"{INLINE} {words.name} dot({words.name} sums, {words.name} a, {words.name} b)"
    code.helpers["dot"] = f"{_ANY_WIDTH}\n{least}\n{head} {{\n{body}\n}}"
    return functools.partial(words.call, "dot")


def table_of(code: Code, floats: Pointer[Scalar], count: int) -> Value:
    """Of up to 16 floats, for `look_up`."""
    _write_look_up(code)
    return code.let(_TABLE.call("table_of", floats, count), "table")


def look_up(code: Code, table: Value, index: Vector) -> list[Vector]:
    """An entry for each byte of a vector. Lane `i` of vector `k` is the entry of byte `4 * i + k`."""
    found = code.local_array(code.vector_of(dtypes.float32), code.fresh_name(), 4)
    code.do("look_up", found, table.address, index)
    return [found[at] for at in range(4)]


def _write_look_up(code: Code) -> None:
    lanes, wide = code.lanes, 4 * code.lanes
    index = code.vector_of(dtypes.uint8, wide).named("index")
    floats, raw = code.vector_of(dtypes.float32).name, index.type.name
    for dtype in (dtypes.int32, dtypes.uint32):
        code.vector_of(dtype)

    def woven(first: Vector, second: Vector, half: int) -> Vector:
        """Within each 128 bits, one half of the elements of two vectors, in turn."""
        count, per_lane = first.type.lanes, first.type.lanes * 4 // lanes
        starts = range(half * per_lane // 2, count, per_lane)
        return first.shuffled([start + at // 2 + at % 2 * count for start in starts for at in range(per_lane)], second)

    # Each of a float's four bytes is looked up in a table of its own, and the results are woven into floats.
    with code.aside() as by_bytes:
        code.set(index, index.shuffled([at // 16 * 16 + at % 4 * 4 + at % 16 // 4 for at in range(wide)]))
        tables, found = index.type.pointer.named("table->bytes"), code.vector_of(dtypes.float32).pointer.named("found")
        single = [code.let(index.type.call("shuffle_bytes", tables[at], index)) for at in range(4)]
        for half in range(2):
            low, high = (code.let(woven(single[at], single[at + 1], half).bits_as(dtypes.uint16)) for at in (0, 2))
            for at in range(2):
                code.set(found[2 * half + at], woven(low, high, at).bits_as(dtypes.float32))
    permute = "found[k] = __builtin_ia32_permvarsf512(*(const f32x16*)table->floats, (s32x16)((u32x16)index >> 8 * k));"
    bodies = dict.fromkeys(_SHUFFLE_OF_BYTES[lanes], "\n".join(by_bytes))
    bodies |= {"__AVX512F__": f"for (int k = 0; k < 4; k++) {permute}"} if lanes == 16 else {}
    one_by_one = f"for (int at = 0; at < {wide}; at++) found[at % 4][at / 4] = table->floats[index[at]];"
    code.helpers["look_up"] = "\n".join(
        [
            _ANY_WIDTH,
            f"typedef char chars __attribute__((vector_size({wide})));",
            f"struct table {{ float floats[16]; {raw} bytes[4]; }};",
            f"{INLINE} struct table table_of(const float* floats, int count) {{",
            "  struct table table;",
            "  for (int at = 0; at < 16; at++) table.floats[at] = floats[LEAST(at, count - 1)];",
            f"  for (int at = 0; at < {4 * wide}; at++)",
            f"    table.bytes[at % 4][at / 4] = ((const unsigned char*)table.floats)[at % {4 * _ONE_BYTE_LANE}];",
            "  return table;",
            "}",
            f"{INLINE} {raw} shuffle_bytes({raw} table, {raw} index) {{",
            _first_of(_SHUFFLE_OF_BYTES[lanes], "__builtin_trap();"),
            "}",
            f"{INLINE} void look_up({floats}* found, const struct table* table, {raw} index) {{",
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
