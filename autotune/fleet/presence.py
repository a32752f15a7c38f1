"""Which workers are alive. A worker's heartbeat also renews its lease."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Self

from redis import RedisError

from autotune import keys, wire
from autotune.fleet.lease import LEASE_S
from autotune.store import Store, readable
from autotune.types import Target


def live_targets(store: Store) -> Counter[Target]:
    """How many workers serve each target."""
    names = list(store.redis.smembers(keys.WORKERS))
    found = store.redis.mget(keys.worker(name.decode(errors="replace")) for name in names) if names else []
    if gone := [name for name, data in zip(names, found) if data is None]:
        store.redis.srem(keys.WORKERS, *gone)
    return Counter(filter(None, (readable(Target, data) for data in found)))


class Heartbeat:
    def __init__(self, store: Store, name: str, hardware: Target) -> None:
        self._redis, self._name, self._hardware = store.redis, name, hardware
        self._renewals: list[Callable[[], object]] = []
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        self._beat()
        threading.Thread(target=self._keep_beating, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stopped.set()
        if kind is None:
            self._redis.delete(keys.worker(self._name))

    @contextlib.contextmanager
    def renewing(self, renew: Callable[[], object]) -> Iterator[None]:
        self._renewals.append(renew)
        try:
            yield
        finally:
            self._renewals.remove(renew)

    def _keep_beating(self) -> None:
        while not self._stopped.wait(LEASE_S / 5):
            with contextlib.suppress(RedisError, OSError):
                for renew in list(self._renewals):
                    renew()
                self._beat()

    def _beat(self) -> None:
        pipeline = self._redis.pipeline().set(keys.worker(self._name), wire.pack(self._hardware), ex=int(LEASE_S))
        pipeline.sadd(keys.WORKERS, self._name).execute()
