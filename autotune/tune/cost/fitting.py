"""Fit a ranker to trials with LightGBM, and say how well a ranker orders the trials of other kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

from autotune.errors import AutotuneError, one_line
from autotune.system import packages
from autotune.tune.cost import rankers
from autotune.tune.cost.history import History
from autotune.tune.cost.rankers import Ranker

TREES, DEPTH = 160, 6
FIRST_PICKS = 4  # a ranker is judged by what a search would have found after one to this many of its picks
FOLDS = 5
_SETTINGS = {
    "objective": "huber", "alpha": 0.3, "learning_rate": 0.1, "num_leaves": 32, "max_depth": DEPTH,
    "min_data_in_leaf": 6, "feature_fraction": 0.35, "bagging_fraction": 0.8, "bagging_freq": 1,
    "seed": 0, "deterministic": True, "num_threads": 1, "verbose": -1, "use_missing": False,
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Table:
    """One kernel's timed trials: their features, and the log of their seconds per operation."""

    rows: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, history: History) -> Table:
        timed = dict(history.timed)  # variants that gave one binary share one ratio, and count once
        return cls(history.scored.rows(list(timed.values())).mean(1), np.array(list(map(history.log_time, timed))))


def regret(predictions: np.ndarray, table: Table) -> float:
    """How far the best of the first picks by these predictions is from the best trial, in log time."""
    in_its_order = table.times[predictions.argsort()][:FIRST_PICKS]
    return float(np.minimum.accumulate(in_its_order).mean() - table.times.min())


def blend_of_shipped(tables: Sequence[Table]) -> Ranker:
    """The mix of the CPU's ranker and the GPU's that orders these trials best."""
    blends = [
        rankers.rules_alone(share)
        .with_trees_of(rankers.shipped(False), share)
        .with_trees_of(rankers.shipped(True), 1 - share)
        for share in (0.0, 0.25, 0.5, 0.75, 1.0)
    ]
    return min(
        blends, key=lambda blend: sum(np.var(each.times - blend(each.rows)) * len(each.times) for each in tables)
    )


def require_lightgbm() -> ModuleType:
    """Only fitting needs it. A ranker, once fitted, is plain arrays."""
    try:
        import lightgbm
    except ModuleNotFoundError:
        raise AutotuneError(packages.missing_extra("fitting a ranker", "lightgbm", "ranker")) from None
    except OSError as error:
        advice = "it needs OpenMP: install libgomp1, or libomp on macOS"
        raise AutotuneError(f"lightgbm is installed but does not load ({one_line(error)}); {advice}") from None
    return lightgbm


def fit(tables: Sequence[Table], start: Ranker) -> Ranker:
    """Add trees to the ranker `start` that correct its errors on these trials."""
    lightgbm = require_lightgbm()
    rows = np.concatenate([each.rows for each in tables])
    errors = np.concatenate([each.times for each in tables]) - start(rows)
    # The order of the fast candidates matters; how slow the slow ones are does not.
    weights = np.concatenate([0.25 + np.exp(each.times.min() - each.times) for each in tables])
    # All of a kernel's times share the noise of one default's. Fit that part, and take most of it out.
    owners = np.repeat(range(len(tables)), [len(each.times) for each in tables])
    left = errors - np.average(errors, weights=weights)
    for trees in (10, 25, 50, TREES):
        offsets = 0.8 * np.bincount(owners, weights * left) / np.bincount(owners, weights)
        booster = lightgbm.train(_SETTINGS, lightgbm.Dataset(rows, errors - offsets[owners], weight=weights), trees)
        left = errors - np.asarray(booster.predict(rows))
    return start.with_trees_of(_as_arrays([tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]))


def _as_arrays(trees: list[dict[str, Any]]) -> Ranker:
    nodes: list[list[float]] = []

    def add(node: dict[str, Any]) -> int:
        index = len(nodes)
        nodes.append([node.get("split_feature", 0), node.get("threshold", 0), index, index, node.get("leaf_value", 0)])
        if "left_child" in node:
            nodes[index][2:4] = add(node["left_child"]), add(node["right_child"])
        return index

    roots = np.array([add(tree) for tree in trees])
    feature, threshold, *children, value = np.array(nodes).T
    arrays = {"feature": feature.astype(int), "threshold": threshold, "children": np.ravel(children, "F").astype(int)}
    return replace(rankers.rules_alone(0.0), roots=roots, value=value, depth=DEPTH, **arrays)
