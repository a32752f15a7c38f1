"""Where each kernel of a submission stands on one target: the one read behind both planning and reports."""

from __future__ import annotations

from dataclasses import dataclass

from autotune import keys
from autotune.store import Store
from autotune.types import Entry, Pair, Progress, Record, Submission, Target


@dataclass(frozen=True)
class Standing:
    index: int
    entry: Entry
    pair: Pair
    progress: Progress | None  # None until its default is timed for this submission
    record: Record | None
    record_bytes: bytes
    settled: bool  # a finished submission gave it this search with at least this budget
    leased: bool

    @property
    def timing(self) -> Record | None:
        """The record, or until there is one, the default's time."""
        return self.record or (self.progress.default if self.progress else None)

    @property
    def model_seconds(self) -> float:
        """What it adds to the model's time, counting a finalist that is not verified yet."""
        times = [self.record.tuned_s] if self.record else []
        if self.progress and self.progress.default:
            times.append(self.progress.default.default_s * self.progress.leader)
        return self.entry.calls * min(times, default=0.0)


def current(progress: Progress | None, submission: Submission) -> Progress | None:
    """A new submission tries a failed kernel again, and a forced one starts every kernel afresh."""
    outdated = progress and progress.started < submission.created and (submission.force or progress.failure)
    return None if outdated else progress


def read(store: Store, submission: Submission, hardware: Target) -> list[Standing]:
    targets = {flags: hardware.with_flags(flags).key for flags in {entry.flags for entry in submission.entries}}
    pairs = [Pair(entry.kernel, targets[entry.flags]) for entry in submission.entries]
    # Leases first: a slice saves its progress before it lets go, so none can end unseen between the two reads.
    pipeline = store.redis.pipeline(transaction=False).mget(map(keys.lease, pairs))
    for pair in pairs:
        pipeline.hget(keys.settled(pair), submission.search.key)
    leases, *budgets = pipeline.execute()
    rows = zip(submission.entries, pairs, store.progress(pairs), store.records(pairs), budgets, leases)
    return [
        Standing(
            index,
            entry,
            pair,
            current(progress, submission),
            record,
            record_bytes,
            settled=record is not None and not submission.force and float(budget or 0) >= submission.budget_s,
            leased=lease is not None,
        )
        for index, (entry, pair, progress, (record, record_bytes), budget, lease) in enumerate(rows)
    ]
