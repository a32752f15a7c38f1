"""RQ, set up so that Redis holds data and never code: msgpack, one pinned function, no callbacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
from redis import Redis
from rq import Queue
from rq.job import Job
from rq.utils import utcparse

from autotune.db import keys, wire
from autotune.errors import FormatError
from autotune.fleet.schedule import Slice
from autotune.model.target import Target

FUNCTION = "autotune.slice"  # a label: nothing is ever imported by this name
_TIMEOUT_S, _FAILURE_KEPT_S = 3600, 86400
_FIELDS = (b"data", b"origin", b"status", b"created_at", b"enqueued_at")


class Msgpack:
    @staticmethod
    def dumps(value: Any) -> bytes:
        return msgpack.packb(value)

    @staticmethod
    def loads(data: bytes) -> Any:
        return msgpack.unpackb(data, strict_map_key=False)


class SliceJob(Job):
    handler: Callable[[Slice], None]  # set by the worker that dequeued it

    def restore(self, raw_data: dict[bytes, bytes]) -> None:
        """Keep only the fields that we write. A stock job may name callbacks, webhooks, retries and dependents."""
        try:
            super().restore({name: raw_data[name] for name in _FIELDS if name in raw_data})
        except Exception:
            super().restore({b"data": b"malformed"})
        self.timeout, self.result_ttl, self.failure_ttl = _TIMEOUT_S, 0, _FAILURE_KEPT_S

    @property
    def func_name(self) -> str:
        return FUNCTION

    @func_name.setter
    def func_name(self, value: str) -> None:
        self._func_name = value

    def _execute(self) -> None:
        try:
            name, _, (packed,), _ = Msgpack.loads(self.data)
        except (ValueError, TypeError, msgpack.UnpackException):
            raise FormatError("the job is malformed") from None
        if name != FUNCTION:
            raise FormatError("the job names another function")
        self.handler(wire.unpack(Slice, packed))


def queue(redis: Redis, hardware: Target) -> Queue:
    return Queue(keys.queue(hardware.key), connection=redis, job_class=SliceJob, serializer=Msgpack)


def enqueue(onto: Queue, slices: Sequence[Slice]) -> None:
    described = [Queue.prepare_data(FUNCTION, (wire.pack(each),), description=each.phase.value) for each in slices]
    if described:
        onto.enqueue_many(described)


@dataclass(frozen=True)
class Backlog:
    depth: int
    oldest_s: float


def backlog(redis: Any, target: Target, now: float) -> Backlog:
    key = queue(redis, target).key
    first = redis.lindex(key, 0) or b""
    [enqueued] = (
        redis.pipeline(transaction=False)
        .hget(Job.redis_job_namespace_prefix.encode() + first, "enqueued_at")
        .execute(raise_on_error=False)
    )
    try:
        oldest_s = max(0, now - utcparse(enqueued.decode()).timestamp())
    except (AttributeError, ValueError):
        oldest_s = 0  # no job, or a malformed one
    return Backlog(redis.llen(key), oldest_s)
