"""`autotune retune`: queue the stored kernels again, for the targets that lack them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from autotune.db.workload_names import RETUNE_OF
from autotune.fleet import presence
from autotune.maintenance import catalog
from autotune.model.kernel import Flags
from autotune.model.record import Pair, Record
from autotune.model.submission import Terms
from autotune.model.workload import Entry, Workload
from autotune.producer import enqueue
from autotune.store import Store

_MOST_KERNELS = 200  # of one submission, since a planner reads the state of all of them for each slice


def queue(
    store: Store, records: Sequence[Record], device: str | None, terms: Terms, workload: str | None = None
) -> list[str]:
    """Make a submission for each workload that these records belong to, and return their ids.

    A kernel that every live target has is left out. With no live target, all are queued for whichever comes.
    """
    latest: dict[tuple[str, Flags], Entry] = {}
    for each in sorted(records, key=lambda record: record.created):
        latest[each.kernel, each.target.flags] = each.entry
    live = [target for target in presence.live_targets(store) if device in (None, target.device)]
    lacking: set[Entry] = set()
    for target in live:
        held = store.records([Pair.of(entry, target) for entry in latest.values()])
        lacking.update(entry for entry, (record, _) in zip(latest.values(), held) if record is None)
    named = store.workloads() if workload is None else catalog.workloads_of(store, workload)
    names = {kernel: name.removeprefix(RETUNE_OF) for name, kernels in sorted(named.items()) for kernel in kernels}
    groups = defaultdict(list)
    for entry in latest.values():
        if not live or entry in lacking:
            groups[names.get(entry.kernel, "other kernels")].append(entry)
    return [
        enqueue(store, Workload(RETUNE_OF + name, tuple(entries[at : at + _MOST_KERNELS]), ()), device, terms)
        for name, entries in sorted(groups.items())
        for at in range(0, len(entries), _MOST_KERNELS)
    ]
