"""A kernel's next few candidates. Each line of search makes offers, and those that promise the most are taken."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from autotune.model.candidate import DEFAULT
from autotune.model.progress import FIRST_PROMISE
from autotune.tune.search import opts
from autotune.tune.search.lines import Line, Standings
from autotune.tune.search.numbers import NumbersLine
from autotune.tune.search.parts import PartsLine
from autotune.tune.search.problem import Problem, Prospect, Strategy


def batch(strategy: Strategy, problem: Problem, count: int) -> list[Prospect]:
    if not problem.seeds:
        return opts.proposed(strategy, problem, count)
    standings = Standings(problem)

    def best_of(lines: Iterable[Line], earlier: Iterable[Prospect] = ()) -> list[Prospect]:
        offers = (offer for line in lines for offer in line.offers() if offer.candidate.recipe not in standings.taken)
        ranked = sorted([*earlier, *map(standings.prospect, offers)], key=lambda each: -each.promise)
        return [each for at, each in enumerate(ranked) if _is_first(each, ranked[:at])][:count]

    best, line = best_of(_recipe_lines(standings, strategy)), opts.OptsLine(standings, strategy, count)
    at_most = standings.prospect(line.offer(Prospect(DEFAULT, FIRST_PROMISE)))  # asking a strategy takes time too
    return best_of([line], best) if len(best) < count or best[-1].promise < at_most.promise else best


def _recipe_lines(standings: Standings, strategy: Strategy) -> Iterator[Line]:
    """One for each kind that makes a single kernel, and one for each rewrite, whose parts get this same search."""
    seeds = standings.problem.seeds
    for kind in dict.fromkeys(seed.recipe.kind for seed in seeds if not seed.parts):
        yield NumbersLine(standings, [seed for seed in seeds if seed.recipe.kind == kind])
    for seed in (each for each in seeds if each.parts):
        yield PartsLine(standings, seed, lambda part: next(iter(batch(strategy, part, 1)), None))


def _is_first(prospect: Prospect, before: Iterable[Prospect]) -> bool:
    return all(each.candidate != prospect.candidate for each in before)
