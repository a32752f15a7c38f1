"""The cost model: a prior, corrected by a Gaussian process on the store's trials of this kernel and similar ones."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.learn import features, prior
from autotune.learn.features import Features
from autotune.learn.space import Plan, Space
from autotune.types import Anatomy, Outcome, Trial

# The standard deviation, in log time, of each part of the prior's error.
_MACHINE, _KERNEL, _SHARED, _LOCAL, _OWN, _NOISE = 2.0, 0.15, 0.17, 0.10, 0.07, 0.03
_REAL_GAIN = 0.95
_USUAL_TRIALS = 20
_RULES_SLACK = 2.0  # hand-written rules are this much further off than the ranker
_MOST_OWN_TRIALS, _MOST_RELATIVE_TRIALS = 300, 40
# How much a unit of each feature separates two candidates. The rest do not.
_WEIGHTS = {
    "upcast": 0.35, "unroll": 0.35, "upcast_axes": 0.3, "unroll_axes": 0.3, "odd_upcast": 0.25, "store_run": 0.35,
    "store_width": 0.5, "threads": 0.1, "thread_depth": 0.1, "padding": 3.0, "locals": 0.35, "group": 0.5,
    "tensor_core": 3.0, "swapped": 0.4, "store_lane_stride": 0.15, "reduce_loops": 0.3,
    "cache_ways": 0.4,
    "k_inner_ops": 0.8, "k_outer_ops": 0.1, "k_masked": 1.0, "k_itemsize": 2.0, "k_intensity": 0.1, "k_reduce": 0.1,
    **{f"{operand}_{name}": weight for operand in "ab" for name, weight in {
        "upcast": 0.35, "run_upcast": 0.25, "run_unroll": 0.25, "inner_stride": 0.08, "masked_tile": 0.15,
        "lane_stride": 0.15, "shared": 0.2,
    }.items()},
}  # fmt: skip
_COLUMNS = [features.INDEX[name] for name in _WEIGHTS]
_SCALES = np.array(list(_WEIGHTS.values()))


class Landscape:
    """A kernel's opt space with its features and prior, worked out once for each plan."""

    def __init__(self, anatomy: Anatomy, learned: bool = True) -> None:
        self.space, self.features = Space(anatomy), Features(anatomy)
        self.learned = learned and not anatomy.has_local
        self._known: dict[Plan, np.ndarray] = {}

    def rows(self, plans: Sequence[Plan]) -> np.ndarray:
        nests = [self.space.nest(plan) for plan in plans]
        return np.array([self.features.of(nest) for nest in nests if nest], np.float64).reshape(len(plans), -1)

    def describe(self, plans: Sequence[Plan]) -> tuple[np.ndarray, np.ndarray]:
        """Each plan's prior, and its position in the space where distances are taken."""
        if new := [plan for plan in plans if plan not in self._known]:
            rows = np.array([self.features.of_each(nest) for nest in map(self.space.nest, new) if nest], np.float64)
            each = prior.predict(rows.reshape(-1, len(features.NAMES)), self.space.anatomy.has_local, self.learned)
            guess = np.log(np.exp(each).reshape(len(new), -1) @ self.features.shares)
            self._known.update(zip(new, np.column_stack([guess, rows.mean(1)[:, _COLUMNS] * _SCALES])))
        known = np.array([self._known[plan] for plan in plans]).reshape(len(plans), 1 + len(_COLUMNS))
        return known[:, 0], known[:, 1:]

    def compile_seconds(self, plan: Plan) -> float:
        """Lowering costs in proportion to the code that upcasts and unrolls spell out."""
        anatomy, nest = self.space.anatomy, self.space.nest(plan)
        assert nest is not None
        inner = sum(access.in_reduce * (1 + 1.6 * any(access.masked)) for access in anatomy.accesses)
        outer = sum(not access.in_reduce for access in anatomy.accesses) + anatomy.outer_ops
        tiles = [each.product("UPCAST", "UNROLL") for each in self.features.nests(nest)]
        copies = 0.0015 * inner * sum(tiles) / len(tiles) + 0.0006 * outer * nest.product("UPCAST")
        return (
            0.11 + 0.01 * (anatomy.inner_ops + anatomy.outer_ops) + copies + 0.0009 * features.extra_work(anatomy, nest)
        )


@dataclass(frozen=True)
class History:
    """What has been measured of one kernel."""

    landscape: Landscape
    trials: Sequence[Trial]
    default_s: float
    same_target: bool = True

    def latest(self) -> list[Trial]:
        return list({trial.opts: trial for trial in self.trials}.values())

    def timed(self) -> list[tuple[float, Plan]]:
        """The ratio and plan of each timed trial, fastest first."""
        timed = (trial for trial in self.latest() if trial.outcome is Outcome.TIMED)
        pairs = ((trial.ratio, self.landscape.space.plan(trial.opts)) for trial in timed)
        return sorted((ratio, plan) for ratio, plan in pairs if plan is not None)

    def compile_scale(self) -> float:
        """How much longer its candidates have taken to compile than predicted: another CPU, or harder indexing."""
        plans = ((self.landscape.space.plan(trial.opts), trial.compile_s) for trial in self.trials)
        ratios = [took / self.landscape.compile_seconds(plan) for plan, took in plans if plan is not None and took]
        return statistics.fmean([1.0, *ratios])

    def trials_without_gain(self) -> int:
        best, streak = math.inf, 0
        for trial in self.trials:
            best, streak = (trial.ratio, 0) if trial.ratio < _REAL_GAIN * best else (best, streak + 1)
        return streak

    def log_time(self, ratio: float) -> float:
        return math.log(ratio * self.default_s / features.work(self.landscape.space.anatomy))


class CostModel:
    def __init__(self, own: History, relatives: Sequence[History] = (), pending: Sequence[Plan] = ()) -> None:
        """`pending` plans are about to be measured: they teach nothing yet, but leave less to learn near them."""
        self._landscape = own.landscape
        self._slack = 1.0 if own.landscape.learned else _RULES_SLACK
        points, errors, owners = [], [], []
        for owner, history in enumerate((own, *(each for each in relatives if each.same_target))):
            timed = history.timed()[: _MOST_RELATIVE_TRIALS if owner else _MOST_OWN_TRIALS]
            guess, position = history.landscape.describe([plan for _, plan in timed])
            points.append(position)
            errors.append(np.array([history.log_time(ratio) for ratio, _ in timed]) - guess)
            owners.append(np.full(len(timed), owner))
        error = np.concatenate(errors)
        self._points = np.concatenate([*points, own.landscape.describe(pending)[1]])
        self._owners = np.concatenate([*owners, np.zeros(len(pending))])
        covariance = self._covariance(self._points, self._owners)
        covariance += np.eye(len(covariance)) * ((_OWN * self._slack) ** 2 + _NOISE**2)
        # A candidate that is far slower than expected says little about its neighbours.
        surprise = np.maximum(0, error - np.median(error) - 0.5 * self._slack) if len(error) else error
        measured = slice(len(error))
        covariance[measured, measured] += np.diag(surprise**2)
        self._weights = np.linalg.solve(covariance[measured, measured], error)
        # Where the prior has been further off than usual, or closer, so will the next predictions be.
        self._doubt = math.sqrt((_USUAL_TRIALS + error @ self._weights) / (_USUAL_TRIALS + len(error)))
        self._inverse = np.linalg.inv(covariance)

    def predict(self, plans: Sequence[Plan]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of each plan's log time per operation."""
        guess, position = self._landscape.describe(plans)
        cross = self._covariance(position, np.zeros(len(plans)))
        total = _MACHINE**2 + (_KERNEL**2 + _SHARED**2 + _LOCAL**2 + _OWN**2) * self._slack**2
        variance = total - np.einsum("ij,ij->i", cross @ self._inverse, cross)
        return guess + cross[:, : len(self._weights)] @ self._weights, self._doubt * np.sqrt(np.maximum(variance, 1e-6))

    def _covariance(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        squares = (points**2).sum(1)[:, None] + (self._points**2).sum(1) - 2 * points @ self._points.T
        distance = np.sqrt(3 * np.maximum(squares, 0))
        near = (1 + distance) * np.exp(-distance)  # Matern 3/2
        same = owners[:, None] == self._owners
        return _MACHINE**2 + (_SHARED**2 * near + same * (_KERNEL**2 + _LOCAL**2 * near)) * self._slack**2
