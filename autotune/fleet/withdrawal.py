"""Take a record that failed the output check out of the store, so that its kernel is searched again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from autotune.fleet.lease import Lease
from autotune.model.kernel import Kernel
from autotune.model.progress import Progress, Standing
from autotune.model.record import Record, Verdict, Withdrawal
from autotune.model.trial import Trial
from autotune.store import Store, readable
from autotune.tune.search.trials import with_failure, with_leaders


def withdraw(
    store: Store,
    lease: Lease,
    record: Record,
    expected: bytes,
    kernel: Kernel,
    failures: Sequence[Trial],
    left: Record | None = None,
) -> bool:
    """Withdraw a record, under its lease. Returns False if the stored record is no longer the `expected` bytes.

    What is `left` of it takes its place. The record is deleted after the rest, so that after a crash half-way the next
    worker finds it and starts again.
    """
    [progress], trials, reason = store.progress([record.pair]), store.trials(record.pair), failures[0].detail
    if progress and trials:
        trials = functools.reduce(with_failure, failures, trials)
        lease.rewrite(reopened(progress, trials), trials)
    for data in store.records_of([record.kernel])[0].records.values():
        if (other := readable(Record, data)) and _has_the_same_code(other, record):
            store.withdraw_record(Withdrawal(other, kernel, reason), data)
    if not store.withdraw_record(Withdrawal(record, kernel, reason), expected):
        return False
    if left:
        store.replace_record(left, b"", lease.token)
    return True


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
