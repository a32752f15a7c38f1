"""The strategy that collects a ranker's data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from autotune.tune.search import guided
from autotune.tune.search.problem import Problem, Proposal


def propose(problem: Problem, trials: int) -> Iterator[Proposal]:
    """The guided search, with one pick in three taken from further down its list. It stops after so many trials."""
    rng, proposals = problem.rng(), list(itertools.islice(guided.propose(problem), 400))
    for _ in range(min(len(proposals), 1 + trials - len(problem.history.trials) - len(problem.pending))):
        yield proposals.pop(int(len(proposals) * rng.random() ** 2) if rng.random() < 1 / 3 else 0)
