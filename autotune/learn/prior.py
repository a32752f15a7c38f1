"""A first guess at the log of a candidate's seconds per operation, before anything is measured on its target."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from importlib import resources

import numpy as np

from autotune.errors import FormatError
from autotune.learn import features

RANKER_FILE = "cpu_ranker.npz"


@dataclass(frozen=True)
class Forest:
    """Boosted trees as flat arrays, so that a worker needs only numpy to run what LightGBM fitted."""

    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    children: np.ndarray  # two for each node; a leaf points at itself
    value: np.ndarray
    depth: int

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        flat, starts = rows.ravel(), np.arange(len(rows))[:, None] * rows.shape[1]
        nodes = np.broadcast_to(self.roots, (len(rows), len(self.roots)))
        for _ in range(self.depth):
            nodes = self.children[2 * nodes + (flat[starts + self.feature[nodes]] > self.threshold[nodes])]
        return self.value[nodes].sum(axis=1)


@functools.cache
def shipped_ranker() -> Forest:
    with resources.files(__package__).joinpath(RANKER_FILE).open("rb") as file, np.load(file) as arrays:
        if arrays["feature_version"] != features.VERSION:
            raise FormatError(f"{RANKER_FILE} was fitted on other features; rebuild it with bench/ranker.py")
        parts = (arrays[name] for name in ("roots", "feature", "threshold", "children", "value"))
        return Forest(*parts, depth=int(arrays["depth"]))  # type: ignore[misc]


def predict(rows: np.ndarray, has_local: bool, learned: bool = True) -> np.ndarray:
    if has_local:
        return gpu_rules(rows)
    return cpu_rules(rows) + (shipped_ranker()(rows) if learned else 0)


def cpu_rules(rows: np.ndarray) -> np.ndarray:
    """clang vectorises along the output's contiguous axis. A sum then waits on its own last addition unless the tile
    holds several vectors, and on loads unless they are contiguous and reused, until the registers run out."""
    names = ("upcast", "tile", "loads_per_op", "padding", "store_width", "accumulators")
    upcast, tile, loads, padding, width, accumulators = (2 ** _column(rows, name) for name in names)
    spilling = np.maximum(0, accumulators - 12) / 60 + np.maximum(0, tile - 144) / 300
    cycles = np.maximum(0.25 / width, 1.5 / upcast) + 0.25 * loads + 0.5 / tile + 0.02 + np.minimum(spilling, 0.3)
    cycles += 0.2 * 2 ** _column(rows, "extra_per_op")
    cycles += 0.1 * np.clip(2 ** _column(rows, "cache_ways") - 10, 0, 2.5)
    return np.log(cycles * padding / 3e9)


def gpu_rules(rows: np.ndarray) -> np.ndarray:
    """Tensor cores, then enough threads in full warps, then few and coalesced loads, short of spilling."""
    upcast, tile, padding, items, local, group = (
        2 ** _column(rows, name) for name in ("upcast", "tile", "padding", "items", "locals", "group")
    )
    tensor_core = _column(rows, "tensor_core")
    traffic = sum(
        2 ** (_column(rows, f"{name}_loads") - 0.4 * _column(rows, f"{name}_shared"))
        * (1 + 0.5 * np.maximum(0, _column(rows, f"{name}_lane_stride") - np.minimum(2, _column(rows, f"{name}_run"))))
        for name in "ab"
    )
    cost = (0.15 + traffic / tile + 0.05 * 2 ** _column(rows, "extra_per_op")) * np.where(tensor_core, 1 / 16, 1)
    registers = upcast * np.where(tensor_core, 4, 1)
    cost *= (
        1 + np.maximum(0, registers / 64 - 1) + np.maximum(0, tile / 128 - 1) + group / 2 ** _column(rows, "k_reduce")
    )
    workgroup = local * group
    busy = np.minimum(1, items / 16384) * np.minimum(1, workgroup / 32) / (1 + np.abs(np.log2(workgroup / 128)) / 20)
    return np.log(cost * padding / busy / 5e12)


def _column(rows: np.ndarray, name: str) -> np.ndarray:
    return rows[:, features.INDEX[name]]
