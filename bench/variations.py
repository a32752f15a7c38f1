"""The guided search with one of its parts switched off."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.search.guided import Ranking
from autotune.search.problem import Problem, Proposal


class _WithoutPolicy(Ranking):
    def ask_the_policy(self) -> None:
        pass


class _WithoutDescent(Ranking):
    def descend(self) -> None:
        pass


def without_policy(problem: Problem) -> Iterator[Proposal]:
    return _WithoutPolicy(problem).proposals()


def without_descent(problem: Problem) -> Iterator[Proposal]:
    return _WithoutDescent(problem).proposals()
