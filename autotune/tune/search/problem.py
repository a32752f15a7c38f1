"""What a strategy is given and what it gives back. It touches neither Redis nor the device."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from autotune.model.candidate import Candidate, Recipe
from autotune.model.program import Seed
from autotune.model.submission import Search
from autotune.model.text import digest
from autotune.tune.cost.history import History
from autotune.tune.space.moves import LoopNest, Space, Variant


@dataclass(frozen=True)
class Proposal:
    variant: Variant
    promise: float  # the share of the kernel's time that a second of search is expected to save


@dataclass(frozen=True)
class Prospect:
    """A candidate that a search wants tried."""

    candidate: Candidate
    promise: float


@dataclass(frozen=True)
class Problem:
    history: History
    search: Search
    relatives: Sequence[History] = ()
    pending: Sequence[Candidate] = ()  # proposed, and not measured yet
    policy: bytes = b""  # the checkpoint that serves this target, if it has one of its own
    seeds: Sequence[Seed] = ()  # empty if the search takes only plain opts
    pending_recipes: Sequence[Recipe] = ()

    @property
    def space(self) -> Space:
        return self.history.scored.space

    def with_pending(self, candidates: Sequence[Candidate]) -> Problem:
        """They may be of both sorts."""
        recipes = [each.recipe for each in candidates if each.recipe]
        return replace(self, pending=[each for each in candidates if not each.recipe], pending_recipes=recipes)

    @cached_property
    def _taken(self) -> set[LoopNest | None]:
        return {*self.history.ratios, *map(self.space.nest_of, self.pending), None}

    def is_new(self, variant: Variant) -> bool:
        """Whether the variant is legal, and differs from everything that was tried or is pending."""
        return self.space.nest(variant) not in self._taken

    def rng(self) -> random.Random:
        """A generator that is seeded by the trials so far, so that a resumed search goes on as the first would have."""
        return random.Random(digest(self.search.seed, len(self.history.trials), len(self.pending)))

    def in_turn(self, variant: Variant) -> Proposal:
        """A proposal for strategies that cannot predict their gain.

        Kernels then get trials in proportion to their time.
        """
        return Proposal(variant, 1 / (4 + len(self.history.trials)))


# Yields new candidates, best first. It has run out when it yields none and none is pending.
Strategy = Callable[[Problem], Iterator[Proposal]]
