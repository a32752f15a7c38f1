"""Judge a new ranker on workloads or kinds of layer that it has not seen, in the way that a search would use it."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from autotune.tune.cost import fitting, rankers
from autotune.tune.cost.fitting import Table
from autotune.tune.cost.history import History
from autotune.tune.cost.model import CostModel
from autotune.tune.cost.rankers import Ranker
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.space import transfer

_LEAST_GAIN, _MOST_LOSS = math.log(1.01), math.log(1.02)
_MOST_JUDGED = 64  # in a fold. Each is compared with every other kernel, so a large store would take minutes


@dataclass(frozen=True, eq=False)
class SearchedKernel:
    key: int  # as in `Ranker.kernels`
    history: History
    workloads: frozenset[str]
    kind: str  # of layer, such as "matmul"
    layer: str

    @cached_property
    def table(self) -> Table:
        return Table.of(self.history)

    def is_sibling_of(self, other: SearchedKernel) -> bool:
        """Whether it is the same layer at another size, or nearly so."""
        return self.layer == other.layer != "" or transfer.is_twin(
            self.history.scored.features, other.history.scored.features
        )

    def history_with(self, ranker: Ranker | None) -> History:
        scored = ScoredSpace(self.history.scored.space.structure, ranker)
        return replace(self.history, scored=scored, taught_the_ranker=bool(ranker and self.key in ranker.kernels))


@dataclass(frozen=True)
class Fold:
    held_out: Sequence[SearchedKernel]
    rest: Sequence[SearchedKernel]  # with no sibling of those


@dataclass(frozen=True)
class Comparison:
    """For each fold, the regret of each held-out kernel: with the current ranker, and with one fitted on the rest."""

    current: Sequence[np.ndarray]
    fitted: Sequence[np.ndarray]

    @property
    def slowdowns(self) -> tuple[float, float]:
        """The time of the current ranker's first picks and of the fitted one's, over that of the best trial."""
        return math.exp(np.concatenate(self.current).mean()), math.exp(np.concatenate(self.fitted).mean())

    @property
    def gains_clearly(self) -> bool:
        """Whether the mean gain is still worth having with its standard error taken off."""
        gains = (np.concatenate(self.current) - np.concatenate(self.fitted)).tolist()
        return statistics.fmean(gains) - statistics.stdev(gains) / math.sqrt(len(gains)) >= _LEAST_GAIN

    @property
    def loses_a_fold(self) -> bool:
        return any(after.mean() - before.mean() > _MOST_LOSS for before, after in zip(self.current, self.fitted))


def fit(kernels: Sequence[SearchedKernel]) -> Ranker:
    tables, has_local = [each.table for each in kernels], kernels[0].history.scored.space.structure.has_local
    start = fitting.blend_of_shipped(tables) if has_local else rankers.shipped(False)
    return replace(fitting.fit(tables, start), kernels=frozenset(each.key for each in kernels))


def by_workload(judged: Sequence[SearchedKernel], everything: Sequence[SearchedKernel]) -> list[Fold]:
    """A kernel of several workloads is judged with the first of them."""
    folds = []
    for names in _dealt_out(min(each.workloads) for each in judged if each.workloads):
        held_out = [each for each in judged if each.workloads and min(each.workloads) in names]
        folds.append(_fold(held_out, (each for each in everything if not each.workloads & names)))
    return [fold for fold in folds if fold.rest]


def by_kind(judged: Sequence[SearchedKernel], everything: Sequence[SearchedKernel]) -> list[Fold]:
    folds = []
    for kinds in _dealt_out(each.kind for each in judged):
        held_out = [each for each in judged if each.kind in kinds]
        folds.append(_fold(held_out, (each for each in everything if each.kind not in kinds)))
    return [fold for fold in folds if fold.rest]


def compare(folds: Sequence[Fold], current: Ranker | None) -> Comparison:
    """`current` is None for a target that has only the shipped rankers."""
    return Comparison([_regrets(fold, current) for fold in folds], [_regrets(fold, fit(fold.rest)) for fold in folds])


def _dealt_out(names: Iterable[str]) -> list[set[str]]:
    hands = defaultdict(set)
    for at, name in enumerate(sorted(set(names))):
        hands[at % fitting.FOLDS].add(name)
    return list(hands.values())


def _fold(held_out: Sequence[SearchedKernel], others: Iterable[SearchedKernel]) -> Fold:
    held_out = held_out[:_MOST_JUDGED]
    return Fold(held_out, [other for other in others if not any(map(other.is_sibling_of, held_out))])


def _regrets(fold: Fold, ranker: Ranker | None) -> np.ndarray:
    """Order each kernel's trials as a search would that has timed only its default.

    A search learns from its relatives' trials whatever its ranker, so beating the current ranker alone is not enough.
    """
    known, found = [each.history_with(ranker) for each in fold.rest], []
    for kernel in fold.held_out:
        history = kernel.history_with(ranker)
        model = CostModel(history.with_trials(history.trials[:1]), history.nearest(known))
        found.append(fitting.regret(model.predict(list(dict(history.timed).values()))[0], kernel.table))
    return np.array(found)
