"""`autotune store import`: merge an export into the store, and let nothing in that is known to be wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from autotune.compiler.codegen.miscompiles import known_failure
from autotune.db import wire
from autotune.db.batches import OnProgress, batches, ignore
from autotune.db.exports import Export, Item
from autotune.fleet.withdrawal import reopened
from autotune.model.kernel import Kernel
from autotune.model.record import Record, Verdict, Withdrawal
from autotune.model.trial import Outcome, Trial
from autotune.store import Store
from autotune.tune.search.trials import leader, with_failure

_RANK = {Verdict.UNSEARCHED: 0, Verdict.DEFAULT: 1, Verdict.TUNED: 2}


@dataclass
class Merged:
    counts: Counter[str] = field(default_factory=lambda: Counter(added=0, replaced=0, kept=0))
    refused: list[Withdrawal] = field(default_factory=list)
    failed_trials: int = 0  # taken as wrong, where the file has a time for them


def merge(store: Store, export: Export, on_progress: OnProgress = ignore) -> Merged:
    """Merge an export into the store. It is safe to repeat after a failure half-way."""
    merged, withdrawn = Merged(), _Withdrawn(store.withdrawals())
    store.put_kernels(export.kernels)
    for name, used in export.workloads.items():
        store.name_workload(name, used)
    kernels = {kernel.key: kernel for kernel in export.kernels}
    for batch in batches(export.items, on_progress):
        lacking = [item.record.kernel for item in batch if item.record.kernel not in kernels]
        kernels |= dict(zip(lacking, store.kernels_or_empty(lacking)))
        taken = []
        for item in batch:
            record, kernel = item.record, kernels[item.record.kernel]
            if failure := withdrawn.failure(record) or known_failure(kernel, record.plain.candidate, record.target):
                merged.counts["refused"] += 1
                merged.refused.append(Withdrawal(record, kernel, failure.detail))
            else:
                taken.append(item)
            merged.failed_trials += _merge_trials(store, item, kernel, failure)
        added = store.add_records([item.record for item in taken])
        merged.counts["added"] += sum(added)
        rivals = [item.record for item, is_added in zip(taken, added) if not is_added]
        for record, stored in zip(rivals, store.records([record.pair for record in rivals])):
            merged.counts[_merge_record(store, record, kernels[record.kernel], *stored)] += 1
        store.settle(((item.record.pair, *mark) for item in taken for mark in item.settled.items()), overwrite=False)
    return merged


class _Withdrawn:
    def __init__(self, withdrawals: Iterable[Withdrawal]) -> None:
        self._all = {(each.record.pair, each.record.best): each for each in withdrawals}

    def failure(self, record: Record) -> Trial | None:
        earlier = self._all.get((record.pair, record.best)) if self._all else None
        if earlier and record.verdict is Verdict.TUNED and (record.is_outdated or record == earlier.record):
            detail = f"it was withdrawn from this store: {earlier.reason}"
            return Trial.of(record.best, Outcome.WRONG, detail=detail)
        return None


def _merge_record(store: Store, record: Record, kernel: Kernel, held: Record | None, seen: bytes) -> str:
    while True:
        failure = known_failure(kernel, held.plain.candidate, held.target) if held else None
        if held and failure:
            # Its trials are left to the next worker, which holds the lease and drops a leader that miscompiles.
            if store.withdraw_record(Withdrawal(held, kernel, failure.detail), seen):
                _merge_record(store, record, kernel, None, b"")
                return "replaced"
        elif wire.is_newer(Record, seen) or (held and _merit(held) >= _merit(record)):
            return "kept"
        elif store.replace_record(record, seen):
            return "replaced" if held else "added"
        [(held, seen)] = store.records([record.pair])


def _merit(record: Record) -> tuple[int, int, float]:
    """Orders two records of one kernel. A later check counts for more than speed, since a kernel that skips work is
    fast.

    Two hosts' seconds cannot be compared, but each one's speed-up over the same default can.
    """
    check = record.check if record.verdict is Verdict.TUNED else 0
    return _RANK[record.verdict], check, record.default_s / record.tuned_s if record.tuned_s else 0.0


def _merge_trials(store: Store, item: Item, kernel: Kernel, record_failure: Trial | None) -> int:
    """Take the item's trials if the store has none. Returns how many of them had to be marked as wrong."""
    pair, target, progress = item.record.pair, item.record.target, item.progress
    # Ratios chain through one list's own references, so trials are taken only where there are none.
    if not (item.trials and item.structure and progress) or store.has_history(pair):
        return 0
    trials = list(item.trials)
    failures = [known_failure(kernel, each.candidate, target) for each in trials[1:] if each.outcome is Outcome.TIMED]
    for failure in filter(None, [record_failure, *failures]):
        trials = with_failure(trials, failure)
    if record_failure or leader(trials) != leader(item.trials):
        progress = reopened(progress, trials)
    store.start_history(item.record, trials, item.structure, progress)
    return sum(before.outcome is not after.outcome for before, after in zip(item.trials, trials))
