"""A trained policy: its greedy rollout first, then sampled ones."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from autotune.model.trial import Outcome
from autotune.tune.search import policy as policies
from autotune.tune.search.actions import Observer
from autotune.tune.search.problem import Problem, Proposal, Strategy
from autotune.tune.space.moves import Space, Variant
from autotune.tune.space.variants import canonical

_DRAWS = 8
_TEMPERATURES = (1, 1, 1, 1.5, 1.5, 2, 2, 3, 3, 4, 6, 8, 16, 64)  # hotter, as its favourites are used up
_observer = functools.lru_cache(maxsize=16)(Observer)


def propose(problem: Problem, checkpoint: bytes = b"") -> Iterator[Proposal]:
    """With no checkpoint, the target's own policy, or else the shipped one."""
    tried = (*(trial.candidate for trial in problem.history.trials), *problem.pending)
    tiles = {canonical(variant) for variant in map(problem.space.variant, tried) if variant is not None}
    for variant in _rollouts(problem, policies.load(checkpoint or problem.policy)):
        # The same opts in another order are nearly always the same code.
        if canonical(variant) not in tiles and problem.is_new(variant):
            tiles.add(canonical(variant))
            yield problem.in_turn(variant)


def with_checkpoint(checkpoint: bytes) -> Strategy:
    return functools.partial(propose, checkpoint=checkpoint)


def caution(checkpoint: bytes, device: str) -> str:
    trained_on = policies.load(checkpoint).origin.device
    advice = f"its picks may be poor; train one with: autotune policy train --device {device}"
    return "" if trained_on == device else f"the policy was trained on {trained_on}, not {device}, so {advice}"


@functools.lru_cache(maxsize=32)
def first_tile(space: Space, checkpoint: bytes = b"") -> Variant:
    """A policy's greedy pick. With no checkpoint, the shipped policy's."""
    return canonical(policies.load(checkpoint).roll_out([_observer(space.structure)])[0][0])


def _rollouts(problem: Problem, policy: policies.Policy) -> Iterator[Variant]:
    observer, rng = _observer(problem.space.structure), np.random.default_rng(problem.rng().getrandbits(64))
    yield from policy.roll_out([observer])[0]
    # Where its favourites keep failing, as on a device that it was not trained for, it looks further afield.
    failures = itertools.takewhile(lambda trial: trial.outcome is not Outcome.TIMED, reversed(problem.history.trials))
    for temperature in _TEMPERATURES[min(len(list(failures)), len(_TEMPERATURES) - 2) :]:
        yield from policy.roll_out([observer] * _DRAWS, rng, temperature)[0]
