"""Random legal opts: the baseline that the other strategies must beat."""

from __future__ import annotations

from collections.abc import Iterator
from random import Random

from autotune.tune.search.problem import Problem, Proposal
from autotune.tune.space.moves import Space, Variant

MAX_DEPTH = 6
_ATTEMPTS = 300


def walk(space: Space, variant: Variant, steps: int, rng: Random) -> Variant:
    for _ in range(steps):
        if not (moves := space.moves(variant)):
            break
        variant = (*variant, rng.choice(moves))
    return variant


def propose(problem: Problem) -> Iterator[Proposal]:
    rng = problem.rng()
    variants = (walk(problem.space, (), rng.randint(1, MAX_DEPTH), rng) for _ in range(_ATTEMPTS))
    return (problem.in_turn(variant) for variant in variants if problem.is_new(variant))
