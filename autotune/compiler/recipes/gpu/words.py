"""Read buffers of narrow numbers a word at a time.

Not every renderer can cast a pointer, so the kernel declares such a buffer as one of words. tinygrad then joins
neighbouring loads of 32-bit words into loads of up to 16 bytes, where their addresses allow it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tinygrad.dtype import DType, dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import packed_bytes
from autotune.compiler.recipes.gpu.shares import Shares
from autotune.compiler.recipes.loops import KernelLoops
from autotune.compiler.recipes.weights import Load, Weights

WORD = 4  # bytes, at most
_UNSIGNED = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32}
_NARROW = dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.uint16, dtypes.float16, dtypes.bfloat16
Pick = Callable[[Sequence[int]], UOp]  # gives the number that belongs to this thread


class Words:
    def __init__(self, loops: KernelLoops, products: Iterable[tuple[Weights, Shares]]) -> None:
        """A buffer's word is as wide as the start of every row and step in it allows."""
        self._sizes: dict[UOp, int] = {}
        for weights, shares in products:
            for load in weights.loads.values():
                self._narrow_to(load.buffer, alignment(weights, load, shares))
        for first in map(packed_bytes.first_of_joined, loops.store.src[1].toposort()):
            if first is not None and first.src[0] not in (*self._sizes, loops.store.src[0].buf_uop):
                self._narrow_to(first.src[0], _factor(packed_bytes.address_terms(first)[0]))

    def number(self, load: Load, start: UOp, places: Sequence[int], pick: Pick, dtype: DType) -> UOp:
        """The number at `start + pick(places)`, in elements of the load's buffer."""
        if self._is_as_declared(load.buffer) and dtype == load.buffer.dtype:
            return load.buffer.index(_gated(start + pick(places), load.gate))
        return _as(dtype, self.bits(load, start, places, pick, dtype.itemsize))

    def bits(self, load: Load, start: UOp, places: Sequence[int], pick: Pick, count: int) -> UOp:
        """A 32-bit word whose lowest `count` bytes are those at that address. The others may hold anything."""
        item = load.buffer.dtype.itemsize
        word, first = self._sizes[load.buffer], [each * item for each in places]
        piece = count if all(each % word + count <= word for each in first) else math.gcd(word, count, *first)
        start, found = _divided(start, word // item), []
        for at in range(0, count, piece):
            index = start + pick([(each + at) // word for each in first])
            value = self._word(load.buffer, _gated(index, load.gate))
            value = shifted_right(value, pick([(each + at) % word * 8 for each in first]))
            value = value & (1 << 8 * piece) - 1 if piece < min(word, count) else value
            found.append(value << 8 * at if at else value)
        return functools.reduce(operator.or_, found)

    def rewritten(self, node: UOp) -> UOp:
        """An expression with its other loads from these buffers made from words too."""
        done: dict[UOp, UOp] = {}
        for old in node.toposort():
            done[old] = old.replace(src=tuple(done[source] for source in old.src))
            first = old if old.op is Ops.INDEX else packed_bytes.first_of_joined(old)
            if first is None or self._is_as_declared(buffer := first.src[0]) or old.dtype.itemsize > WORD:
                continue
            terms, constant = packed_bytes.address_terms(first)
            start, each = sum(map(done.__getitem__, terms), UOp.const(0)), self._sizes[buffer] // buffer.dtype.itemsize
            gate = None if (valid := done[first.src[1]].get_valid()).op is Ops.CONST else valid
            if _factor(terms) % each == 0:
                load = Load(buffer, start, [constant], gate)
                done[old] = self.number(load, start, load.offsets, lambda only: UOp.const(only[0]), old.dtype)
            elif old is first:
                word = self._word(buffer, _gated((start + constant) // each, gate))
                done[old] = _as(old.dtype, shifted_right(word, (start + constant) % each * old.dtype.bitsize))
        return done[node]

    def _narrow_to(self, buffer: UOp, elements: int) -> None:
        item = buffer.dtype.itemsize
        most = self._sizes.get(buffer, WORD if buffer.dtype in _NARROW else item)
        self._sizes[buffer] = math.gcd(most, elements * item, buffer.max_numel() * item)

    def _is_as_declared(self, buffer: UOp) -> bool:
        return self._sizes.get(buffer, buffer.dtype.itemsize) == buffer.dtype.itemsize

    def _word(self, buffer: UOp, index: UOp) -> UOp:
        dtype = _UNSIGNED[word := self._sizes[buffer]]
        if not self._is_as_declared(buffer):
            shape = UOp.param(0, dtype, (buffer.max_numel() * buffer.dtype.itemsize // word,)).src
            buffer = UOp(Ops.PARAM, src=shape, arg=replace(buffer.arg, dtype=dtype))
        return _bitcast(buffer.index(index), dtype).cast(dtypes.uint32)


def alignment(weights: Weights, load: Load, shares: Shares) -> int:
    """What the start of each row and of each step is a multiple of, in elements of the load's buffer."""
    return math.gcd(_factor([ungated_row(load)]), weights.advance(load, shares.length))


def ungated_row(load: Load) -> UOp:
    return load.row if load.gate is None else load.row.src[1]


def shifted_right(value: UOp, by: UOp) -> UOp:
    return value if by.vmax == 0 else value >> by.cast(value.dtype)


def _factor(terms: Iterable[UOp]) -> int:
    """A number that divides their sum. It is 0 if that is 0."""
    return math.gcd(*(each.const_factor() for term in terms for each in term.split_uop(Ops.ADD)))


def _divided(address: UOp, by: int) -> UOp:
    """It divides evenly. Dividing term by term leaves its other factors plain to see."""
    terms = ((each, each.divides(by)) for each in address.split_uop(Ops.ADD))
    return sum((each // by if exact is None else exact for each, exact in terms), UOp.const(0))


def _gated(index: UOp, gate: UOp | None) -> UOp:
    return index if gate is None else index.valid(gate)


def _as(dtype: DType, word: UOp) -> UOp:
    return _bitcast(word.cast(_UNSIGNED[dtype.itemsize]), dtype)


def _bitcast(value: UOp, dtype: DType) -> UOp:
    return value if value.dtype == dtype else UOp(Ops.BITCAST, src=(value,), arg=dtype)
