"""What the lines of a kernel's search have in common. One line tries opts, and one each kind of recipe or rewrite."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from autotune.model.candidate import Candidate
from autotune.model.program import Seed
from autotune.model.trial import Outcome
from autotune.tune.search.problem import Problem, Prospect
from autotune.tune.search.trials import leader

_FIRST, LATER = 2.0, 0.3  # what a first try that is sure to win promises: before any other recipe, and after one
_FALLING = 3  # promise falls with this power of how far a line is behind the best


@dataclass(frozen=True)
class Offer:
    """A candidate, as its own line sees it."""

    candidate: Candidate
    gain: float = 0.0  # its promise, if its line were in the lead
    ratio: float = 1.0  # of the line's fastest candidate
    least: float = 0.0  # what it promises however far behind the line is


class Line(Protocol):
    def offers(self) -> Iterator[Offer]: ...


class Standings:
    """How the lines of one kernel stand against each other. Every time is a ratio to the default's."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.recipe_trials = list({trial.candidate: trial for trial in problem.history.recipe_trials}.values())
        self.tried = [trial.recipe for trial in self.recipe_trials if trial.recipe]
        self.taken = {*self.tried, *problem.pending_recipes}
        timed = [trial for trial in self.recipe_trials if trial.outcome is Outcome.TIMED]
        self._vector_kinds = {seed.recipe.kind for seed in problem.seeds if seed.packs}
        self.opts = leader(problem.history.trials).ratio
        self.vector = min([1.0, *(trial.ratio for trial in timed if trial.candidate.kind in self._vector_kinds)])
        self.best = min([self.opts, *(trial.ratio for trial in timed)])

    def prospect(self, offer: Offer) -> Prospect:
        """The one rule by which the offers of all lines are compared."""
        return Prospect(offer.candidate, max(offer.least, offer.gain * self.share_left(offer.ratio), 1e-12))

    def share_left(self, ratio: float) -> float:
        """Of the promise of a line whose fastest candidate has this ratio."""
        return min(1.0, self.best / ratio) ** _FALLING

    def first_promise(self, seed: Seed) -> float:
        return seed.chance * (LATER if self.taken else _FIRST) * self.room_for(seed)

    def room_for(self, seed: Seed) -> float:
        """Once a vector kernel has won, an unlikely one has little left to gain. Nor has a rewrite."""
        if not seed.parts:
            return min(1.0, max(seed.chance, self.vector))
        is_coming = any(each.kind in self._vector_kinds for each in self.problem.pending_recipes)
        return min(0.01 if is_coming else 1.0, self.vector**_FALLING)
