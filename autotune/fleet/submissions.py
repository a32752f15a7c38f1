"""Submissions in Redis: what was asked for, which targets joined, what they spent, and the event stream."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autotune import settings
from autotune.db import keys, wire
from autotune.errors import AutotuneError, FormatError
from autotune.fleet import presence
from autotune.model.record import Pair
from autotune.model.submission import Search, Submission, Terms
from autotune.model.target import Target
from autotune.model.text import digest
from autotune.model.workload import Workload
from autotune.store import Store, readable

_MOST_EVENTS = 10_000
_TIDIED_PER_SUBMISSION = 100  # a sample, so that submitting takes no longer when many are stored
_NO_EXPIRY, _NO_KEY = -1, -2  # what Redis's TTL answers
_KEYS = (keys.submission, keys.ledger, keys.events, keys.checkpoint)


@dataclass(frozen=True)
class Account:
    """One target's part in a submission."""

    target: Target
    spent_s: float = 0.0
    trials: int = 0
    finished: bool = False
    start: float | None = None  # where the others stood when it joined, in seconds per unit of priority


@dataclass(frozen=True)
class Ledger:
    """What has happened to a submission so far: whether it was cancelled, and each target's account."""

    cancelled: bool
    accounts: Mapping[str, Account]

    @property
    def done(self) -> bool:
        return bool(self.accounts) and all(account.finished for account in self.accounts.values())

    @property
    def expires(self) -> bool:
        """Whether Redis may delete the submission in time. It may not while a target is working on it."""
        return self.cancelled or not self.accounts or any(account.finished for account in self.accounts.values())


class Submissions:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._redis: Any = store.redis
        self.get = functools.lru_cache(maxsize=256)(self._get)  # only a prune changes a submission: its name
        self.checkpoint = functools.lru_cache(maxsize=4)(self._checkpoint)

    def add(
        self, workload: Workload, device: str | None, terms: Terms, target: str | None = None
    ) -> tuple[Submission, list[Target]]:
        """Store a workload and its submission. Returns it with the live targets that joined."""
        live = presence.live_targets(self._store)
        if workload.grouped:
            takers = [each for each in live if device in (None, each.device) and target in (None, each.key)]
            workload = workload.for_tuning(terms.search.tries_recipes and _all_run_groups(takers, device, workload))
        submission = Submission(
            id=secrets.token_hex(6),
            name=workload.name,
            entries=workload.entries,
            device=device,
            search=replace(terms.search, policy=digest(terms.checkpoint) if terms.checkpoint else ""),
            budget_s=terms.budget_s or settings.DEFAULT_BUDGET_S,
            # Only the guided search can tell when its gains have dried up.
            patient=terms.budget_s is not None or terms.search.strategy != "guided",
            force=bool(terms.force),
            created=self._store.now(),
            refused=workload.refused,
            target=target,
            priority=terms.priority,
            retune=terms.retune,
            origin=workload.origin,
            insists=terms.insists,
        )
        self._store.put_kernels(workload.kernels)
        if not (terms.retune or terms.insists):
            self._store.name_workload(workload.name, (entry.kernel for entry in workload.entries))
        # Joining every live target in the same step keeps a quick one from making the whole look done.
        joined = list(filter(submission.selects, live))
        pipeline = self._redis.pipeline()
        pipeline.set(keys.submission(submission.id), wire.pack(submission))
        if terms.checkpoint:
            pipeline.set(keys.checkpoint(submission.id), terms.checkpoint)
        self.announce(submission.id, "submitted", pipeline=pipeline)
        for hardware in joined:
            pipeline.hset(keys.ledger(submission.id), f"{hardware.key}:target", wire.pack(hardware))
            self.announce(submission.id, "joined", hardware, pipeline=pipeline)
        if not joined:
            self._expire(submission.id, pipeline)
        pipeline.srandmember(keys.SUBMISSIONS, _TIDIED_PER_SUBMISSION).sadd(keys.SUBMISSIONS, submission.id)
        *_, others, _ = pipeline.execute()
        self._tidy(others)
        return submission, joined

    def add_misses(self, workload: Workload, hardware: Target) -> int:
        """Submit those of a program's missed kernels that no other program has lately, and return how many."""
        # It uses those that another program sent too, so a prune of that one must keep them.
        self._store.name_workload(workload.name, (entry.kernel for entry in workload.entries))
        pipeline = self._redis.pipeline()
        for entry in workload.entries:
            pipeline.set(keys.asked(Pair.of(entry, hardware)), 1, nx=True, ex=keys.ASKED_KEPT_S)
        if entries := tuple(entry for entry, is_new in zip(workload.entries, pipeline.execute()) if is_new):
            self.add(
                replace(workload, entries=entries, origin=hardware), hardware.device, Terms(Search()), hardware.key
            )
        return len(entries)

    def all(self) -> list[Submission]:
        """Oldest first."""
        return self._readable(self._redis.smembers(keys.SUBMISSIONS))

    def unfinished(self) -> list[tuple[Submission, Ledger]]:
        """Those that some target is still to finish, or that none has joined."""
        ids, pipeline = list(self._redis.smembers(keys.SUBMISSIONS)), self._redis.pipeline(transaction=False)
        for submission_id in ids:
            pipeline.hgetall(keys.ledger(submission_id.decode(errors="replace")))
        ledgers = {name: _ledger(fields) for name, fields in zip(ids, pipeline.execute())}
        found = self._readable(self._existing([name for name, x in ledgers.items() if not (x.done or x.cancelled)]))
        return [(submission, ledgers[submission.id.encode()]) for submission in found]

    def open_for(self, hardware: Target) -> list[tuple[Submission, Account]]:
        """What this target still has to do, oldest first. It joins any submission that it has not seen before."""
        found, closed = [], []
        for submission in self._readable(self._redis.sdiff(keys.SUBMISSIONS, keys.closed(hardware.key))):
            ledger = self.ledger(submission.id)
            account = ledger.accounts.get(hardware.key, Account(hardware))
            if ledger.cancelled or account.finished or not submission.selects(hardware):
                closed.append(submission.id)
            elif (kept_s := self._redis.ttl(keys.submission(submission.id))) != _NO_KEY:
                if self._redis.hsetnx(keys.ledger(submission.id), f"{hardware.key}:target", wire.pack(hardware)):
                    self.announce(submission.id, "joined", hardware)
                if kept_s != _NO_EXPIRY and not any(each.finished for each in ledger.accounts.values()):
                    self._keep(submission.id)
                found.append((submission, account))
        if closed:
            self._close(closed, hardware, self._redis.pipeline()).execute()
        return found

    def exists(self, submission_id: str) -> bool:
        return bool(self._redis.exists(keys.submission(submission_id)))

    def require(self, submission_id: str) -> None:
        """Raise an error if a submission has gone from Redis. `get` cannot tell, since it caches what it has read."""
        if not self.exists(submission_id):
            raise AutotuneError(
                f"submission {submission_id} is gone: Redis was emptied or lost it, or it expired; submit it again"
            )

    def ledger(self, submission_id: str) -> Ledger:
        return _ledger(self._redis.hgetall(keys.ledger(submission_id)))

    def place_in_line(self, submission_id: str, hardware: Target, start: float) -> None:
        self._redis.hsetnx(keys.ledger(submission_id), f"{hardware.key}:start", start)

    def finish(self, submission_id: str, hardware: Target) -> None:
        self._tidy(self._redis.smembers(keys.SUBMISSIONS))
        pipeline = self._redis.pipeline()
        pipeline.hset(keys.ledger(submission_id), f"{hardware.key}:finished", 1)
        self.announce(submission_id, "finished", hardware, pipeline=pipeline)
        self._expire(submission_id, pipeline)
        self._close([submission_id], hardware, pipeline).execute()

    def cancel(self, submission_id: str) -> bool:
        """Cancel a submission. Returns False if it had already ended."""
        self.get(submission_id)
        self.require(submission_id)
        if (ledger := self.ledger(submission_id)).done or ledger.cancelled:
            return False
        pipeline = self._redis.pipeline()
        pipeline.hset(keys.ledger(submission_id), "cancelled", 1)
        self.announce(submission_id, "cancelled", pipeline=pipeline)
        self._expire(submission_id, pipeline)
        pipeline.execute()
        return True

    def overwrite(self, submission: Submission) -> None:
        self._redis.set(keys.submission(submission.id), wire.pack(submission), xx=True, keepttl=True)

    def delete(self, submission_id: str) -> None:
        names = (name(submission_id) for name in _KEYS)
        self._redis.pipeline().delete(*names).srem(keys.SUBMISSIONS, submission_id).execute()

    def announce(
        self,
        submission_id: str,
        kind: str,
        target: Target | None = None,
        kernel: str = "",
        pipeline: Any = None,
        **figures: float,
    ) -> None:
        fields = {"kind": kind, "target": str(target or ""), "kernel": kernel, **figures}
        (self._redis if pipeline is None else pipeline).xadd(keys.events(submission_id), fields, maxlen=_MOST_EVENTS)

    def events_newest_first(self, submission_id: str) -> list[dict[bytes, bytes]]:
        return [fields for _, fields in self._redis.xrevrange(keys.events(submission_id))]

    @staticmethod
    async def events_after(client: Any, submission_id: str, position: bytes, wait: bool) -> list[Any]:
        """Each event's position and fields, through an asyncio client. With `wait`, it waits a second for one."""
        reply = await client.xread({keys.events(submission_id): position}, block=1000 if wait else None)
        return reply[0][1] if reply else []

    def _get(self, submission_id: str) -> Submission:
        if (data := self._redis.get(keys.submission(submission_id))) is None:
            raise AutotuneError(f"there is no submission {submission_id!r} here; `autotune status` lists them")
        return wire.unpack(Submission, data)

    def _checkpoint(self, submission_id: str) -> bytes:
        """The policy that came with it, if any."""
        if not (expected := self.get(submission_id).search.policy):
            return b""
        if digest(data := self._redis.get(keys.checkpoint(submission_id)) or b"") != expected:
            raise FormatError("its submission's checkpoint is missing from the store or damaged; submit it again")
        return data

    def _existing(self, ids: list[bytes]) -> set[bytes]:
        pipeline = self._redis.pipeline(transaction=False)
        for submission_id in ids:
            pipeline.exists(keys.submission(submission_id.decode(errors="replace")))
        return {submission_id for submission_id, exists in zip(ids, pipeline.execute()) if exists}

    def _readable(self, ids: set[bytes]) -> list[Submission]:
        found = []
        for submission_id in ids:
            try:
                found.append(self.get(submission_id.decode(errors="replace")))
            except AutotuneError:
                continue  # it has expired, or `autotune status ID` says what is wrong with it
        return sorted(found, key=lambda submission: submission.created)

    def _tidy(self, ids: Collection[bytes]) -> None:
        """Unlist those that have expired, and give an expiry to those that have ended and lack one."""
        names, pipeline = [each.decode(errors="replace") for each in ids], self._redis.pipeline(transaction=False)
        for name in names:
            pipeline.ttl(keys.submission(name))
        kept_s = pipeline.execute()
        lasting = [name for name, seconds in zip(names, kept_s) if seconds == _NO_EXPIRY]
        for name in lasting:
            pipeline.hgetall(keys.ledger(name))
        for name, fields in zip(lasting, pipeline.execute()):
            if _ledger(fields).expires:
                self._expire(name, pipeline)
        if expired := [each for each, seconds in zip(ids, kept_s) if seconds == _NO_KEY]:
            pipeline.srem(keys.SUBMISSIONS, *expired)
        pipeline.execute()

    def _keep(self, submission_id: str) -> None:
        pipeline = self._redis.pipeline()
        for name in _KEYS:
            pipeline.persist(name(submission_id))
        pipeline.execute()

    @staticmethod
    def _expire(submission_id: str, pipeline: Any) -> None:
        for name in _KEYS:
            pipeline.expire(name(submission_id), keys.SUBMISSIONS_KEPT_S)

    @staticmethod
    def _close(ids: list[str], hardware: Target, pipeline: Any) -> Any:
        """Note that a target has nothing to do for these. The set only saves reads, so it may expire."""
        name = keys.closed(hardware.key)
        return (
            pipeline.sadd(name, *ids).sinterstore(name, [name, keys.SUBMISSIONS]).expire(name, keys.SUBMISSIONS_KEPT_S)
        )


def _all_run_groups(takers: Collection[Target], device: str | None, workload: Workload) -> bool:
    """Only CPUs that are compiled with clang do. With no worker yet, that must follow from what was asked for."""
    if not takers and device != "CPU":
        return False
    return all((each.device, each.renderer) == ("CPU", "Clang") for each in takers or filter(None, [workload.origin]))


def _ledger(stored: Mapping[bytes, bytes]) -> Ledger:
    fields = {name.decode(): value for name, value in stored.items()}
    targets = (readable(Target, value) for name, value in sorted(fields.items()) if name.endswith(":target"))
    accounts = {
        target.key: Account(
            target,
            spent_s=float(fields.get(f"{target.key}:spent", 0)),
            trials=int(fields.get(f"{target.key}:trials", 0)),
            finished=f"{target.key}:finished" in fields,
            start=float(start) if (start := fields.get(f"{target.key}:start")) else None,
        )
        for target in targets
        if target
    }
    return Ledger("cancelled" in fields, accounts)
