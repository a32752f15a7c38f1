"""One try of a candidate."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, ClassVar

from autotune.model.candidate import Candidate, Opts, Recipe

ESTIMATED = "estimated from a part of its work"  # the detail of a trial that was too slow to wait for
UNCHECKED = "unchecked: "  # starts the detail of one that the output check could not judge


class Outcome(StrEnum):
    TIMED = "timed"
    ILLEGAL = "illegal"
    WRONG = "wrong"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"


@dataclass(frozen=True)
class Trial:
    """One try of a candidate. A kernel's first trial is its default. If a candidate has several, the last counts."""

    FORMAT: ClassVar[int] = 2

    opts: Opts
    outcome: Outcome
    ratio: float = float("inf")  # its time over the default's, found by timing it beside the leader
    code: str = ""  # a hash of its source, so that no source is measured twice
    compile_s: float = 0.0
    detail: str = ""
    search: str = ""  # the key of the search that proposed it
    beside: str = ""  # the code of the leader that it was timed beside; empty once a race has timed it
    recipe: Recipe | None = None
    shares: tuple[float, ...] = ()  # how its time divides among the recipe's parts

    @classmethod
    def of(cls, candidate: Candidate, outcome: Outcome, *args: Any, **fields: Any) -> Trial:
        return replace(cls(candidate.opts or (), outcome, *args, **fields), recipe=candidate.recipe)

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.opts, self.recipe)

    @property
    def is_refused(self) -> bool:
        """By the output check."""
        return self.outcome is Outcome.WRONG or self.detail.startswith(UNCHECKED)
