"""Where the search of one kernel stands."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from autotune.model.candidate import OPTS, RECIPES, SORTS
from autotune.model.record import Record
from autotune.model.trial import Trial

FIRST_PROMISE = 0.4  # the share of a kernel's time that its first second of search is taken to save
_WORTH_A_RACE = 0.98
_SLOW_OPTS_S, _FAR_BEHIND = 0.03, 3.0


class Standing(NamedTuple):
    """How far the search of one sort of candidate has come, in ratios to the default's time."""

    leader: float = 1.0  # that of its fastest trial
    judged: float = 1.0  # what a finalist must beat, which is usually that of the record's trial


@dataclass(frozen=True)
class Progress:
    """Where the search of one kernel on one target stands. Only the holder of its lease writes it."""

    FORMAT: ClassVar[int] = 2

    started: float
    default: Record | None = None  # the record that it gets if nothing faster is found
    failure: str = ""  # why it cannot be tuned
    trials: int = 0  # not counting the default's
    standings: tuple[Standing, ...] = (Standing(),) * len(SORTS)  # one for each sort of candidate
    promise: dict[str, float] = field(default_factory=dict)  # of each search's next candidate; 0 if it has none
    searched_s: dict[str, float] = field(default_factory=dict)  # the time that each search has spent on its trials
    races_lost: int = 0  # by its finalists, in a row
    holder_checked: float = 0.0  # when a worker last checked its record, or tried to
    floor_s: float = 0.0  # the least time that any kernel takes on the device
    carried: bool = False  # another target's record held here too, so a retune searches no further
    at_limit: float = 0.0  # when a worker last found it at the device's limit, and left it alone
    cores: int = 1  # as in Peaks, of the last worker that timed or searched it
    guess_is_due: bool = False  # its guess, if it has one, is still to be raced. Until then it gets no verdict
    promotion_s: float = 0.0  # how long its last check and race took
    refused: int = 0  # how many of its candidates the output check refused
    refused_why: str = ""  # the commonest reason

    @property
    def best(self) -> float:
        return min(each.leader for each in self.standings)

    @property
    def finalist_sort(self) -> int | None:
        """The sort whose leader beats the record, and every earlier sort, by enough to be worth a check and a race."""
        for sort, (leader, judged) in reversed(list(enumerate(self.standings))):
            to_beat = min([judged, *(earlier.leader for earlier in self.standings[:sort])])
            if leader < _WORTH_A_RACE * to_beat and not (self.failure or self._is_not_worth_a_wait(sort)):
                return sort
        return None

    def _is_not_worth_a_wait(self, sort: int) -> bool:
        """Slow opts take long to check, and are only there for a recipe that fails."""
        ratio, recipes = self.standings[sort].leader, self.standings[RECIPES].judged
        is_slow = self.default is not None and ratio * self.default.default_s > _SLOW_OPTS_S
        return sort == OPTS and is_slow and ratio > _FAR_BEHIND * recipes

    @property
    def has_finalist(self) -> bool:
        return self.finalist_sort is not None

    def with_standing(self, sort: int, **ratios: float) -> Progress:
        changed = (each._replace(**ratios) if at == sort else each for at, each in enumerate(self.standings))
        return replace(self, standings=tuple(changed))

    def with_refusals(self, trials: Sequence[Trial]) -> Progress:
        """Reasons that differ only in their numbers, or after a colon, count as one."""
        latest = {trial.candidate: trial for trial in trials}
        reasons = [trial.detail for trial in latest.values() if trial.is_refused]
        alike = Counter(map(_without_numbers, reasons))
        why = max(reasons, key=lambda reason: alike[_without_numbers(reason)], default="")
        return replace(self, refused=len(reasons), refused_why=why)


def _without_numbers(reason: str) -> str:
    return re.sub(r"\d[\d.e+-]*", "", reason.partition(":")[0])
