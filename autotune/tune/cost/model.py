"""The cost model: the ranker's predictions, corrected by a Gaussian process on this and similar kernels' trials."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotune.tune.cost import trust
from autotune.tune.cost.history import History
from autotune.tune.space.moves import Variant

# The standard deviation, in log time, of each part of the prior's error.
_MACHINE, _KERNEL, _SHARED, _LOCAL, _OWN, _NOISE = 2.0, 0.15, 0.17, 0.10, 0.07, 0.03
_USUAL_TRIALS = 20
# Devices with workgroups differ more from each other than CPUs do, so the prior is further off there.
_GPU_SLACK, _GPU_KERNEL = 1.6, 1.0
_MOST_OWN_TRIALS, _MOST_RELATIVE_TRIALS = 300, 40


class _Fit(NamedTuple):
    covariance: np.ndarray  # of the measured points, and then the pending ones
    offset: float
    weights: np.ndarray
    doubt: float  # what every standard deviation is multiplied by


class CostModel:
    def __init__(self, own: History, relatives: Sequence[History] = (), pending: Sequence[Variant] = ()) -> None:
        """`pending` variants are about to be measured: they teach nothing yet, but leave less to learn near them."""
        self._scored = own.scored
        has_local = own.scored.space.structure.has_local
        self._slack, self._kernel = (_GPU_SLACK, _GPU_KERNEL) if has_local else (1.0, _KERNEL)
        points, guesses, times, owners, taught = [], [], [], [], []
        for owner, history in enumerate((own, *(each for each in relatives if each.same_target))):
            timed = history.timed[: _MOST_RELATIVE_TRIALS if owner else _MOST_OWN_TRIALS]
            guess, position = history.scored.describe([variant for _, variant in timed])
            points.append(position)
            guesses.append(guess)
            times.append(np.array([history.log_time(ratio) for ratio, _ in timed]))
            owners.append(np.full(len(timed), owner))
            taught.append(history.taught_the_ranker)
        self._points = np.concatenate([*points, own.scored.describe(pending)[1]])
        self._owners = np.concatenate([*owners, np.zeros(len(pending))])
        self.trust = shipped = trust.of_shipped(own.scored, guesses, times)
        if own.scored.own_ranker:
            self.trust = trust.with_own(shipped, guesses, times, taught)
        fit = self._fit([time - guess @ self.trust for time, guess in zip(times, guesses)])
        self._offset, self._weights, self._doubt = fit.offset, fit.weights, fit.doubt
        self._inverse = np.linalg.inv(fit.covariance)
        if any(taught):  # a ranker is always close on the trials that it was fitted on, which is no reason to be sure
            self._doubt = self._fit([time - guess @ shipped for time, guess in zip(times, guesses)]).doubt

    def predict(self, variants: Sequence[Variant]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of each variant's log time per operation."""
        guess, position = self._scored.describe(variants)
        cross = self._covariance(position, np.zeros(len(variants)))
        total = _MACHINE**2 + self._kernel**2 + (_SHARED**2 + _LOCAL**2 + _OWN**2) * self._slack**2
        variance = total - np.einsum("ij,ij->i", cross @ self._inverse, cross)
        mean = guess @ self.trust + self._offset + cross[:, : len(self._weights)] @ self._weights
        return mean, self._doubt * np.sqrt(np.maximum(variance, 1e-6))

    def _fit(self, errors: Sequence[np.ndarray]) -> _Fit:
        """`errors` has the prior's errors on each kernel's trials."""
        error, has_local = np.concatenate(errors), self._scored.space.structure.has_local
        covariance = self._covariance(self._points, self._owners)
        covariance += np.eye(len(covariance)) * ((_OWN * self._slack) ** 2 + _NOISE**2)
        # A candidate that is far slower than expected says little about its neighbours.
        excess = [each - np.median(each if has_local else error) for each in errors if len(each)]
        surprise = np.maximum(0, np.concatenate([[], *excess]) - 0.5 * self._slack)
        measured = slice(len(error))
        covariance[measured, measured] += np.diag(surprise**2)
        offset = float(np.mean(error)) if has_local and len(error) else 0.0
        weights = np.linalg.solve(covariance[measured, measured], error - offset)
        # Where the prior has been further off than usual, or closer, so will the next predictions be.
        doubt = math.sqrt((_USUAL_TRIALS + (error - offset) @ weights) / (_USUAL_TRIALS + len(error)))
        return _Fit(covariance, offset, weights, doubt)

    def _covariance(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        near, same = nearness(points, self._points), owners[:, None] == self._owners
        return _MACHINE**2 + same * self._kernel**2 + (_SHARED**2 + same * _LOCAL**2) * near * self._slack**2


def chance_of_running(history: History, variants: Sequence[Variant]) -> np.ndarray:
    """It falls quickly with the failures near each variant, since they come in groups: tiles too large, for one."""
    if not history.failed:
        return np.ones(len(variants))
    places = history.scored.describe(variants)[1]
    ran, failed = (
        nearness(places, history.scored.describe(each)[1]).sum(1)
        for each in ([variant for _, variant in history.timed], history.failed)
    )
    return (1 + ran) / (1 + ran + failed**2)


def nearness(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each pair of positions, from 1 for equal ones down to 0: the Matern 3/2 kernel."""
    squares = (points**2).sum(1)[:, None] + (others**2).sum(1) - 2 * points @ others.T
    distance = np.sqrt(3 * np.maximum(squares, 0))
    return (1 + distance) * np.exp(-distance)


def expected_saving(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """E[max(0, 1 - e^x)] for a normal x: the share of the leader's time that a candidate is expected to save."""
    z = -mean / deviation
    return np.maximum(0, _normal_cdf(z) - np.exp(np.minimum(mean + deviation**2 / 2, 20)) * _normal_cdf(z - deviation))


def _normal_cdf(values: np.ndarray) -> np.ndarray:
    return np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in values.tolist()])
