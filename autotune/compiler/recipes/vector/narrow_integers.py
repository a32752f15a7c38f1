"""Multiply blocks of 32-bit integers with the CPU's dot product of narrow ones, exactly.

A kernel's types seldom say how large its integers are, so each block is looked at as it runs. Where no row or column
spans more than the narrow type, each is moved by a centre to fit it, and the centres' share is added afterwards:
`sum(a * b) = sum(a' * b') + centre(a) * sum(b') + centre(b) * sum(a)`. Any other block is multiplied as it is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes

from autotune.compiler.recipes.vector import instructions, packing
from autotune.compiler.recipes.vector.values import (
    CHAR,
    INT,
    SHORT,
    UNSIGNED,
    Int,
    Pointer,
    Vector,
    floats,
    is_multiple,
    least,
)
from autotune.compiler.recipes.vector.writer import Span, Writer, count, most, round_up


class Rows(NamedTuple):
    """What narrowing a strip of rows has found."""

    span: Int  # it has a bit beyond the narrow type's if a number of either operand does not fit
    centres: Pointer[Int]
    totals: Pointer[Int]


class Operands:
    """The narrow forms of what `packing` has put in its two arrays."""

    def __init__(self, code: Writer, bits: int, across: Sequence[Span], terms: Sequence[Span], rows: int) -> None:
        self._code, self._bits, self._rows, self._in_a_word = code, bits, rows, 32 // bits
        self._columns, self._terms = count(across), count(terms)
        self._pitch, self._row_pitch = packing.pitch(across), packing.pitch(terms)
        self.words, self._dot = code.vector_of(dtypes.uint32), instructions.dot(code, bits)
        words_in_a_column = round_up(most(terms), self._in_a_word) // self._in_a_word
        self._narrow_vectors = code.reserve(floats("narrow_vectors"), words_in_a_column * self._pitch)
        self._narrow_rows = code.reserve(floats("narrow_rows"), rows * self._row_pitch)
        self._column_centres = code.reserve(floats("column_figures"), 2 * self._pitch)
        self._column_totals = self._column_centres + self._pitch
        self._is_centred = bits == 8  # 16 bits hold a quantised layer's numbers as they are

    def narrow_vectors(self) -> Int:
        """Each 32-bit word gets neighbouring terms of one column. Returns the bits that the columns span."""
        code, words, bits, together = self._code, self.words, self._bits, self._in_a_word
        spans, half = code.variable(words, "spans", 0), 1 << bits - 1
        with code.loop("column", self._columns, code.lanes) as column:
            wide = code.let(packing.VECTORS + column, "wide")
            centre, total = code.variable(words, "centre", 0), code.variable(words, "total", 0)
            if self._is_centred:
                lowest = code.variable(signed := code.vector_of(dtypes.int32), "least", dtypes.int32.max)
                with code.loop("term", self._terms) as term:
                    each = (wide + term * self._pitch).to(signed)[0]
                    code.set(lowest, signed.call("__builtin_elementwise_min", lowest, each))
                code.set(centre, words.cast(lowest) + half)
            with code.loop("term", self._terms, together) as term:
                word = code.variable(words, "word", 0)
                for at in range(together):
                    with code.when(not at or is_multiple(self._terms, together) or term + at < self._terms):
                        value = code.let((wide + (term + at) * self._pitch).to(words)[0] - centre, "value")
                        code.add(total, value)
                        code.set(spans, spans | value + half)
                        code.set(word, word | (value & (1 << bits) - 1) << at * bits)
                code.set((self._narrow_vectors + term // together * self._pitch + column).to(words)[0], word)
            if self._is_centred:
                code.set((self._column_centres + column).to(words)[0], centre)
                code.set((self._column_totals + column).to(words)[0], total)
        span = code.variable(UNSIGNED, "vectors_span", 0)
        with code.loop("lane", code.lanes) as lane:
            code.set(span, span.combined("|", spans[lane]))
        return span

    def narrow_rows(self, vectors_span: Int) -> Rows:
        code, span = self._code, self._code.variable(UNSIGNED, "span", vectors_span)
        centres, totals = (code.local_array(UNSIGNED, name, self._rows) for name in ("row_centres", "row_totals"))
        with code.loop("at", self._rows, unroll=False) as row:
            wide = code.let(packing.ROWS.to(INT) + row * self._row_pitch, "wide")
            narrow = code.let(
                (self._narrow_rows + row * self._row_pitch).to(CHAR if self._bits == 8 else SHORT), "narrow"
            )
            centre, total = code.variable(UNSIGNED, "centre", 0), code.variable(UNSIGNED, "total", 0)
            if self._is_centred:
                lowest = code.variable(INT, "least", wide[0])
                with self._each_term() as term:
                    code.set(lowest, least(lowest, wide[term]))
                code.set(centre, UNSIGNED.cast(lowest) - instructions.LEAST_OF_A)
            with self._each_term() as term:
                code.add(total, wide[term])
                code.set(span, span | wide[term] - centre - instructions.LEAST_OF_A)
                code.set(narrow[term], wide[term] - centre)
            code.set(centres[row], centre)
            code.set(totals[row], total)
        return Rows(span, centres, totals)

    def multiply(self, tile: Sequence[Sequence[Vector]], rows: Rows, column: Int) -> None:
        """Add the block's products to the tile's registers. Past the last term, the vectors' words hold zeros."""
        code, words, word = self._code, self.words, INT.named("word")
        cells = [(row, at, register) for row, registers in enumerate(tile) for at, register in enumerate(registers)]
        with code.when(rows.span < 1 << self._bits):
            with code.loop_while(word, word * self._in_a_word < self._terms, 1, start=0, unroll=False):
                vectors = code.let((self._narrow_vectors + word * self._pitch + column).to(words), "vectors")
                for row, registers in enumerate(tile):
                    numbers = code.bits_at(self._narrow_rows + row * self._row_pitch + word)
                    for at, register in enumerate(registers):
                        code.set(register, self._dot(register, numbers, vectors[at]))
            centres, totals = ((each + column).to(words) for each in (self._column_centres, self._column_totals))
            for row, at, register in cells if self._is_centred else ():
                code.add(register, rows.centres[row] * totals[at] + rows.totals[row] * centres[at])
        with code.otherwise(), code.loop("term", self._terms, unroll=False) as term:
            vectors = (packing.VECTORS + term * self._pitch + column).to(words)
            for row, at, register in cells:
                code.add(register, packing.ROWS.to(UNSIGNED)[row * self._row_pitch + term] * vectors[at])

    def _each_term(self) -> contextlib.AbstractContextManager[Int]:
        self._code.pragma(f"clang loop vectorize_width({self._code.lanes}) unroll(disable)")
        return self._code.loop("term", self._terms)
