"""The line of search that tries tinygrad's opts. A strategy chooses them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from autotune.tune.search.lines import Offer, Standings
from autotune.tune.search.problem import Problem, Prospect, Strategy

_LIKELY = 0.5  # the chance from which opts wait for a recipe's first try
_FALLBACK = 0.02  # one try of opts is worth this even if a recipe wins, since the record holds those too
_HOPELESS_LEAD = 10  # opts that are further behind a recipe are hardly worth holding
_RUNS_FOR_A_RECORD = 20


class OptsLine:
    def __init__(self, standings: Standings, strategy: Strategy, count: int) -> None:
        self._standings, self._problem, self._strategy, self._count = standings, standings.problem, strategy, count

    def offers(self) -> Iterator[Offer]:
        return map(self.offer, proposed(self._strategy, self._problem, self._count))

    def offer(self, alone: Prospect) -> Offer:
        """`alone` has what the opts would promise if there were no recipes."""
        standings, problem = self._standings, self._problem
        if any(seed.chance >= _LIKELY and not any(map(seed.leads_to, standings.tried)) for seed in problem.seeds):
            return Offer(alone.candidate, least=min(alone.promise, _FALLBACK / 2))
        is_first = len(problem.history.trials) == 1 and not problem.pending
        fallback = _FALLBACK * standings.share_left(standings.opts / _HOPELESS_LEAD) / self._slowness()
        return Offer(alone.candidate, alone.promise, standings.opts, min(alone.promise, fallback) if is_first else 0)

    def _slowness(self) -> float:
        """The seconds that opts like the default's take to compile, check and race, if that is more than one."""
        history = self._problem.history
        return max(1.0, 2 * history.trials[0].compile_s + _RUNS_FOR_A_RECORD * history.default_s)


def proposed(strategy: Strategy, problem: Problem, count: int) -> list[Prospect]:
    """No two of them give the same kernel."""
    space, chosen = problem.space, {}
    for proposal in () if space.structure.is_group else itertools.islice(strategy(problem), 4 * count):
        if (nest := space.nest(proposal.variant)) not in chosen:
            chosen[nest] = Prospect(space.candidate(proposal.variant), proposal.promise)
        if len(chosen) == count:
            break
    return list(chosen.values())
