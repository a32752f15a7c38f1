"""`autotune ranker fit`: learn each target's ranker from its trials, and store it if it helps unseen workloads."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from autotune.errors import AutotuneError, FormatError
from autotune.model.target import Target
from autotune.store import Store
from autotune.tune.cost import holding_out, rankers
from autotune.tune.cost.history import History
from autotune.tune.cost.holding_out import SearchedKernel
from autotune.tune.cost.rankers import Ranker
from autotune.tune.cost.scored_space import ScoredSpace

LEAST_KERNELS, LEAST_TRIALS = 5, 4  # new kernels, and timed trials of each
_MOST_KERNELS = 2000
_WAYS_TO_HOLD_OUT = {"workloads": holding_out.by_workload, "kinds of layer": holding_out.by_kind}  # the best first


@dataclass(frozen=True)
class Fit:
    target: str
    kernels: int
    trials: int
    stored: bool
    detail: str
    # On held-out kernels, the time of a search's first picks over that of the best trial. None if none was fitted.
    current: float | None = None
    fitted: float | None = None
    held_out: str = ""  # "workloads" or "kinds of layer"


def fit_all(store: Store, device: str | None) -> Iterator[Fit]:
    """Fit a ranker for each target of this kind of device, or with None for every target. It opens no device."""
    by_target = searched_kernels(store, device)
    return (_fit(store, target, kernels) for target, kernels in by_target.items())


def searched_kernels(store: Store, device: str | None) -> dict[Target, list[SearchedKernel]]:
    """For each target that has trials, its kernels that have enough of them to learn from."""
    workloads: defaultdict[str, set[str]] = defaultdict(set)
    for name, members in store.workloads().items():
        for member in members:
            workloads[member].add(name)
    by_target: defaultdict[Target, dict[int, SearchedKernel]] = defaultdict(dict)
    for device_kind in [device] if device else store.searched_devices():
        pairs = store.recently_searched(device_kind, _MOST_KERNELS)
        for pair, progress, structure in zip(pairs, store.progress(pairs), store.structures(pairs)):
            if progress and (default := progress.default) and structure:
                history = History(ScoredSpace(structure), (), default.default_s).with_trials(store.trials(pair))
                key, kind = rankers.short_key(pair.kernel), default.label.partition("+")[0]
                kernel = SearchedKernel(key, history, frozenset(workloads[pair.kernel]), kind, default.layer)
                by_target[default.target.with_flags(())].setdefault(key, kernel)
    if not by_target:
        raise AutotuneError(f"the store has no trials{f' from {device}' if device else ''}; tune some workloads first")
    return {
        target: [each for _, each in sorted(found.items()) if len(dict(each.history.timed)) >= LEAST_TRIALS]
        for target, found in by_target.items()
    }


def _fit(store: Store, target: Target, kernels: Sequence[SearchedKernel]) -> Fit:
    result = Fit(str(target), len(kernels), sum(len(each.table.times) for each in kernels), False, "")
    current = _stored_ranker(store, target)
    # The current ranker would look too good on the kernels that it was fitted on.
    new = [each for each in kernels if not (current and each.key in current.kernels)]
    if len(new) < LEAST_KERNELS:
        needs = f"{LEAST_KERNELS} new kernels with {LEAST_TRIALS} trials each"
        return replace(result, detail=f"it takes {needs}, and there are {len(new)}; tune more workloads first")
    for held_out, split in _WAYS_TO_HOLD_OUT.items():
        folds = split(new, kernels)
        if len(folds) > 1 and sum(len(fold.held_out) for fold in folds) >= LEAST_KERNELS:
            result = replace(result, held_out=held_out)
            break
    else:
        return replace(result, detail="its new kernels are too much alike to hold any out; tune another model first")

    comparison = holding_out.compare(folds, current)
    before, after = comparison.slowdowns
    result = replace(result, current=before, fitted=after)
    if not comparison.gains_clearly:
        return replace(result, detail="the new ranker is not clearly better, so the current one stays")
    if comparison.loses_a_fold:
        return replace(result, detail=f"the new ranker is worse on some {result.held_out}, so the current one stays")
    store.put_learned(target, "ranker", holding_out.fit(kernels).data)
    return replace(result, stored=True, detail="stored; workers use it from their next slice")


def _stored_ranker(store: Store, target: Target) -> Ranker | None:
    with contextlib.suppress(FormatError):  # workers leave a damaged one unused too
        return rankers.load(data) if (data := store.learned(target, "ranker")) else None
    return None
