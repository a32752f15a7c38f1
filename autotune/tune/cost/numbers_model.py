"""Predict what changing a recipe's numbers does, from the recipes of its kind that were timed on this kernel.

It is a Gaussian process in which each number has an effect of its own: a random walk along that number's values. So a
change that has lost is not soon tried again, even after the other numbers have moved on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from autotune.model.numbers import Number

Values = tuple[int, ...]  # of each of a kind's numbers, in order

# These are in units of the standard deviation of one change's effect.
_USUAL_LOSS = 0.35  # most changes to the fastest recipe make it slower
_TOGETHER = 0.4  # what the numbers' own effects do not explain, with the noise of timing
_SETTLED_STEPS = 25  # a recipe that differs in a settled number says little about this one


def predict(
    numbers: Sequence[Number], ratios: Mapping[Values, float], wanted: Sequence[Values], spread: float
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of each wanted recipe's log time, over that of the fastest in `ratios`.

    `spread` is the standard deviation of one change's effect on the log time.
    """
    fastest, *others = sorted(ratios, key=ratios.__getitem__)
    steps = _steps(numbers, [fastest, *others, *wanted])
    away = steps[0, 1:]
    covariance = (away[:, None] + away - steps[1:, 1:]) / 2 + _TOGETHER**2 * np.eye(len(away))
    timed, new = slice(len(others)), slice(len(others), None)
    found = np.log([ratios[each] / ratios[fastest] for each in others]) / spread
    weights = np.linalg.solve(covariance[timed, timed], covariance[timed, new])
    mean = _USUAL_LOSS * away[new] + (found - _USUAL_LOSS * away[timed]) @ weights
    variance = covariance.diagonal()[new] - (covariance[timed, new] * weights).sum(0)
    return spread * mean, spread * np.sqrt(variance)


def _steps(numbers: Sequence[Number], recipes: Sequence[Values]) -> np.ndarray:
    """How many changes lie between each pair."""
    total = np.zeros((len(recipes), len(recipes)))
    for number, values in zip(numbers, zip(*recipes)):
        table = np.array([[number.steps(value, other) for other in number.values] for value in number.values])
        places = [number.values.index(value) for value in values]
        total += table[np.ix_(places, places)] * (_SETTLED_STEPS if number.settled else 1)
    return total
