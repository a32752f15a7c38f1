"""Multiply blocks of 32-bit integers with the CPU's dot product of narrow ones, exactly.

A kernel's types seldom say how large its integers are, so each block is looked at as it runs. Where no row or column
spans more than the narrow type, each is moved by a centre to fit it, and the centres' share is added afterwards:
`sum(a * b) = sum(a' * b') + centre(a) * sum(b') + centre(b) * sum(a)`. Any other block is multiplied as it is.
"""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.dtype import dtypes

from autotune.compiler.recipes.vector import instructions, packing
from autotune.compiler.recipes.vector.lanes import vector_type
from autotune.compiler.recipes.vector.writer import Span, Writer, count, most, round_up


class Operands:
    """The narrow forms of what `packing` has put in its two arrays."""

    def __init__(self, code: Writer, bits: int, across: Sequence[Span], terms: Sequence[Span], rows: int) -> None:
        self._code, self._bits, self._rows, self._in_a_word = code, bits, rows, 32 // bits
        self._columns, self._terms = count(across), count(terms)
        self._pitch, self._row_pitch = packing.pitch(across), packing.pitch(terms)
        self.words, self._signed = (vector_type(code, each, code.lanes) for each in (dtypes.uint32, dtypes.int32))
        instructions.dot(code, bits)
        code.array("narrow_vectors", round_up(most(terms), self._in_a_word) // self._in_a_word * self._pitch)
        code.array("narrow_rows", rows * self._row_pitch)
        code.array("column_figures", 2 * self._pitch)  # each column's centre, then its sum
        self._is_centred = bits == 8  # 16 bits hold a quantised layer's numbers as they are

    def narrow_vectors(self) -> None:
        """Each 32-bit word gets neighbouring terms of one column."""
        code, words, bits, together = self._code, self.words, self._bits, self._in_a_word
        code.line(f"{words} spans = 0;")
        with code.scope(f"for (int column = 0; column < {self._columns}; column += {code.lanes})"):
            code.line(f"const float* wide = {packing.VECTORS} + column;")
            code.line(f"{words} centre = 0, total = 0;")
            if self._is_centred:
                code.line(f"{self._signed} least = 0x7fffffff;")
                with code.scope(f"for (int term = 0; term < {self._terms}; term++)"):
                    code.line(
                        f"least = __builtin_elementwise_min(least, *({self._signed}*)(wide + term * {self._pitch}));"
                    )
                code.line(f"centre = ({words})least + {1 << bits - 1};")
            with code.scope(f"for (int term = 0; term < {self._terms}; term += {together})"):
                code.line(f"{words} word = 0, value;")
                for at in range(together):
                    is_whole = not at or (self._terms.isdigit() and int(self._terms) % together == 0)
                    with code.scope("" if is_whole else f"if (term + {at} < {self._terms})"):
                        code.line(f"value = *({words}*)(wide + (term + {at}) * {self._pitch}) - centre;")
                        code.line(f"total += value, spans |= value + {1 << bits - 1};")
                        code.line(f"word |= (value & {(1 << bits) - 1}) << {at * bits};")
                code.line(f"*({words}*)(narrow_vectors + term / {together} * {self._pitch} + column) = word;")
            if self._is_centred:
                code.line(f"*({words}*)(column_figures + column) = centre;")
                code.line(f"*({words}*)(column_figures + {self._pitch} + column) = total;")
        code.line("unsigned vectors_span = 0;")
        code.line(f"for (int lane = 0; lane < {code.lanes}; lane++) vectors_span |= spans[lane];")

    def narrow_rows(self) -> None:
        code, narrow = self._code, "char" if self._bits == 8 else "short"
        code.line(f"unsigned span = vectors_span, row_centres[{self._rows}], row_totals[{self._rows}];")
        code.line("#pragma nounroll")
        with code.scope(f"for (int at = 0; at < {self._rows}; at++)"):
            code.line(f"const int* wide = (int*){packing.ROWS} + at * {self._row_pitch};")
            code.line(f"{narrow}* narrow = ({narrow}*)(narrow_rows + at * {self._row_pitch});")
            code.line("unsigned centre = 0, total = 0;")
            if self._is_centred:
                code.line("int least = wide[0];")
                self._over_terms("least = LEAST(least, wide[term]);")
                code.line("centre = (unsigned)least - LEAST_OF_A;")
            self._over_terms(
                "total += wide[term], span |= wide[term] - centre - LEAST_OF_A, narrow[term] = wide[term] - centre;"
            )
            code.line("row_centres[at] = centre, row_totals[at] = total;")

    def tile(self, vectors: int) -> None:
        """Add the block's products to the tile's registers. Past the last term, the vectors' words hold zeros."""
        code, words, cells = self._code, self.words, [(row, at) for row in range(self._rows) for at in range(vectors)]
        with code.scope(f"if (span < {1 << self._bits})"):
            code.line("#pragma nounroll")
            with code.scope(f"for (int word = 0; word * {self._in_a_word} < {self._terms}; word++)"):
                code.line(f"const {words} *vectors = ({words}*)(narrow_vectors + word * {self._pitch} + column);")
                code.line("unsigned number;")
                for row in range(self._rows):
                    code.line(f"__builtin_memcpy(&number, narrow_rows + {row * self._row_pitch} + word, 4);")
                    for at in range(vectors):
                        code.line(f"tile{row}_{at} = dot(tile{row}_{at}, number, vectors[{at}]);")
            for row, at in cells if self._is_centred else ():
                centres, totals = (f"(({words}*)(column_figures + {each} + column))[{at}]" for each in (0, self._pitch))
                code.line(f"tile{row}_{at} += row_centres[{row}] * {totals} + row_totals[{row}] * {centres};")
        with code.scope("else"):
            code.line("#pragma nounroll")
            with code.scope(f"for (int term = 0; term < {self._terms}; term++)"):
                for row, at in cells:
                    vector = f"(({words}*)({packing.VECTORS} + term * {self._pitch} + column))[{at}]"
                    code.line(
                        f"tile{row}_{at} += ((unsigned*){packing.ROWS})[{row * self._row_pitch} + term] * {vector};"
                    )

    def _over_terms(self, statement: str) -> None:
        self._code.line(f"#pragma clang loop vectorize_width({self._code.lanes}) unroll(disable)")
        self._code.line(f"for (int term = 0; term < {self._terms}; term++) {statement}")
