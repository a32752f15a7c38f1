"""Rewrite the workload names that releases up to 0.2.0 left in Redis. `names.py` has the rules.

Those releases keep names under keys of their own, so a name that one of them stores later is found too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import msgpack

from autotune.db import keys, wire
from autotune.db.batches import batches
from autotune.db.migrations import names
from autotune.errors import FormatError
from autotune.model.submission import Submission
from autotune.model.text import digest

_OLD_NAMES, _OLD_KERNELS = f"{keys.PREFIX}workloads", f"{keys.PREFIX}workload:".encode()
_DONE = f"{keys.PREFIX}submissions-renamed"  # the producer's role may write a key that starts like this


def rewrite(redis: Any, erase: Callable[[Collection[str]], bool]) -> None:
    """Takes one round trip if there is nothing to do. `erase` takes the names that went out of the server's files.

    Raises RedisError if the store cannot be written. It is safe to repeat, and to run in two processes at once.
    """
    has_old, is_done, size = redis.pipeline(transaction=False).exists(_OLD_NAMES).exists(_DONE).dbsize().execute()
    if is_done and not has_old:
        return
    if size:
        redis.delete(_DONE)  # first, so that a role that may not write reads no further
        gone = _rewrite_submissions(redis) | _rewrite_workloads(redis)
        _rewrite_policies(redis)
        if not erase(gone):
            return
    redis.set(_DONE, 1)


def not_yet_rewritten(redis: Any) -> dict[str, set[str]]:
    """Workloads by today's names, for a user who may only read the store."""
    return names.all_renamed(_old_workloads(redis))


def _old_workloads(redis: Any) -> dict[str, set[str]]:
    old, pipeline = list(redis.smembers(_OLD_NAMES)), redis.pipeline(transaction=False)
    for name in old:
        pipeline.smembers(_OLD_KERNELS + name)
    return {name.decode(): {key.decode() for key in its} for name, its in zip(old, pipeline.execute())}


def _rewrite_workloads(redis: Any) -> set[str]:
    old = _old_workloads(redis)
    for batch in batches(list(old)):
        pipeline = redis.pipeline()
        for name in batch:
            if old[name]:  # else another process has just moved it
                new, old_key = names.renamed(name, old[name]), _OLD_KERNELS + name.encode()
                pipeline.sunionstore(keys.workload(new), [keys.workload(new), old_key]).sadd(keys.WORKLOADS, new)
                pipeline.delete(old_key)
            pipeline.srem(_OLD_NAMES, name)
        pipeline.execute()
    return {name for name in old if name not in names.renamed(name)}


def _rewrite_submissions(redis: Any) -> set[str]:
    gone = set()
    for batch in batches([each.decode(errors="replace") for each in redis.smembers(keys.SUBMISSIONS)]):
        pipeline = redis.pipeline()
        for submission_id, data in zip(batch, redis.mget(map(keys.submission, batch))):
            with contextlib.suppress(FormatError):  # it has expired or is damaged, and nothing shows its name
                body = wire.checked_body(Submission, data or b"")
                submission, stored = wire.decode(Submission, body), msgpack.unpackb(body.data)
                rewritten = _with_checkpoint_rewritten(redis, submission, pipeline)
                if rewritten != submission or stored["name"] != submission.name:
                    pipeline.set(keys.submission(submission_id), wire.pack(rewritten), xx=True, keepttl=True)
                if stored["name"] not in submission.name:
                    gone.add(stored["name"])
        pipeline.execute()
    return gone


def _with_checkpoint_rewritten(redis: Any, submission: Submission, pipeline: Any) -> Submission:
    old = redis.get(keys.checkpoint(submission.id)) if submission.search.policy else None
    if not old or (new := names.in_checkpoint(old)) == old:
        return submission
    pipeline.set(keys.checkpoint(submission.id), new, xx=True, keepttl=True)
    return replace(submission, search=replace(submission.search, policy=digest(new)))


def _rewrite_policies(redis: Any) -> None:
    for key in redis.scan_iter(keys.learned("*"), count=20_000):
        if (old := redis.hget(key, "policy")) and (new := names.in_checkpoint(old)) != old:
            redis.hset(key, mapping={"policy": new, "policy:id": digest(new)})
