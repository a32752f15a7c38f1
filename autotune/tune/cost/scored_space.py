"""A kernel's opt space, with what the rankers predict for each of its variants."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from autotune.model.structure import KernelStructure
from autotune.tune.cost import rankers
from autotune.tune.space import features, workgroups
from autotune.tune.space.features import Features
from autotune.tune.space.moves import LoopNest, Space, Variant

# How much a unit of each feature separates two candidates. The rest do not.
_WEIGHTS = {
    "upcast": 0.35, "unroll": 0.35, "upcast_axes": 0.3, "unroll_axes": 0.3, "odd_upcast": 0.25, "store_run": 0.35,
    "store_width": 0.5, "threads": 0.1, "thread_depth": 0.1, "padding": 3.0, "locals": 0.35, "group": 0.5,
    "tensor_core": 3.0, "swapped": 0.4, "store_lane_stride": 0.15, "reduce_loops": 0.3,
    "cache_ways": 0.4, "a_lines": 0.2, "b_lines": 0.2,
    "k_inner_ops": 0.8, "k_outer_ops": 0.1, "k_masked": 1.0, "k_itemsize": 2.0, "k_intensity": 0.1, "k_reduce": 0.1,
    **{f"{operand}_{name}": weight for operand in "ab" for name, weight in {
        "upcast": 0.35, "run_upcast": 0.25, "run_unroll": 0.25, "inner_stride": 0.08, "masked_tile": 0.15,
        "lane_stride": 0.15, "shared": 0.2,
    }.items()},
}  # fmt: skip
_COLUMNS = [rankers.INDEX[name] for name in _WEIGHTS]
_SCALES = np.array(list(_WEIGHTS.values()))
# Whose predictions `describe` gives: the target's own ranker or else the shipped one; the CPU's; and the shipped one.
OPINIONS = OWN, FOR_CPUS, SHIPPED = 0, 1, 2


class ScoredSpace:
    """A kernel's opt space with its features and priors, worked out once for each variant."""

    def __init__(self, structure: KernelStructure, ranker: rankers.Ranker | None = None) -> None:
        """With no ranker of the target's own, it takes the shipped one for its kind of device."""
        self.space, self.features, self.own_ranker = Space(structure), Features(structure), ranker
        # Having workgroups says little: OpenCL gives them to CPUs too. So there, the CPU's ranker is a second opinion.
        self.has_second_opinion = structure.has_local
        self._known: dict[Variant, np.ndarray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return cached_scored_space, (self.space.structure, self.own_ranker)

    def rows(self, variants: Sequence[Variant]) -> np.ndarray:
        """The rankers' columns, for each variant and each of the kernel's sums."""
        nests = (self.features.nests(nest) for nest in map(self.space.nest, variants) if nest)
        rows = [self._row(part, own) for each in nests for (_, part), own in zip(self.features.parts, each)]
        return np.array(rows, np.float64).reshape(len(variants), len(self.features.parts), len(rankers.NAMES))

    def describe(self, variants: Sequence[Variant]) -> tuple[np.ndarray, np.ndarray]:
        """For each variant, a prediction for each of the OPINIONS; and the features by which variants are compared."""
        if new := [variant for variant in variants if variant not in self._known]:
            rows = self.rows(new)
            shipped = self._guess(rankers.shipped(self.space.structure.has_local), rows)
            for_cpus = self._guess(rankers.shipped(False), rows) if self.has_second_opinion else shipped
            own = self._guess(self.own_ranker, rows) if self.own_ranker else shipped
            self._known.update(zip(new, np.column_stack([own, for_cpus, shipped, rows.mean(1)[:, _COLUMNS] * _SCALES])))
        count = len(OPINIONS)
        known = np.array([self._known[variant] for variant in variants]).reshape(len(variants), count + len(_COLUMNS))
        return known[:, :count], known[:, count:]

    def _guess(self, ranker: rankers.Ranker, rows: np.ndarray) -> np.ndarray:
        each = ranker(rows.reshape(-1, rows.shape[-1])).reshape(len(rows), -1)
        return np.log(np.exp(each) @ self.features.shares)

    def _row(self, part: features.OneSum, nest: LoopNest) -> list[float]:
        has_local = self.space.structure.has_local
        return part.of(nest) + (workgroups.of(part, nest) if has_local else [0.0] * len(workgroups.NAMES))

    def compile_seconds(self, variant: Variant) -> float:
        """Lowering costs in proportion to the code that upcasts and unrolls spell out."""
        structure, nest = self.space.structure, self.space.nest(variant)
        assert nest is not None
        inner = sum(access.in_reduce * (1 + 1.6 * any(access.masked)) for access in structure.accesses)
        outer = sum(not access.in_reduce for access in structure.accesses) + structure.outer_ops
        tiles = [each.product("UPCAST", "UNROLL") for each in self.features.nests(nest)]
        copies = 0.0015 * inner * sum(tiles) / len(tiles) + 0.0006 * outer * nest.product("UPCAST")
        return (
            0.11
            + 0.01 * (structure.inner_ops + structure.outer_ops)
            + copies
            + 0.0009 * features.extra_work(structure, nest)
        )


@functools.lru_cache(maxsize=48)
def cached_scored_space(structure: KernelStructure, ranker: rankers.Ranker | None) -> ScoredSpace:
    """A scored space remembers every variant that it has scored, so only a few are kept."""
    return ScoredSpace(structure, ranker)
