"""One stored kernel as a workload, found by the id that a report shows."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from autotune.errors import AutotuneError, UsageError
from autotune.fleet.submissions import Submissions
from autotune.model.kernel import short_id
from autotune.model.record import Record
from autotune.model.workload import Entry, Workload
from autotune.store import Store

_MOST_NAMED = 5


def as_key_start(text: str) -> str:
    """An id as the start of a kernel's key."""
    if not re.fullmatch("[0-9a-f]{1,64}", start := text.strip().lower()):
        raise UsageError(f"{text[:70]!r} is not a kernel's id; a report and `autotune store ls` show them")
    return start


def only_one(start: str, entries: Iterable[Entry]) -> list[Entry]:
    """Those of the kernel whose key has this start. Raises UsageError if several kernels' keys do."""
    found = [entry for entry in entries if entry.kernel.startswith(start)]
    if len(kernels := {entry.kernel: entry for entry in found}) > 1:
        named = [f"{key[: max(12, len(start) + 4)]} ({each.label} {each.shape})" for key, each in kernels.items()]
        raise UsageError(f"{len(named)} kernels start with {start}, such as {', '.join(sorted(named)[:_MOST_NAMED])}")
    return found


def workload(store: Store, kernel_id: str) -> Workload:
    """The kernel as its latest submission used it, or else its latest record. Each set of flags gets an entry."""
    start = as_key_start(kernel_id)
    records = sorted((each for each in store.all_records(start) if isinstance(each, Record)), key=lambda r: r.created)
    submitted = [entry for submission in Submissions(store).all() for entry in submission.entries]
    if not (found := only_one(start, [*(record.entry for record in records), *submitted])):
        raise AutotuneError(f"no stored kernel has the id {start}; `autotune store ls` lists them")
    key, latest = found[0].kernel, {entry.flags: replace(entry, startup=False) for entry in found}
    if not (kernel := store.kernel_or_empty(key)).data:
        raise AutotuneError(f"kernel {short_id(key)} is no longer in the store; tune its workload again")
    return Workload(f"kernel {short_id(key)}", tuple(latest.values()), (kernel,))
