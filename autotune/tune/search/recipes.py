"""Search a kernel's recipes: the generators' first tries, then the best one's neighbours, or its parts."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator

from autotune.model.candidate import Candidate, Recipe
from autotune.model.program import Seed
from autotune.model.text import digest
from autotune.model.trial import Outcome
from autotune.tune.search.parts import BestProspect, PartsSearch
from autotune.tune.search.problem import Problem, Prospect
from autotune.tune.search.trials import leader

_FIRST, _LATER = 2.0, 0.3  # what a first try that is sure to win promises: before any other, and after one
_LIKELY = 0.5  # the chance from which opts wait for a first try
_NEIGHBOUR, _AFTER_ONE_IN_VAIN = 0.02, 0.6  # first tries are seldom more than a few percent from the best
_NEAR_A_GUESS, _AFTER_ONE_NEAR_A_GUESS = 0.15, 0.8  # the same, where no first try was ever timed
_BEYOND_NOISE, _REAL_GAIN = 0.9, 0.97
_CLEAR_LEAD = 0.8  # over a vector kernel. The best of many timings of each part is too hopeful
_FALLBACK = 0.02  # one try of plain opts is worth this even if a recipe wins, since the record holds those too
_HOPELESS_LEAD, _RUNS_FOR_A_RECORD = 10, 20  # opts that are further behind a recipe are hardly worth holding
_FAIR_ROUNDS = 3  # a rewrite's parts get this many, before it counts against them that it is slower
_FALLING = 3  # promise falls with this power of how far a line of search is behind the best


class RecipeSearch:
    def __init__(self, problem: Problem, best_prospect: BestProspect) -> None:
        """`best_prospect` searches a part, as a kernel of its own."""
        self._problem, self._best_prospect = problem, best_prospect
        self._trials = list({trial.candidate: trial for trial in problem.history.recipe_trials}.values())
        self._taken = {*(trial.recipe for trial in self._trials), *problem.pending_recipes}
        self._opts_ratio = leader(problem.history.trials).ratio
        of_recipes = min((t.ratio for t in self._trials if t.outcome is Outcome.TIMED), default=1.0)
        self._best = min(self._opts_ratio, of_recipes)
        self._packing_kinds = {seed.recipe.kind for seed in problem.seeds if seed.packs}
        whole = (t for t in self._trials if t.outcome is Outcome.TIMED and t.candidate.kind in self._packing_kinds)
        self._vector_ratio = min([1.0, *(trial.ratio for trial in whole)])

    def prospects(self) -> list[Prospect]:
        """Best first."""
        found: dict[Recipe, float] = {}
        for seed in self._problem.seeds:
            if (first := self._first_try(seed)) is not None:
                found[first] = seed.chance * (_LATER if self._taken else _FIRST) * self._room_for(seed)
            else:
                for recipe, promise in self._other_parts(seed) if seed.parts else self._neighbours(seed):
                    found.setdefault(recipe, promise)
        ranked = sorted((each for each in found if each not in self._taken), key=lambda each: -found[each])
        return [Prospect(Candidate.of(recipe), max(found[recipe], 1e-12)) for recipe in ranked]

    def worth_of_opts(self, promise: float) -> float:
        """What plain opts promise, given that a recipe has left them behind or is about to."""
        tried = {trial.recipe for trial in self._trials}
        if any(
            seed.chance >= _LIKELY and not any(_follows(seed, each) for each in tried) for seed in self._problem.seeds
        ):
            return min(promise, _FALLBACK / 2)
        is_first = len(self._problem.history.trials) == 1 and not self._problem.pending
        fallback = _FALLBACK * min(1.0, _HOPELESS_LEAD * self._best / self._opts_ratio) ** _FALLING / self._slowness()
        return max(promise * (self._best / self._opts_ratio) ** _FALLING, min(promise, fallback) if is_first else 0)

    def _first_try(self, seed: Seed) -> Recipe | None:
        """None once it has had one. A sibling is a kernel that had this same seed, and its winner takes its place."""
        if any(_follows(seed, each) for each in self._taken):
            return None
        for relative in (each for each in self._problem.relatives if each.same_target and not seed.parts):
            timed = {trial.recipe: trial.ratio for trial in relative.recipe_trials if trial.outcome is Outcome.TIMED}
            if seed.recipe in timed:
                best = min((each for each in timed if _follows(seed, each)), key=timed.__getitem__)
                if timed[best] < _BEYOND_NOISE * timed[seed.recipe]:
                    return best
        return seed.recipe

    def _slowness(self) -> float:
        """The seconds that opts like the default's take to compile, check and race, if that is more than one."""
        history = self._problem.history
        return max(1.0, 2 * history.trials[0].compile_s + _RUNS_FOR_A_RECORD * history.default_s)

    def _room_for(self, seed: Seed) -> float:
        """Once a vector kernel has won, an unlikely one has little left to gain. Nor has a rewrite."""
        is_coming = any(each.kind in self._packing_kinds for each in self._problem.pending_recipes)
        return (
            min(0.01 if is_coming else 1.0, self._vector_ratio**_FALLING)
            if seed.parts
            else min(1.0, max(seed.chance, self._vector_ratio))
        )

    def _neighbours(self, seed: Seed) -> Iterator[tuple[Recipe, float]]:
        """The best recipe of this kind, with one number at its next value. A guess is first tried as it is."""
        own = [trial for trial in self._trials if seed.recipe.is_of_a_kind_with(trial.recipe)]
        if seed.is_a_guess:
            yield seed.recipe, seed.chance * _LATER
            own = [trial for trial in own if trial.outcome is not Outcome.ILLEGAL]  # those cost next to nothing
        if not (timed := [trial for trial in own if trial.outcome is Outcome.TIMED]):
            return
        best = min(timed, key=lambda trial: trial.ratio)
        assert best.recipe is not None
        in_vain, least = 0, math.inf
        for trial in own:
            in_vain, least = 0 if trial.ratio < _BEYOND_NOISE * least else in_vain + 1, min(least, trial.ratio)
        in_vain += len(self._problem.pending_recipes)
        first, later = (_NEAR_A_GUESS, _AFTER_ONE_NEAR_A_GUESS) if seed.is_a_guess else (_NEIGHBOUR, _AFTER_ONE_IN_VAIN)
        promise = first * (self._best / best.ratio) ** _FALLING * later**in_vain
        numbers = dict(best.recipe.numbers)
        steps = [
            {name: allowed[step]}
            for name, allowed in seed.allowed
            if (number := numbers.get(name, allowed[0])) in allowed
            for step in (allowed.index(number) - 1, allowed.index(number) + 1)
            if step in range(len(allowed))
        ]
        random.Random(digest(self._problem.search.seed, best.recipe)).shuffle(steps)
        for changed in steps:
            yield best.recipe.with_numbers(**changed), promise

    def _other_parts(self, seed: Seed) -> Iterator[tuple[Recipe, float]]:
        if not (search := PartsSearch(self._problem, seed, self._trials)).has_begun:
            return
        leaders, ratio = search.leaders()
        if ratio < _REAL_GAIN * self._best:
            yield leaders, 1 - ratio / self._best
        recipe, promise = search.next_try(self._best_prospect)
        promise *= min(1.0, self._best / ratio) ** _FALLING
        if self._vector_ratio < self._opts_ratio and ratio > _CLEAR_LEAD * self._vector_ratio:
            promise *= self._room_for(seed) * _AFTER_ONE_IN_VAIN**search.rounds
        fair = seed.chance * _LATER * self._room_for(seed) if search.rounds <= _FAIR_ROUNDS else 0.0
        yield recipe, max(fair, promise)


def _follows(seed: Seed, recipe: Recipe | None) -> bool:
    """Whether a recipe is this seed, or came from it: it differs only in numbers that a search may change."""
    if recipe is None or seed.parts:
        return recipe == seed.recipe
    searched = {name for name, _ in seed.allowed}
    ours, theirs = ({each for each in r.numbers if each[0] not in searched and each[1]} for r in (seed.recipe, recipe))
    return seed.recipe.is_of_a_kind_with(recipe) and ours == theirs
