"""Remove wrong opts from this machine's copies of the store: the lookup's local copy, and tinygrad's beam cache."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Sequence

from autotune.compiler.codegen import miscompiles
from autotune.compiler.codegen.miscompiles import known_failure
from autotune.errors import AutotuneError, FormatError, one_line
from autotune.model.candidate import Candidate
from autotune.model.record import Record
from autotune.serve import local_copy
from autotune.store import Store


def remove_wrong(store: Store, records: Sequence[Record]) -> int:
    """Returns how many rows left tinygrad's cache.

    Wrong is whatever any machine has withdrawn from the store, and whatever is known to miscompile among these
    records and their trials. Trials count because one of them may have held the record when the cache was filled.
    """
    withdrawals = store.withdrawals()
    held = store.records([each.record.pair for each in withdrawals])
    # Opts that have earned the record again have passed the current check.
    wrong = [
        w for w, (now, _) in zip(withdrawals, held) if not now or now.winners != w.record.winners or now.is_outdated
    ]
    for each in wrong:
        local_copy.forget(each.record)
    suspects = [
        (record, opts)
        for record in (*records, *(each.record for each in wrong))
        for opts in {record.opts, *(trial.opts for trial in store.trials(record.pair))}
        if miscompiles.suspect(opts)
    ]
    if not (wrong or suspects):
        return 0
    from autotune.compiler.runtime import native_cache

    try:
        rows, removed = native_cache.Rows(), 0
        for each in wrong:
            with contextlib.suppress(FormatError):  # this tinygrad cannot build the kernel, so it has no row for it
                removed += rows.remove(each.kernel, each.record.target, each.record.opts)
        for record, opts in suspects:
            if rows.may_hold(record.target, opts):
                kernel = store.kernel_or_empty(record.kernel)
                if known_failure(kernel, Candidate(opts), record.target):
                    removed += rows.remove(kernel, record.target, opts)
    except sqlite3.Error as error:
        raise AutotuneError(
            f"cannot clear wrong rows from tinygrad's cache ({one_line(error)}); delete {native_cache.PATH}"
        ) from None
    return removed
