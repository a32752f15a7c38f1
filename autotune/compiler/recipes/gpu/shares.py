"""Deal a row of weights out to threads, so that neighbouring threads read neighbouring bytes."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import Unfit, size, unravelled
from autotune.compiler.recipes.weights import Weights

Terms = tuple[int, ...]  # one for each share of a step


class Shares:
    """A sum is a run of equal steps, and a step is cut into `count` shares. A thread takes one share at a time.

    A share is every term whose code lies in some `width` neighbouring bytes. Raises Unfit if they do not come out even.
    """

    def __init__(self, weights: Weights, width: int) -> None:
        item = next(node.dtype.itemsize for node, load in weights.loads.items() if load is weights.main)
        if width < item:
            raise Unfit(f"its weights are wider than {width} bytes")
        each, offsets = width // item, weights.main.offsets
        self.length = weights.period * each // math.gcd(each, len(set(offsets[: weights.period])))  # of a step
        terms_at = defaultdict(list)
        for term, offset in enumerate(offsets[: self.length]):
            terms_at[offset].append(term)
        places = sorted(terms_at)
        shares = [
            sorted(term for place in places[first : first + each] for term in terms_at[place])
            for first in range(0, len(places), each)
        ]
        if weights.terms % self.length or len(set(map(len, shares))) != 1:
            raise Unfit(f"its rows do not divide into pieces of {width} bytes")
        self.count, self.steps = len(shares), weights.terms // self.length
        self.terms: list[Terms] = list(zip(*shares))  # a thread's first term in each share, its second, and so on

    @property
    def in_a_row(self) -> int:
        return self.count * self.steps


@functools.lru_cache(maxsize=64)
def shares_of(weights: Weights, width: int) -> Shares:
    return Shares(weights, width)


class Place:
    """Where a thread is in a row: in which step, and at which of its shares."""

    def __init__(self, shares: Shares, step: UOp, share: UOp) -> None:
        self.shares, self.step, self._share = shares, step, share
        self._tables: dict[tuple[int, ...], UOp] = {}

    def pick(self, numbers: Sequence[int]) -> UOp:
        """The number that belongs to this thread's share. Lists that differ by a constant share their arithmetic."""
        if (rises := tuple(each - numbers[0] for each in numbers)) not in self._tables:
            self._tables[rises] = _entry(rises, self._share)
        return self._tables[rises] + numbers[0] if any(rises) else UOp.const(numbers[0])

    def positions(self, axes: Sequence[UOp], terms: Terms) -> dict[UOp, UOp]:
        """Where these terms lie along each axis of their sum."""
        found, outer, inner = {}, list(axes), 1
        while outer and self.shares.length % (inner * size(outer[-1])) == 0:
            axis = outer.pop()
            found[axis] = self.pick([term // inner % size(axis) for term in terms])
            inner *= size(axis)
        flat = self.step * (self.shares.length // inner) + self.pick([term // inner for term in terms])
        return found | unravelled(flat, outer)


def _entry(table: tuple[int, ...], at: UOp) -> UOp:
    """`table[at]` as arithmetic. The table starts with 0, and in most formats each bit of `at` adds a fixed amount."""
    bits = {1 << bit: table[1 << bit] for bit in range((len(table) - 1).bit_length())}
    if all(each == sum(rise for bit, rise in bits.items() if index & bit) for index, each in enumerate(table)):
        return sum((at // bit % 2 * rise for bit, rise in bits.items() if rise), UOp.const(0))
    rises = ((index, table[index] - table[index - 1]) for index in range(1, len(table)))
    return sum(((at >= index).cast(dtypes.weakint) * rise for index, rise in rises if rise), UOp.const(0))
