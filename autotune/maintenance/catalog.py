"""Choose records from the store, and export them."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from autotune.compiler import version
from autotune.compiler.device.devices import DeviceName
from autotune.db import wire, workload_names
from autotune.db.batches import OnProgress, batches, ignore
from autotune.db.exports import Export, Item
from autotune.errors import AutotuneError, FormatError, one_line
from autotune.model.kernel import Kernel
from autotune.model.record import Record, Withdrawal
from autotune.serve import picking
from autotune.store import KernelRecords, Store
from autotune.system import tools

if TYPE_CHECKING:
    from autotune.fleet.submissions import Submissions


@dataclass(frozen=True)
class Filter:
    """A record must match all that is given."""

    target: str | None = None  # a device kind, or any part of a target's description
    workload: str | None = None  # a script, a model, part of a workload's name, or a submission's id
    kernel: str | None = None  # the start of a key
    made_before: float | None = None  # on the server's clock
    tinygrad: str | None = None  # a version, a whole build, or "other" for all but the installed build


def select(store: Store, wanted: Filter, on_progress: OnProgress = ignore) -> tuple[list[Record], list[FormatError]]:
    """The matching records, heaviest first within each target, and the errors of any unreadable ones."""
    found = list(store.all_records(wanted.kernel or "", on_progress))
    records = [each for each in found if isinstance(each, Record)]
    workloads = None if wanted.workload is None else workloads_of(store, wanted.workload)
    return _matching(records, wanted, workloads), [each for each in found if isinstance(each, FormatError)]


def select_exported(exported: Export, wanted: Filter) -> list[Record]:
    records = [item.record for item in exported.items if item.record.kernel.startswith(wanted.kernel or "")]
    workloads = None if wanted.workload is None else _named(exported.workloads, wanted.workload, "the file")
    return _matching(records, wanted, workloads)


def _matching(records: list[Record], wanted: Filter, workloads: Mapping[str, set[str]] | None) -> list[Record]:
    if wanted.target is not None:
        # A kind goes first, so that AMD does not also mean an AMD CPU.
        kind, part = wanted.target.upper(), wanted.target.lower()
        is_kind = kind in version.device_kinds()
        records = [r for r in records if (r.target.device == kind if is_kind else part in str(r.target).lower())]
    if workloads is not None:
        kernels = set[str]().union(*workloads.values())
        records = [record for record in records if record.kernel in kernels]
    if wanted.made_before is not None:
        records = [record for record in records if record.created < wanted.made_before]
    if wanted.tinygrad is not None:
        records = [record for record in records if _is_build(record.target.tinygrad, wanted.tinygrad)]
    records.sort(key=lambda record: (str(record.target), record.target.key, -record.default_s))
    return records


def export(
    store: Store,
    records: Sequence[Record],
    with_trials: bool,
    on_progress: OnProgress = ignore,
    workload: str | None = None,
) -> Export:
    """With a `workload`, the export names only what that selects, whoever else uses the kernels."""
    items, kernels = [], dict[str, Kernel]()
    for batch in batches(records, on_progress):
        pairs = [record.pair for record in batch]
        for record, pair, settled in zip(batch, pairs, store.all_settled(pairs)):
            history = (tuple(store.trials(pair)), store.structure(pair), *store.progress([pair])) if with_trials else ()
            items.append(Item(record, settled, *history))  # type: ignore[arg-type]
        new = list({record.kernel: None for record in batch if record.kernel not in kernels})
        kernels |= {kernel.key: kernel for kernel in store.kernels_or_empty(new) if kernel.data}
    named = store.workloads() if workload is None else workloads_of(store, workload)
    workloads = {name: tuple(sorted(used & kernels.keys())) for name, used in named.items()}
    return Export(tuple(items), tuple(kernels.values()), {name: used for name, used in workloads.items() if used})


def fill_tinygrad_cache(
    export: Export, device: DeviceName | None, beam: int
) -> tuple[str, int, list[Withdrawal], Counter[str]]:
    """The cache's path, how many records were written, those that are wrong, and how many need the hook, by reason.

    The cache does not know targets, so only this device's records go in.
    """
    if device is not None:
        os.environ["DEV"] = device.dev
    version.require_supported()
    from autotune.compiler.device import launch
    from autotune.compiler.device.place import Place
    from autotune.compiler.kernel import flags
    from autotune.compiler.runtime import native_cache
    from autotune.compiler.runtime.builder import Builder
    from autotune.serve.checking import Checker
    from autotune.serve.hook import choose

    try:
        here = launch.open_device(str(device) if device else None)
    except Exception as error:
        raise AutotuneError(tools.explain_device_error(str(device) if device else None, one_line(error))) from None
    kernels, held = {kernel.key: kernel for kernel in export.kernels}, defaultdict[str, dict[str, bytes]](dict)
    for record in (item.record for item in export.items if item.record.kernel in kernels):
        if not record.is_untimed:
            held[record.kernel][record.target.key] = wire.pack(replace(record, candidates=(record.plain,)))
    unsafe = Counter[str]()
    # Nor does it know flags, so where two records differ only in those, the plainer one is written last.
    uses = sorted(
        {(item.record.kernel, item.record.target.flags) for item in export.items}, key=lambda use: -len(use[1])
    )
    written, refused, has_any, checker = 0, [], False, Checker(say=lambda news: None)
    for key, where in ((key, here.target.with_flags(its)) for key, its in uses if key in kernels):
        records, answer = picking.pick(key, where, KernelRecords(held[key], True))
        has_any = has_any or bool(records)
        with flags.applied(where.flags):
            if (builder := Builder.of(kernels[key], where, Place.of(here.name))).members:
                continue  # stock tinygrad has no groups
            choice = choose(builder, answer, checker)
        for record in records:
            if choice.offer in picking.offers_of(record, where):
                is_written, fault = native_cache.put_if_safe(here.name, kernels[key], where, record.opts, beam)
                written += is_written
                unsafe.update([fault] if fault else [])
                break
            refused += [Withdrawal(record, kernels[key], each.detail or str(each)) for each in choice.rejections]
    checker.close()
    if not has_any:
        raise AutotuneError(f"no record is for this machine's {here.target}; name another device with --device")
    return native_cache.PATH, written, refused, unsafe


def _submissions(store: Store) -> Submissions:
    from autotune.fleet.submissions import Submissions  # it loads redis-py, which listing a file does not need

    return Submissions(store)


def _is_build(build: str, wanted: str) -> bool:
    if wanted == "other":
        return build != version.build()
    return build == wanted or build.startswith((f"{wanted}+", f"{wanted}."))


def workloads_of(store: Store, text: str) -> dict[str, set[str]]:
    """The workloads that a `--workload` selects, each with its kernels. A submission may outlast its name's entry."""
    if (submissions := _submissions(store)).exists(text):
        submission = submissions.get(text)
        return {submission.name: {entry.kernel for entry in submission.entries}}
    known, unlisted = store.workloads(), defaultdict[str, set[str]](set)
    for each in submissions.all():
        if not (each.name in known or each.retune or each.insists):
            unlisted[each.name].update(entry.kernel for entry in each.entries)
    return _named(known | unlisted, text, "the store")


def _named(known: Mapping[str, Collection[str]], text: str, where: str) -> dict[str, set[str]]:
    names = workload_names.selected(known, text)
    if not names and (script := workload_names.script_in(text)):
        names = workload_names.selected(known, script)
    if not names:
        raise AutotuneError(f"no workload matches {text!r}; {where} has: {'; '.join(sorted(known)) or 'none'}")
    return {name: set(known[name]) for name in names}
