"""Submissions in Redis: what was asked for, which targets joined, what they spent, and the event stream."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autotune import keys, wire
from autotune.errors import AutotuneError, FormatError
from autotune.store import Store, readable
from autotune.types import Submission, Target

_MOST_EVENTS = 10_000


@dataclass(frozen=True)
class Account:
    """One target's part in a submission."""

    target: Target
    spent_s: float = 0.0
    trials: int = 0
    finished: bool = False


@dataclass(frozen=True)
class Ledger:
    cancelled: bool
    accounts: Mapping[str, Account]

    @property
    def done(self) -> bool:
        return bool(self.accounts) and all(account.finished for account in self.accounts.values())


class Submissions:
    def __init__(self, store: Store) -> None:
        self._redis: Any = store.redis
        self.get = functools.lru_cache(maxsize=256)(self._get)  # a submission never changes

    def add(self, submission: Submission, targets: list[Target]) -> None:
        """Joining every live target in the same step keeps a quick one from making the whole look done."""
        pipeline = self._redis.pipeline()
        pipeline.set(keys.submission(submission.id), wire.pack(submission))
        self.announce(submission.id, "submitted", pipeline=pipeline)
        for target in targets:
            pipeline.hset(keys.ledger(submission.id), f"{target.key}:target", wire.pack(target))
            self.announce(submission.id, "joined", target, pipeline=pipeline)
        pipeline.sadd(keys.SUBMISSIONS, submission.id)
        pipeline.execute()

    def all(self) -> list[Submission]:
        """Oldest first."""
        return self._readable(self._redis.smembers(keys.SUBMISSIONS))

    def open_for(self, hardware: Target) -> list[tuple[Submission, Account]]:
        """What this target still has to do, oldest first. It joins any submission that it has not seen before."""
        found = []
        for submission in self._readable(self._redis.sdiff(keys.SUBMISSIONS, keys.closed(hardware.key))):
            ledger = self.ledger(submission.id)
            if ledger.cancelled or not submission.selects(hardware):
                self._redis.sadd(keys.closed(hardware.key), submission.id)
            elif self._redis.exists(keys.submission(submission.id)):
                if self._redis.hsetnx(keys.ledger(submission.id), f"{hardware.key}:target", wire.pack(hardware)):
                    self.announce(submission.id, "joined", hardware)
                found.append((submission, ledger.accounts.get(hardware.key, Account(hardware))))
        return found

    def ledger(self, submission_id: str) -> Ledger:
        fields = {name.decode(): value for name, value in self._redis.hgetall(keys.ledger(submission_id)).items()}
        targets = (readable(Target, value) for name, value in sorted(fields.items()) if name.endswith(":target"))
        accounts = {
            target.key: Account(
                target,
                spent_s=float(fields.get(f"{target.key}:spent", 0)),
                trials=int(fields.get(f"{target.key}:trials", 0)),
                finished=f"{target.key}:finished" in fields,
            )
            for target in targets
            if target
        }
        return Ledger("cancelled" in fields, accounts)

    def finish(self, submission_id: str, hardware: Target) -> None:
        pipeline = self._redis.pipeline()
        pipeline.hset(keys.ledger(submission_id), f"{hardware.key}:finished", 1)
        pipeline.sadd(keys.closed(hardware.key), submission_id)
        self.announce(submission_id, "finished", hardware, pipeline=pipeline)
        self._expire(submission_id, pipeline)
        pipeline.execute()

    def cancel(self, submission_id: str) -> bool:
        """False if it had already ended."""
        self.get(submission_id)
        if (ledger := self.ledger(submission_id)).done or ledger.cancelled:
            return False
        pipeline = self._redis.pipeline()
        pipeline.hset(keys.ledger(submission_id), "cancelled", 1)
        self.announce(submission_id, "cancelled", pipeline=pipeline)
        self._expire(submission_id, pipeline)
        pipeline.execute()
        return True

    def announce(
        self, submission_id: str, kind: str, target: Target | None = None, kernel: str = "", pipeline: Any = None
    ) -> None:
        fields = {"kind": kind, "target": str(target or ""), "kernel": kernel}
        (self._redis if pipeline is None else pipeline).xadd(keys.events(submission_id), fields, maxlen=_MOST_EVENTS)

    def _get(self, submission_id: str) -> Submission:
        if (data := self._redis.get(keys.submission(submission_id))) is None:
            raise AutotuneError(f"there is no submission {submission_id!r} here; `autotune status` lists them")
        return wire.unpack(Submission, data)

    def _readable(self, ids: set[bytes]) -> list[Submission]:
        found = []
        for submission_id in ids:
            try:
                found.append(self.get(submission_id.decode(errors="replace")))
            except FormatError:
                continue  # `autotune status ID` says what is wrong with it
            except AutotuneError:
                self._redis.srem(keys.SUBMISSIONS, submission_id)  # it has expired
        return sorted(found, key=lambda submission: submission.created)

    @staticmethod
    def _expire(submission_id: str, pipeline: Any) -> None:
        for name in (keys.submission, keys.ledger, keys.events):
            pipeline.expire(name(submission_id), keys.SUBMISSIONS_KEPT_S)
