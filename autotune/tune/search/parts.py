"""The line of search for a rewrite. Each part is searched as a kernel, and one trial times a candidate of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from autotune.model.candidate import Candidate, Recipe
from autotune.model.program import Seed
from autotune.model.trial import Outcome, Trial
from autotune.tune.cost.history import History
from autotune.tune.cost.scored_space import cached_scored_space
from autotune.tune.search.lines import LATER, Offer, Standings
from autotune.tune.search.problem import Problem, Prospect
from autotune.tune.search.trials import fastest

_REAL_GAIN = 0.97
_FAIR_ROUNDS = 3  # a rewrite gets this many, before it counts against it that it is slower
_CLEAR_LEAD = 0.8  # over a vector kernel. The best of many timings of each part is too hopeful
_PATIENCE = 0.6  # the share of the promise that is left after each round without such a lead


class PartsLine:
    def __init__(self, standings: Standings, seed: Seed, search: Callable[[Problem], Prospect | None]) -> None:
        """`search` gives a part's next candidate."""
        self._standings, self._whole, self._seed, self._search = standings, standings.problem, seed, search
        self._trials = [(t.recipe.parts, t) for t in standings.recipe_trials if t.recipe and self._is_ours(t.recipe)]
        self._pending = [recipe.parts for recipe in self._whole.pending_recipes if self._is_ours(recipe)]

    def offers(self) -> Iterator[Offer]:
        """First the parts' defaults. Then the best of each part together, and the next candidate of each."""
        standings, seed = self._standings, self._seed
        if not any(_has_shares(trial) for _, trial in self._trials):  # the kernel's guess may be such a trial
            if seed.recipe not in standings.taken:
                yield Offer(Candidate.of(seed.recipe), least=standings.first_promise(seed))
            return
        ratio = sum(seconds for _, _, seconds in self._parts) / self._whole.history.default_s
        if ratio < _REAL_GAIN * standings.best:
            leaders = replace(seed.recipe, parts=tuple(best.candidate for _, best, _ in self._parts))
            yield Offer(Candidate.of(leaders), least=1 - ratio / standings.best)
        (recipe, gain), rounds, room = (
            self._next_try(),
            len(self._trials) + len(self._pending),
            standings.room_for(seed),
        )
        if standings.vector < standings.opts and ratio > _CLEAR_LEAD * standings.vector:
            gain *= room * _PATIENCE**rounds
        yield Offer(Candidate.of(recipe), gain, ratio, seed.chance * LATER * room if rounds <= _FAIR_ROUNDS else 0.0)

    def _next_try(self) -> tuple[Recipe, float]:
        """With its promise, as a share of the parts' time."""
        whole, chosen, saved_s = self._whole, [], 0.0
        for at, (history, best, seconds) in enumerate(self._parts):
            relatives = history.nearest([whole.history, *whole.relatives])
            problem = Problem(history, whole.search, relatives, policy=whole.policy, seeds=self._seed.parts[at][1])
            prospect = self._search(problem.with_pending([parts[at] for parts in self._pending]))
            chosen.append((prospect or best).candidate)
            saved_s += prospect.promise * seconds if prospect else 0.0
        return replace(self._seed.recipe, parts=tuple(chosen)), saved_s / sum(each for _, _, each in self._parts)

    @cached_property
    def _parts(self) -> list[tuple[History, Trial, float]]:
        """For each: its history, its best trial, and that one's time."""
        histories = map(self._history, range(len(self._seed.parts)))
        bests = ((history, fastest([*history.trials, *history.recipe_trials])) for history in histories)
        return [(history, best, history.default_s * best.ratio) for history, best in bests]

    def _history(self, at: int) -> History:
        """A candidate that was only ever part of a failure counts as failed."""
        whole, default = self._whole.history, self._seed.recipe.parts[at]
        ratios = {default: 0.0} | {parts[at]: 0.0 for parts, _ in self._trials}
        ratios |= {parts[at]: trial.ratio * trial.shares[at] for parts, trial in self._trials if _has_shares(trial)}
        ratios[default] = ratios[default] or max(1.0, *ratios.values())  # never timed, if the search began at a guess
        trials = [
            Trial.of(part, Outcome.TIMED if ratio else Outcome.ILLEGAL, ratio / ratios[default] or math.inf)
            for part, ratio in ratios.items()
        ]
        structure = replace(self._seed.parts[at][0], clang=whole.scored.space.structure.clang)
        scored = cached_scored_space(structure, whole.scored.own_ranker)
        return History(scored, (), ratios[default] * whole.default_s).with_trials(trials)

    def _is_ours(self, recipe: Recipe) -> bool:
        return self._seed.recipe.is_of_a_kind_with(recipe) and recipe.numbers == self._seed.recipe.numbers


def _has_shares(trial: Trial) -> bool:
    has_all = trial.recipe is not None and len(trial.shares) == len(trial.recipe.parts)
    return trial.outcome is Outcome.TIMED and has_all and all(trial.ratio * share > 0 for share in trial.shares)
