"""A kernel's next few candidates: its strategy's opts and its recipes, in order of what they promise."""

from __future__ import annotations

import itertools

from autotune.model.progress import FIRST_PROMISE
from autotune.tune.search.problem import Problem, Prospect, Strategy
from autotune.tune.search.recipes import RecipeSearch


def batch(strategy: Strategy, problem: Problem, count: int) -> list[Prospect]:
    if not problem.seeds:
        return _opts(strategy, problem, count)
    recipes = RecipeSearch(problem, lambda part: next(iter(batch(strategy, part, 1)), None))
    prospects = recipes.prospects()[:count]
    if len(prospects) < count or prospects[-1].promise < recipes.worth_of_opts(FIRST_PROMISE):  # asking takes time too
        prospects += [Prospect(o.candidate, recipes.worth_of_opts(o.promise)) for o in _opts(strategy, problem, count)]
    return sorted(prospects, key=lambda prospect: -prospect.promise)[:count]


def _opts(strategy: Strategy, problem: Problem, count: int) -> list[Prospect]:
    """No two of them give the same kernel."""
    space, chosen = problem.space, {}
    for proposal in itertools.islice(strategy(problem), 4 * count):
        if (nest := space.nest(proposal.variant)) not in chosen:
            chosen[nest] = Prospect(space.candidate(proposal.variant), proposal.promise)
        if len(chosen) == count:
            break
    return list(chosen.values())
