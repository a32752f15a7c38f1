"""Unpack one thread's share of a row of weights, in registers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.gpu.shares import Place, Terms
from autotune.compiler.recipes.gpu.words import WORD, Words, shifted_right, ungated_row
from autotune.compiler.recipes.weights import Load, Weights, bounds

_BYTES, _EACH_BYTE = (dtypes.uint8, dtypes.int8), 0x01010101
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


class _NotTogether(Exception):
    """These four terms cannot be worked out in the bytes of one word."""


class Unpacker:
    def __init__(self, weights: Weights, words: Words, place: Place, outputs: Mapping[UOp, UOp]) -> None:
        """`outputs` gives the row's position along each output axis."""
        self._weights, self._words, self._place, self._outputs = weights, words, place, dict(outputs)
        self._values: dict[tuple[UOp, Terms], UOp] = {}
        self._starts: dict[UOp, tuple[Load, UOp]] = {}

    def codes(self, by_bits: bool) -> Iterator[UOp]:
        """The code of each of the share's terms, as a float. `by_bits` makes it with no conversion instruction."""
        all_terms = self._place.shares.terms
        for first in range(0, len(all_terms), WORD):
            four = all_terms[first : first + WORD]
            try:
                yield from self._four_codes(four, by_bits)
            except _NotTogether:
                yield from (self.value(self._weights.code, terms) for terms in four)

    def value(self, node: UOp, terms: Terms) -> UOp:
        """Any part of the weights' expression."""
        key = node, terms if self._weights.varies(node) else ()
        if key not in self._values:
            self._values[key] = self._value_afresh(node, terms)
        return self._values[key]

    def _value_afresh(self, node: UOp, terms: Terms) -> UOp:
        weights, pick = self._weights, self._place.pick
        if not weights.varies(node):
            return self._words.rewritten(node).substitute(self._outputs, walk=True)
        if node in weights.choices:
            number = pick([int(weights.choices[node][term]) for term in terms])
            return number.ne(0) if node.dtype == dtypes.bool else number.cast(node.dtype)
        if node in weights.loads:
            load, start = self._start(node)
            return self._words.number(load, start, [load.offsets[term] for term in terms], pick, node.dtype)
        if node.op is Ops.INDEX:  # from a table
            return self._words.rewritten(node.replace(src=(node.src[0], self.value(node.src[1], terms))))
        if node.op is Ops.WHERE and len(taken := set(self._numbers(node.src[0], terms))) == 1:
            return self.value(node.src[1 if taken.pop() else 2], terms)
        if node.op is Ops.CDIV and (shifts := self._shifts(node, terms)):
            return shifted_right(self.value(node.src[0], terms), pick(shifts))
        return node.replace(src=tuple(self.value(source, terms) for source in node.src))

    def _start(self, node: UOp) -> tuple[Load, UOp]:
        """A load for this row, and the address of this step."""
        if node not in self._starts:
            load, place = self._weights.loads[node], self._place
            start = self.value(ungated_row(load), ()) + place.step * self._weights.advance(load, place.shares.length)
            self._starts[node] = load._replace(gate=None if load.gate is None else self.value(load.gate, ())), start
        return self._starts[node]

    def _numbers(self, node: UOp, terms: Terms) -> list[int]:
        """Its value for each share. Empty if that depends on what is loaded."""
        if node.op is Ops.CONST:
            return [int(node.arg)] * len(terms)
        return [int(self._weights.choices[node][term]) for term in terms] if node in self._weights.choices else []

    def _shifts(self, node: UOp, terms: Terms) -> list[int]:
        """For each share, how far a shift or a division moves the bits. Empty for any other division."""
        numbers = self._numbers(node.src[1], terms)
        if node.op is not Ops.CDIV:
            return numbers
        are_shifts = _is_unsigned(node.src[0]) and all(each > 0 and each.bit_count() == 1 for each in numbers)
        return [each.bit_length() - 1 for each in numbers] if are_shifts else []

    def _four_codes(self, four: Sequence[Terms], by_bits: bool) -> list[UOp]:
        node, least = self._weights.code, 0
        while node.op is Ops.CAST and node.dtype in (dtypes.float32, dtypes.float16):  # a byte is exact in both
            node = node.src[0]
        if len(four) < WORD or node.dtype not in _BYTES:
            raise _NotTogether
        if node.op is Ops.ADD and node.src[1].op is Ops.CONST:
            low, high = (each + node.src[1].arg for each in bounds(node.src[0]))
            if node.dtype.min <= low and high <= node.dtype.max:
                node, least = node.src[0], int(node.src[1].arg)
        if by_bits and not _is_unsigned(node):
            word, least = self._bytes(node, four) ^ 128 * _EACH_BYTE, least - 128
        else:
            word = self._unsigned_bytes(node, four)
        if by_bits:
            return [_in_a_mantissa(word, byte, least) for byte in range(WORD)]
        codes = [(word >> 8 * byte & 255).cast(dtypes.float32) for byte in range(WORD)]
        return [each + float(least) for each in codes] if least else codes

    def _unsigned_bytes(self, node: UOp, four: Sequence[Terms]) -> UOp:
        if not _is_unsigned(node):
            raise _NotTogether
        return self._bytes(node, four)

    def _bytes(self, node: UOp, four: Sequence[Terms]) -> UOp:
        """A word that holds the bits of a one-byte expression for four terms. Nothing carries between its bytes."""
        if node.op is Ops.CONST and isinstance(node.arg, int):
            return UOp.const((node.arg & 255) * _EACH_BYTE, dtypes.uint32)
        if node.dtype not in _BYTES or node in self._weights.choices:
            raise _NotTogether
        if node in self._weights.loads:
            load, start = self._start(node)
            places = self._same([[load.offsets[term] - byte for term in terms] for byte, terms in enumerate(four)])
            return self._words.bits(load, start, places, self._place.pick, WORD)
        if node.op is Ops.BITCAST:
            return self._bytes(node.src[0], four)
        if node.op in (Ops.AND, Ops.OR, Ops.XOR):
            return self._bytes(node.src[0], four).alu(node.op, self._bytes(node.src[1], four))
        if node.op is Ops.WHERE:
            taken = self._same([self._numbers(node.src[0], terms) for terms in four])
            if len(set(taken)) == 1:
                return self._bytes(node.src[1 if taken[0] else 2], four)
            return self._place.pick(taken).ne(0).where(*(self._bytes(each, four) for each in node.src[1:]))
        if node.op in (Ops.SHR, Ops.CDIV):
            shifts = self._same([self._shifts(node, terms) for terms in four])
            if not all(0 <= each < 8 for each in shifts):
                raise _NotTogether
            by = self._place.pick(shifts)
            kept = shifted_right(UOp.const(255, dtypes.uint32), by) * _EACH_BYTE
            return shifted_right(self._unsigned_bytes(node.src[0], four), by) & kept
        return self._sum_or_multiple(node, four)

    def _sum_or_multiple(self, node: UOp, four: Sequence[Terms]) -> UOp:
        if node.op not in (Ops.ADD, Ops.MUL, Ops.SHL):
            raise _NotTogether
        (left, right), greatest = node.src, [bounds(each)[1] for each in node.src]
        if node.op is Ops.ADD and sum(greatest) <= 255:
            return self._unsigned_bytes(left, four) + self._unsigned_bytes(right, four)
        if node.op is not Ops.ADD and right.op is Ops.CONST and 0 <= right.arg <= 255:
            times = right.arg if node.op is Ops.MUL else 1 << right.arg
            if greatest[0] * times <= 255:
                return self._unsigned_bytes(left, four) * times
        raise _NotTogether

    @staticmethod
    def _same(lists: Sequence[list[int]]) -> list[int]:
        if not lists[0] or any(each != lists[0] for each in lists):
            raise _NotTogether
        return lists[0]


def _is_unsigned(node: UOp) -> bool:
    least, greatest = bounds(node)
    return dtypes.is_unsigned(node.dtype) or (least >= 0 and greatest <= node.dtype.max)


def _in_a_mantissa(word: UOp, byte: int, least: int) -> UOp:
    """One byte of a word, plus `least`, as an exact float.

    The byte stays in place, under an exponent that makes its lowest bit worth 1. That power of two is then taken off.
    """
    word, place = word >> 16 if byte >= 2 else word, 8 * (byte % 2)
    power = _MANTISSA_BITS - place
    bits = word & 255 << place | _EXPONENT_BIAS + power << _MANTISSA_BITS
    return bits.bitcast(dtypes.float32) + float(least - (1 << power))
