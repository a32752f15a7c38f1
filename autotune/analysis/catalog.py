"""Choose records from the store, and export, import or prune them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from autotune import keys, tools, wire
from autotune.archive import Export, Item
from autotune.compiler import version
from autotune.compiler.devices import DeviceName
from autotune.errors import AutotuneError, FormatError, one_line
from autotune.fleet.submissions import Submissions
from autotune.store import Store
from autotune.types import Kernel, Record, Verdict

_RANK = {Verdict.UNSEARCHED: 0, Verdict.DEFAULT: 1, Verdict.TUNED: 2}


@dataclass(frozen=True)
class Filter:
    """A record must match all that is given."""

    target: str | None = None  # a device kind, or any part of a target's description
    workload: str | None = None  # a model's name, any part of a workload's name, or a submission's id
    kernel: str | None = None  # the start of a key
    older_than_s: float | None = None
    tinygrad: str | None = None  # a version, a whole build, or "other" for all but the installed build


def select(store: Store, wanted: Filter) -> tuple[list[Record], list[FormatError]]:
    """The matching records, heaviest first within each target, and the errors of any unreadable ones."""
    found = list(store.all_records())
    records = [each for each in found if isinstance(each, Record) and each.kernel.startswith(wanted.kernel or "")]
    if wanted.target is not None:
        # A kind goes first, so that AMD does not also mean an AMD CPU.
        kind, part = wanted.target.upper(), wanted.target.lower()
        is_kind = kind in version.device_kinds()
        records = [r for r in records if (r.target.device == kind if is_kind else part in str(r.target).lower())]
    if wanted.workload is not None:
        kernels = _kernels_of(store, wanted.workload)
        records = [record for record in records if record.kernel in kernels]
    if wanted.older_than_s is not None:
        cutoff = store.now() - wanted.older_than_s
        records = [record for record in records if record.created < cutoff]
    if wanted.tinygrad is not None:
        records = [record for record in records if _is_build(record.target.tinygrad, wanted.tinygrad)]
    records.sort(key=lambda record: (str(record.target), -record.default_s))
    return records, [each for each in found if isinstance(each, FormatError)]


def export(store: Store, records: Sequence[Record], with_trials: bool) -> Export:
    items, kernels = [], {}
    for record in records:
        pair = record.pair
        settled = {name.decode(): float(budget) for name, budget in store.redis.hgetall(keys.settled(pair)).items()}
        history = (tuple(store.trials(pair)), store.anatomy(pair), *store.progress([pair])) if with_trials else ()
        items.append(Item(record, settled, *history))  # type: ignore[arg-type]
        if data := store.redis.get(keys.kernel(record.kernel)):
            kernels[record.kernel] = Kernel(data)
    workloads = {name: tuple(sorted(used & kernels.keys())) for name, used in store.workloads().items()}
    return Export(tuple(items), tuple(kernels.values()), {name: used for name, used in workloads.items() if used})


def fill_tinygrad_cache(export: Export, device: DeviceName | None, beam: int) -> tuple[str, int]:
    """The cache's path and how many rows were written. It does not know targets, so only this device's go in."""
    if device is not None:
        os.environ["DEV"] = device.dev
    from autotune.compiler import launch, native_cache

    try:
        here = launch.open_device(str(device) if device else None)
    except Exception as error:
        raise AutotuneError(tools.explain_device_error(str(device) if device else None, one_line(error))) from None
    kernels = {kernel.key: kernel for kernel in export.kernels}
    records = (item.record for item in export.items)
    ours = [each for each in records if each.target.with_flags(()) == here.target and each.kernel in kernels]
    if not ours:
        raise AutotuneError(f"no record is for this machine's {here.target}; name another device with --device")
    # Nor does it know flags, so where two records differ only in those, the plainer one is written last.
    ours.sort(key=lambda record: -len(record.target.flags))
    return native_cache.PATH, sum(native_cache.put(here.name, kernels[each.kernel], each, beam) for each in ours)


def merge(store: Store, export: Export) -> Counter[str]:
    """How many records were added, replaced and kept. It is safe to repeat after a failure half-way."""
    counts = Counter(added=0, replaced=0, kept=0)
    store.put_kernels(export.kernels)
    for name, kernels in export.workloads.items():
        store.name_workload(name, kernels)
    for item in export.items:
        outcome = _merge_record(store, item.record)
        counts[outcome] += 1
        pair, pipeline = item.record.pair, store.redis.pipeline()
        for search, budget_s in item.settled.items():
            pipeline.hsetnx(keys.settled(pair), search, budget_s)
        # Ratios chain through one list's own references, so trials are taken only where there are none.
        if (
            item.trials
            and item.anatomy
            and item.progress
            and not store.redis.exists(keys.trials(pair), keys.lease(pair))
        ):
            pipeline.rpush(keys.trials(pair), *map(wire.pack, item.trials)).expire(
                keys.trials(pair), keys.TRIALS_KEPT_S
            )
            pipeline.set(keys.anatomy(pair), wire.pack(item.anatomy), ex=keys.TRIALS_KEPT_S)
            pipeline.set(keys.progress(pair), wire.pack(item.progress), ex=keys.TRIALS_KEPT_S)
            pipeline.zadd(keys.searched(item.record.target.device), {str(pair): item.record.created})
        pipeline.execute()
    return counts


def prune(store: Store, records: Sequence[Record]) -> None:
    """Remove these records with their trials, and the kernels that no record or open submission needs any more."""
    submissions = Submissions(store)
    ledgers = ((each, submissions.ledger(each.id)) for each in submissions.all())
    needed = {e.kernel for each, ledger in ledgers if not (ledger.done or ledger.cancelled) for e in each.entries}
    for record in records:
        pair = record.pair
        pipeline = store.redis.pipeline()
        pipeline.delete(*(name(pair) for name in (keys.trials, keys.anatomy, keys.progress, keys.settled, keys.asked)))
        pipeline.zrem(keys.searched(record.target.device), str(pair)).execute()
        if not store.delete_record(record) and pair.kernel not in needed:
            store.redis.delete(keys.kernel(pair.kernel))


def _merge_record(store: Store, record: Record) -> str:
    pair = record.pair
    while True:
        [(held, seen)] = store.records([pair])
        if wire.is_newer(seen) or (held and _merit(held) >= _merit(record)):
            return "kept"
        if store.replace_record(record, seen):
            return "replaced" if held else "added"


def _merit(record: Record) -> tuple[int, float]:
    """Two hosts' seconds cannot be compared, but each one's speed-up over the same default can."""
    return _RANK[record.verdict], record.default_s / record.tuned_s if record.tuned_s else 0.0


def _is_build(build: str, wanted: str) -> bool:
    if wanted == "other":
        return build != version.build()
    return build == wanted or build.startswith((f"{wanted}+", f"{wanted}."))


def _kernels_of(store: Store, workload: str) -> set[str]:
    if store.redis.exists(keys.submission(workload)):
        return {entry.kernel for entry in Submissions(store).get(workload).entries}
    known = store.workloads()
    names = [name for name in known if name.split()[:1] == [workload]] or [name for name in known if workload in name]
    if not names:
        raise AutotuneError(f"no workload matches {workload!r}; the store has: {'; '.join(sorted(known)) or 'none'}")
    return set().union(*(known[name] for name in names))
