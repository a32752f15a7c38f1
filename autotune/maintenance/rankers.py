"""`autotune ranker fit`: learn each target's ranker from its trials, and store it if it beats the current one."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from autotune.cost import fitting, rankers
from autotune.cost.fitting import Table
from autotune.cost.history import History
from autotune.cost.scored_space import ScoredSpace
from autotune.errors import AutotuneError, FormatError
from autotune.store import Store
from autotune.types import Target

LEAST_KERNELS, LEAST_TRIALS = 5, 4  # new kernels, and timed trials of each
_MOST_KERNELS = 2000
_LEAST_GAIN = 1.01


@dataclass(frozen=True)
class Fit:
    target: str
    kernels: int
    trials: int
    stored: bool
    detail: str
    # On held-out kernels, the time of a ranker's first picks over that of the best trial. None if none was fitted.
    current: float | None = None
    fitted: float | None = None


def fit_all(store: Store, device: str | None) -> Iterator[Fit]:
    """Fit a ranker for each target of this kind of device, or with None for every target. It opens no device."""
    by_target: defaultdict[Target, dict[int, History]] = defaultdict(dict)
    for kind in [device] if device else store.searched_devices():
        pairs = store.recently_searched(kind, _MOST_KERNELS)
        for pair, progress, structure in zip(pairs, store.progress(pairs), store.structures(pairs)):
            if progress and (default := progress.default) and structure:
                history = History(ScoredSpace(structure), (), default.default_s).with_trials(store.trials(pair))
                by_target[default.target.with_flags(())].setdefault(int(pair.kernel[:15], 16), history)
    if not by_target:
        raise AutotuneError(f"the store has no trials{f' from {device}' if device else ''}; tune some workloads first")
    return (_fit(store, target, histories) for target, histories in by_target.items())


def _fit(store: Store, target: Target, histories: dict[int, History]) -> Fit:
    has_local = next(iter(histories.values())).scored.space.structure.has_local
    current = rankers.shipped(has_local)
    with contextlib.suppress(FormatError):  # workers leave it unused too
        current = rankers.load(data) if (data := store.learned(target, "ranker")) else current
    usable = {key: history for key, history in sorted(histories.items()) if len(dict(history.timed)) >= LEAST_TRIALS}
    tables = [Table.of(history) for history in usable.values()]
    result = Fit(str(target), len(tables), sum(len(each.times) for each in tables), False, "")

    # The current ranker would look too good on the kernels that it was fitted on.
    new = [at for at, key in enumerate(usable) if key not in current.kernels]
    if len(new) < LEAST_KERNELS:
        needs = f"{LEAST_KERNELS} new kernels with {LEAST_TRIALS} trials each"
        return replace(result, detail=f"it takes {needs}, and there are {len(new)}; tune more workloads first")
    start = fitting.blend_of_shipped(tables) if has_local else rankers.shipped(False)
    held_out = fitting.held_out_regrets(tables, start)
    before = math.exp(statistics.fmean(fitting.regret(current, tables[at]) for at in new))
    after = math.exp(statistics.fmean(held_out[at] for at in new))
    result = replace(result, current=before, fitted=after)
    if before / after < _LEAST_GAIN:
        return replace(result, detail="the current ranker is as good, and stays")
    store.put_learned(target, "ranker", replace(fitting.fit(tables, start), kernels=frozenset(usable)).data)
    return replace(result, stored=True, detail="stored; workers use it from their next slice")
