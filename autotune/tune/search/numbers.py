"""The line of search for one kind of recipe: its first tries, and then changes to the fastest one's numbers."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autotune.model.candidate import Candidate, Recipe
from autotune.model.program import Seed
from autotune.model.text import digest
from autotune.model.trial import Outcome, Trial
from autotune.tune.cost import numbers_model
from autotune.tune.cost.model import expected_saving
from autotune.tune.search.lines import LATER, Offer, Standings

_BEYOND_NOISE = 0.9


class _Outlook(NamedTuple):
    spread: float  # the standard deviation of what one change does to the log time
    patience: float  # the share of the promise that is left after a trial that gains nothing


# First tries that come from timings are seldom more than a few percent from the best. A guess may be far off.
_NEAR_THE_BEST, _NEAR_A_GUESS = _Outlook(0.08, 0.6), _Outlook(0.75, 0.8)


class NumbersLine:
    def __init__(self, standings: Standings, seeds: Sequence[Seed]) -> None:
        self._standings, self._problem, self._seeds, self._seed = standings, standings.problem, seeds, seeds[0]
        self._trials = [t for t in standings.recipe_trials if self._seed.recipe.is_of_a_kind_with(t.recipe)]

    def offers(self) -> Iterator[Offer]:
        for seed in self._seeds:
            if not any(map(seed.leads_to, self._standings.taken)):
                yield Offer(Candidate.of(self._first_try(seed)), least=self._standings.first_promise(seed))
            elif seed.is_a_guess:
                yield Offer(Candidate.of(seed.recipe), least=seed.chance * LATER)
        yield from self._changes()

    def _first_try(self, seed: Seed) -> Recipe:
        """If a similar kernel had this same seed and found something clearly faster, that takes its place."""
        for relative in (each for each in self._problem.relatives if each.same_target):
            if seed.recipe in (timed := _timed(relative.recipe_trials)):
                best = min(filter(seed.leads_to, timed), key=timed.__getitem__)
                if timed[best] < _BEYOND_NOISE * timed[seed.recipe]:
                    return best
        return seed.recipe

    def _changes(self) -> Iterator[Offer]:
        """The fastest recipe, with one number changed."""
        if not (timed := _timed(self._trials)):
            return
        seed, fastest = self._seed, min(timed, key=timed.__getitem__)
        taken = {seed.values_of(each) for each in self._standings.taken if seed.recipe.is_of_a_kind_with(each)}
        changed = [
            recipe
            for (name, number), value in zip(seed.numbers, seed.values_of(fastest))
            for recipe in (fastest.with_numbers(**{name: other}) for other in number.changes(value))
            if seed.values_of(recipe) not in taken
        ]
        random.Random(digest(self._problem.search.seed, fastest)).shuffle(changed)  # for those that promise the same
        outlook = _NEAR_A_GUESS if seed.is_a_guess else _NEAR_THE_BEST
        numbers, ratios = [number for _, number in seed.numbers], {seed.values_of(r): timed[r] for r in timed}
        predicted = numbers_model.predict(numbers, ratios, list(map(seed.values_of, changed)), outlook.spread)
        gains = expected_saving(*predicted) * outlook.patience ** self._trials_in_vain()
        for recipe, gain in zip(changed, gains.tolist()):
            yield Offer(Candidate.of(recipe), gain, timed[fastest])

    def _trials_in_vain(self) -> int:
        """Since the last clear gain, with those that are pending. Near a guess many are illegal, which costs little."""
        count, least = 0, math.inf
        for trial in self._trials:
            if not (self._seed.is_a_guess and trial.outcome is Outcome.ILLEGAL):
                count, least = 0 if trial.ratio < _BEYOND_NOISE * least else count + 1, min(least, trial.ratio)
        return count + len(self._problem.pending_recipes)


def _timed(trials: Sequence[Trial]) -> dict[Recipe, float]:
    return {trial.recipe: trial.ratio for trial in trials if trial.recipe and trial.outcome is Outcome.TIMED}
