"""A ranker predicts a candidate's time, as log seconds per operation, before any trial of its kernel."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from autotune.errors import FormatError, one_line
from autotune.tune.space import features, workgroups

NAMES = (*features.NAMES, *workgroups.NAMES)  # a ranker's columns. The second part is zero on a CPU
INDEX = {name: index for index, name in enumerate(NAMES)}
FORMAT = (1, features.VERSION, workgroups.VERSION)
SHIPPED_FILES = {False: "cpu_ranker.safetensors", True: "card_ranker.safetensors"}  # by whether it has workgroups
MOST_BYTES, _MOST_TREES, _MOST_DEPTH = 8 << 20, 2000, 12
_ARRAYS = {"roots": np.int32, "feature": np.int16, "threshold": np.float64, "children": np.int32, "value": np.float32}


@dataclass(frozen=True, eq=False)
class Ranker:
    """A blend of the two sets of rules below, plus boosted trees as flat arrays, which need only numpy to run."""

    cpu_share: float  # the weight of the CPU's rules; the GPU's get the rest
    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    children: np.ndarray  # two for each node; a leaf points at itself
    value: np.ndarray
    depth: int
    kernels: frozenset[int] = frozenset()  # the `short_key` of each kernel of the fleet that it was fitted on

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        flat, starts = rows.ravel(), np.arange(len(rows))[:, None] * rows.shape[1]
        nodes = np.broadcast_to(self.roots, (len(rows), len(self.roots)))
        for _ in range(self.depth):
            nodes = self.children[2 * nodes + (flat[starts + self.feature[nodes]] > self.threshold[nodes])]
        guess = self.value[nodes].sum(axis=1)
        for share, rules in ((self.cpu_share, cpu_rules), (1 - self.cpu_share, gpu_rules)):
            guess = guess + (share * rules(rows) if share else 0)
        return guess

    def with_trees_of(self, other: Ranker, weight: float = 1.0) -> Ranker:
        joined = {
            "roots": other.roots + len(self.value),
            "feature": other.feature,
            "threshold": other.threshold,
            "children": other.children + len(self.value),
            "value": other.value * weight,
        }
        arrays: dict[str, Any] = {name: np.concatenate([getattr(self, name), part]) for name, part in joined.items()}
        return replace(self, depth=max(self.depth, other.depth), **arrays) if weight else self

    @functools.cached_property
    def data(self) -> bytes:
        arrays = {name: getattr(self, name).astype(dtype) for name, dtype in _ARRAYS.items()}
        numbers = {"format": FORMAT, "cpu_share": [float(self.cpu_share)], "depth": [self.depth]}
        arrays["kernels"] = np.array(sorted(self.kernels), np.int64)
        return safetensors.numpy.save(arrays | {name: np.array(each) for name, each in numbers.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self.data,)  # so that another process builds it once, and finds it in the cache after that


def short_key(kernel: str) -> int:
    """The start of a kernel's key, as a number."""
    return int(kernel[:15], 16)


@functools.cache
def rules_alone(cpu_share: float) -> Ranker:
    nothing = np.zeros(0, int)
    return Ranker(cpu_share, nothing, nothing, np.zeros(0), nothing, np.zeros(0), 0)


@functools.cache
def shipped(has_local: bool) -> Ranker:
    return load(resources.files(__package__).joinpath(SHIPPED_FILES[has_local]).read_bytes())


@functools.lru_cache(maxsize=8)
def load(data: bytes) -> Ranker:
    """Read a stored ranker. It may come from Redis, so every index in it is checked."""
    try:
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is over {MOST_BYTES >> 20} MB")
        found = safetensors.numpy.load(data)
        if tuple(found["format"]) != FORMAT:
            raise FormatError("a stored ranker is of a later format than this autotune reads; upgrade it")
        arrays: dict[str, Any] = {
            name: found[name].ravel().astype(int if np.issubdtype(dtype, np.integer) else float)
            for name, dtype in _ARRAYS.items()
        }
        kernels = frozenset(found["kernels"].ravel().tolist())
        ranker = Ranker(found["cpu_share"].item(), depth=int(found["depth"].item()), kernels=kernels, **arrays)
        if not _is_sound(ranker):
            raise ValueError("its trees do not fit together")
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"a stored ranker is damaged: {one_line(error)}") from None
    return ranker


def _is_sound(ranker: Ranker) -> bool:
    nodes = len(ranker.value)
    indices = ((ranker.roots, nodes), (ranker.children, nodes), (ranker.feature, len(NAMES)))
    return (
        len(ranker.feature) == len(ranker.threshold) == len(ranker.children) / 2 == nodes
        and all(((array >= 0) & (array < limit)).all() for array, limit in indices)
        and bool((np.abs(ranker.value) < 100).all())
        and 0 <= ranker.cpu_share <= 1
        and 0 <= ranker.depth <= _MOST_DEPTH
        and len(ranker.roots) <= _MOST_TREES
    )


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
    """A GPU's parts work at the same time, so the slowest counts the most. Registers past the limit spill."""
    cycles = np.sqrt(sum(4 ** _column(rows, name) for name in workgroups.CYCLES))
    spilling = 1 + np.maximum(0, 2 ** _column(rows, "registers") - 200) / 50
    return np.log(cycles * spilling / 1.7e9 / 2 ** _column(rows, "k_work"))


def _column(rows: np.ndarray, name: str) -> np.ndarray:
    return rows[:, INDEX[name]]
