"""`autotune store prune`: work out what may go, and then remove it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.db import workload_names
from autotune.errors import UsageError
from autotune.fleet.submissions import Submissions
from autotune.maintenance import catalog
from autotune.maintenance.catalog import Filter
from autotune.model.record import Record
from autotune.model.submission import Submission
from autotune.store import Store


@dataclass(frozen=True)
class Plan:
    records: Sequence[Record]
    kept: Sequence[Record] = ()  # they match every filter, but another workload uses them
    names: frozenset[str] = frozenset()  # those that were asked for, and go
    submissions: Sequence[Submission] = ()  # those that go, or lose their name if they are still open


def plan(store: Store, wanted: Filter, matching: Sequence[Record]) -> Plan:
    """`matching` are the records that `wanted` selects."""
    if wanted.workload is None:
        return Plan(matching)
    submissions, workloads = Submissions(store), store.workloads()
    listed, chosen = submissions.all(), catalog.workloads_of(store, wanted.workload)
    if by_id := [each for each in listed if each.id == wanted.workload]:
        # Submissions of other kernels may share its name, as those of a program's misses do.
        ours = [each for each in listed if (each.name, _kernels(each)) == (by_id[0].name, _kernels(by_id[0]))]
        is_shared = len(ours) < sum(each.name in chosen for each in listed)
        names = {name for name, its in chosen.items() if workloads.get(name, its) <= its and not is_shared}
    else:
        if len(chosen) > 1 and not workload_names.selected(chosen, wanted.workload):
            raise UsageError(f"names hold no folder or command, so prune one of these: {'; '.join(sorted(chosen))}")
        retunes = workload_names.selected([each.name for each in listed if each.retune], wanted.workload)
        retunes = {name for name in retunes if name.removeprefix(workload_names.RETUNE_OF) not in workloads}
        ours = [each for each in listed if _workload_of(each) in chosen or each.name in retunes]
        names = set(chosen)
    used = {kernel for name in workloads.keys() - chosen.keys() for kernel in workloads[name]}
    our_ids = {each.id for each in ours}
    for other in listed:
        if other.id not in our_ids and other.name in chosen:
            used |= _kernels(other)
    records, kept = ([each for each in matching if (each.kernel in used) is shared] for shared in (False, True))
    if wanted != Filter(workload=wanted.workload):
        # A name stays while it has a record that the other filters leave alone.
        its_records = catalog.select(store, Filter(workload=wanted.workload))[0]
        matched = {each.pair for each in matching}
        spared, hit = {each.kernel for each in its_records if each.pair not in matched}, {k for k, _ in matched}
        names = {name for name in names if chosen[name] & hit and not chosen[name] & spared}
        ours = [each for each in ours if _workload_of(each) in names]
    return Plan(records, kept, frozenset(names), ours)


def carry_out(store: Store, planned: Plan) -> set[str]:
    """Also removes the records' trials, and the kernels and names that nothing needs any more.

    Returns every name that went.
    """
    submissions = Submissions(store)
    still_open = {each.id: each for each, _ in submissions.unfinished()}
    needed = {kernel for each in still_open.values() for kernel in _kernels(each)}
    for record in planned.records:
        store.delete_history(record)
        if not store.delete_record(record) and record.kernel not in needed:
            store.delete_kernel(record.kernel)
    for each in planned.submissions:
        if each.id in still_open:
            entries = tuple(replace(entry, line="") for entry in each.entries)  # a line names the script too
            submissions.overwrite(replace(each, name=workload_names.PRUNED, entries=entries))
        else:
            submissions.delete(each.id)
    pruned, names = {record.kernel for record in planned.records}, set(planned.names)
    for name, kernels in store.workloads().items():
        if kernels & pruned and not kernels & needed and not store.has_any_record(kernels):
            names.add(name)
    for name in names:
        store.forget_workload(name)
    return names


def _kernels(submission: Submission) -> set[str]:
    return {entry.kernel for entry in submission.entries}


def _workload_of(submission: Submission) -> str:
    return submission.name.removeprefix(workload_names.RETUNE_OF) if submission.retune else submission.name
