"""The types of a recipe's numbers. Each knows its values, its default, and how a search may change it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass


@dataclass(frozen=True)
class Number(ABC):
    values: tuple[int, ...]
    default: int  # what a recipe that leaves it out means. Stored records rely on it
    settled: bool = False  # whether the first tries decide it, and a search leaves it alone

    def nearest(self, wanted: int | None) -> int:
        """An allowed value. A record may be older than a change to its kind, or be anyone's data."""
        return self.default if wanted is None else min(self.values, key=lambda value: abs(value - wanted))

    def changes(self, value: int) -> list[int]:
        """The values that a search may try after this one."""
        return [] if self.settled else [other for other in self.values if self.steps(value, other) == 1]

    @abstractmethod
    def steps(self, value: int, other: int) -> int:
        """How many changes lie between two allowed values."""


class Size(Number):
    """An amount, with its values in order. It changes to the next smaller one, or the next larger."""

    def steps(self, value: int, other: int) -> int:
        return abs(self.values.index(value) - self.values.index(other))


class Choice(Number):
    """One of several ways, in no order. It changes to any other."""

    def steps(self, value: int, other: int) -> int:
        return int(value != other)


def switch(settled: bool = False) -> Choice:
    """Off, unless a recipe turns it on."""
    return Choice((0, 1), 0, settled)
