"""How much to trust each ranker, by how well it explains the differences among each kernel's trials."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.tune.cost.scored_space import FOR_CPUS, OPINIONS, OWN, SHIPPED, ScoredSpace

# The weights before any trial: of the shipped ranker and the CPU's, and of a target's own ranker against those two.
_FIRST_WEIGHTS, _FIRST_SHARE = np.array([1.0, 0.0]), 0.5
_LOYALTY = 0.5  # how firmly they are held


def of_shipped(scored: ScoredSpace, guesses: Sequence[np.ndarray], times: Sequence[np.ndarray]) -> np.ndarray:
    """A weight for each of the OPINIONS, with none for a target's own ranker. Each list goes by kernel."""
    weights = np.zeros(len(OPINIONS))
    weights[SHIPPED] = 1.0
    if scored.has_second_opinion:
        guess, time = _centred(guesses, times)
        weights[[SHIPPED, FOR_CPUS]] = _weights_of_two(guess[:, [SHIPPED, FOR_CPUS]], time)
    return weights


def with_own(
    shipped: np.ndarray, guesses: Sequence[np.ndarray], times: Sequence[np.ndarray], taught: Sequence[bool]
) -> np.ndarray:
    """The `shipped` weights, with a share given over to the target's own ranker.

    That ranker may have seen only a few models. So it earns or loses its share on kernels that have not `taught` it.
    """
    unseen = [at for at, was_seen in enumerate(taught) if not was_seen]
    guess, time = _centred([guesses[at] for at in unseen], [times[at] for at in unseen])
    change, needed = guess[:, OWN] - guess @ shipped, time - guess @ shipped
    share = np.clip((change @ needed + _LOYALTY * _FIRST_SHARE) / (change @ change + _LOYALTY), 0, 1)
    weights = (1 - share) * shipped
    weights[OWN] = share
    return weights


def _centred(guesses: Sequence[np.ndarray], times: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """All the kernels' guesses and times, each less its own kernel's mean."""
    return (
        np.concatenate([np.zeros((0, len(OPINIONS))), *(each - each.mean(0) for each in guesses if len(each))]),
        np.concatenate([np.zeros(0), *(each - each.mean() for each in times if len(each))]),
    )


def _weights_of_two(guess: np.ndarray, time: np.ndarray) -> np.ndarray:
    moments, products = guess.T @ guess + _LOYALTY * np.eye(2), guess.T @ time + _LOYALTY * _FIRST_WEIGHTS
    weights = np.linalg.solve(moments, products)
    if weights.min() < 0:  # an opinion that the trials contradict is given up, and not turned around
        weights = np.where(weights == weights.max(), products / moments.diagonal(), 0)
    return weights.clip(0, 1.25)
