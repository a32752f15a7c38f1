"""Inputs on which a reduction's result hangs on one chosen iteration in each row.

Random inputs hide a dropped iteration: a row's maximum is rarely in it, and a long sum barely moves. Which needle
stands out from which background depends on the kernel, so there are several kinds to try.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from autotune.compiler.device.launch import Slot
from autotune.compiler.kernel.operands import ReducedLoad
from autotune.tune.measure import inputs
from autotune.tune.measure.cases import Needles
from autotune.tune.measure.contents import Contents

MOST_ROWS = 1 << 14  # of a larger input, the first and last rows get needles
_FAR = 48.0  # a background that loses every comparison, and whose exponential is nothing beside a needle's
_MOST_THRESHOLDS = 4
_STRIDE = 2654435761  # a prime, so that its multiples visit every iteration before any twice


def kinds(thresholds: Sequence[float]) -> Iterator[Needles]:
    """The kinds of needle to try, the most often useful first."""
    yield from (Needles(0, 2, 2), Needles(0, -2, 2))  # sums, maxima and minima
    yield from (Needles(1, 2, 1), Needles(1, 2, 1, others=1))  # products
    yield from (Needles(0, 1, others=1), Needles(1, 0, others=1))  # one input is compared with another, as in argmax
    yield from (Needles(1, 0), Needles(-_FAR, 1, 1), Needles(_FAR, -1, 1), Needles(0, 2, 2, others=0))
    for value in list(dict.fromkeys(thresholds))[:_MOST_THRESHOLDS]:
        yield from (Needles(0, value / 2, 4), Needles(0, value), Needles(value, 0), Needles(2 * value, 0))
    yield from (Needles(0, 16, 8), Needles(0, -16, 8), Needles(0, math.inf), Needles(0, math.nan))


def rounds_to_cover(load: ReducedLoad, values: Mapping[str, int]) -> int:
    """After this many rounds, every iteration has held a needle in some row."""
    return math.ceil(4 * (load.length(values) + 3) / (3 * min(load.rows(values), MOST_ROWS)))


def fill(slot: Slot, load: ReducedLoad, needles: Needles, values: Mapping[str, int]) -> Contents:
    """A quarter of the needles are in the very first or last iteration. The rest go through all of them in turn."""
    background = inputs.constant_block(slot.dtype, needles.background)
    if needles.round is None:
        return Contents(slot, background)
    rng, all_rows, length = np.random.default_rng(needles.round), load.rows(values), load.length(values)
    count = min(all_rows, MOST_ROWS)
    rows = (rng.permutation(count) - count // 2) % all_rows
    turns = needles.round * count + np.arange(count)
    in_turn = (turns - turns // 4) % length * (_STRIDE % length) % length
    iterations = np.select([turns % 8 == 0, turns % 8 == 4], [length - 1, 0], in_turn)
    elements = load.elements(rows, iterations, values)
    elements = np.sort(elements[(elements >= 0) & (elements < slot.size)])
    elements = elements[np.diff(elements, prepend=-1) > 0]
    numbers = needles.needle * 2 ** (needles.octaves * rng.random(len(elements)))
    return Contents(slot, background, elements, inputs.as_raw(numbers, slot.dtype))
