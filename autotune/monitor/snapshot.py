"""The whole fleet at a glance, for the exporter. It only reads, and never scans the records."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from autotune.compiler import version
from autotune.fleet import jobs, presence, status
from autotune.fleet.presence import Presence
from autotune.fleet.submissions import Submissions
from autotune.model.target import Target
from autotune.store import Store


@dataclass
class Snapshot:
    workers: list[Presence]
    queues: dict[Target, jobs.Backlog] = field(default_factory=dict)
    submissions: Counter[tuple[str, str]] = field(default_factory=Counter)  # open ones, by device kind and state
    longest_wait_s: dict[str, float] = field(default_factory=dict)  # of the submissions that lack a worker
    spent_s: dict[str, float] = field(default_factory=dict)  # the worker time that the open ones have had
    totals: dict[str, dict[str, float]] = field(default_factory=dict)  # records, saved, hit and miss, by device kind


def take(store: Store, submissions: Submissions) -> Snapshot:
    snapshot, now = Snapshot(presence.workers(store)), store.now()
    live = presence.count_live(snapshot.workers)
    targets = {each.target for each in snapshot.workers}
    for submission, ledger in submissions.unfinished():
        targets |= {account.target for account in ledger.accounts.values()}
        device, waits = submission.device or "any", bool(status.waits_for(submission, ledger, live))
        snapshot.submissions[device, "waiting" if waits else "running"] += 1
        spent_s = sum(account.spent_s for account in ledger.accounts.values())
        snapshot.spent_s[device] = snapshot.spent_s.get(device, 0) + spent_s
        if waits:
            snapshot.longest_wait_s[device] = max(snapshot.longest_wait_s.get(device, 0), now - submission.created)
    snapshot.queues = {target: jobs.backlog(store.redis, target, now) for target in targets}
    kinds = version.device_kinds()  # any reader may write the lookup counts, so their labels are not taken on trust
    for name, device, value in store.totals():
        if device in kinds:
            snapshot.totals.setdefault(name, {})[device] = float(value)
    return snapshot
