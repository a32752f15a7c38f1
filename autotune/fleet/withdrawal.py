"""Take a record that failed the output check out of the store, so that its kernel is searched again."""

from __future__ import annotations

from dataclasses import replace

from autotune.fleet.lease import Lease
from autotune.search.trials import with_failure, with_leaders
from autotune.store import Store, readable
from autotune.types import Kernel, Progress, Record, Standing, Trial, Verdict, Withdrawal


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
    shared = {each.code for each in other.candidates} & {each.code for each in record.candidates} - {""}
    cannot_tell = not (other.plain.code and record.plain.code)
    return (
        is_relative and other.verdict is Verdict.TUNED and (bool(shared) or (cannot_tell and other.opts == record.opts))
    )


def reopened(progress: Progress, trials: list[Trial]) -> Progress:
    """The progress of a search whose winner is gone: any trial may be a finalist, and every strategy may go on."""
    standings = tuple(Standing(each.leader) for each in with_leaders(progress, trials).standings)
    return replace(progress, standings=standings, races_lost=0, promise={}, searched_s={})
