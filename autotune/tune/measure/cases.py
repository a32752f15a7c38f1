"""The inputs on which a kernel is run, and how far its output may be off."""

from __future__ import annotations

from enum import IntEnum
from typing import Literal, NamedTuple

Size = Literal["usual", "least", "most"]  # the workload's own values of its variables, or their bounds
# Of a check: one case for a trial, a few before a first use, or all of them before a program becomes a record.
Effort = Literal["glance", "brief", "thorough"]


class Fill(IntEnum):
    """Many kernels are blind to any one fill: a ReLU to negative values, a square root to signs."""

    POSITIVE = 0  # logs and roots stay finite
    SIGNED = 1  # and small, so that long sums do not saturate
    NEGATIVE = 2  # padding with zeros would win a maximum
    WIDE = 3  # zeros, large values, and values around the kernel's own thresholds
    NOT_FINITE = 4  # the same with infinities and NaNs, for a kernel that responds to nothing else
    NAN = 5  # every float, as in a model that has diverged
    INFINITE = 6  # these three are signed values with a few infinities, one huge activation, or tiny activations
    HUGE = 7
    TINY = 8
    ALL_BITS = 9  # floats that use their whole mantissa, so that every operation rounds


class Needles(NamedTuple):
    """One input of a reduction holds `background`, but for one needle in each row, so the result hangs on that one."""

    background: float
    needle: float
    octaves: float = 0.0  # each needle is between `needle` and this many doublings of it
    others: float | None = None  # what every other input holds; None leaves them their fill
    load: int = 0  # which of the kernel's reduced loads
    round: int | None = None  # each round moves the needles to other iterations; None is the background alone


class Case(NamedTuple):
    fill: Fill = Fill.POSITIVE
    size: Size = "usual"
    seed: int = 0
    needles: Needles | None = None
    whole_bytes: bool = False  # integers span a byte, whatever the fill
    period: int = 0  # if it is not 0, every input repeats after this many elements

    @property
    def inputs(self) -> str:
        if self.whole_bytes:
            return "integers that span a byte"
        return "chosen elements" if self.needles else f"{self.fill.name.lower().replace('_', ' ')} values"

    @property
    def at_size(self) -> str:
        return "" if self.size == "usual" else f" at the {self.size} size"

    def __str__(self) -> str:
        return self.inputs + self.at_size


USUAL, SIGNED = Case(), Case(Fill.SIGNED)
UNCHECKABLE = "no input changes its output, so it cannot be checked"
MOST_ALLOWANCE = 20


def allowance(default_error: float) -> float:
    """How many tolerances a candidate may be off.

    A long sum drifts even with no opts, so a candidate may differ from that kernel about as much as the default does.
    """
    return min(MOST_ALLOWANCE, max(1, 2 * default_error))
