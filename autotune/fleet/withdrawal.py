"""Take a record that failed the output check out of the store, so that its kernel is searched again."""

from __future__ import annotations

from dataclasses import replace

from autotune.fleet.lease import Lease
from autotune.search.trials import with_failure, with_leaders
from autotune.store import Store, readable
from autotune.types import Kernel, Progress, Record, Trial, Verdict, Withdrawal


def withdraw(store: Store, lease: Lease, record: Record, expected: bytes, kernel: Kernel, failure: Trial) -> bool:
    """Withdraw a record, under its lease. Returns False if the stored record is no longer the `expected` bytes.

    The record is deleted last, so that after a crash half-way the next worker finds it and starts again.
    """
    [progress], trials = store.progress([record.pair]), store.trials(record.pair)
    if progress and trials:
        trials = with_failure(trials, failure)
        lease.rewrite(reopened(progress, trials), trials)
    for data in store.records_of([record.kernel])[0].records.values():
        if (other := readable(Record, data)) and _has_the_same_code(other, record):
            store.withdraw_record(Withdrawal(other, kernel, failure.detail), data)
    return store.withdraw_record(Withdrawal(record, kernel, failure.detail), expected)


def _has_the_same_code(other: Record, record: Record) -> bool:
    """Whether it is another tinygrad build's record of the same code, which the lookup would take next."""
    is_relative = other.target != record.target and other.target.family == record.target.family
    same = other.code == record.code if other.code and record.code else other.candidate == record.candidate
    same = same or (bool(record.recipe_code) and other.recipe_code == record.recipe_code)
    return is_relative and other.verdict is Verdict.TUNED and same


def reopened(progress: Progress, trials: list[Trial]) -> Progress:
    """The progress of a search whose winner is gone: any trial may be a finalist, and every strategy may go on."""
    return replace(
        with_leaders(progress, trials), judged=1.0, recipe_judged=1.0, races_lost=0, promise={}, searched_s={}
    )
