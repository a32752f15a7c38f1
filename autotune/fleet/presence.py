"""Which workers are alive. A worker's heartbeat also renews its lease."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from redis import RedisError

from autotune.db import keys, wire
from autotune.errors import AutotuneError
from autotune.fleet.lease import LEASE_S
from autotune.model.target import Target
from autotune.store import Store, readable


@dataclass(frozen=True)
class Activity:
    """The slice that a worker is in. With no phase, it is idle."""

    phase: str = ""
    submission: str = ""
    kernels: tuple[str, ...] = ()  # each one's id, label and shape
    since: float = 0.0  # on the server's clock


@dataclass(frozen=True)
class Presence:
    FORMAT: ClassVar[int] = 2

    target: Target
    device: str  # with its index
    host: str
    metrics: str = ""  # where Prometheus can reach it, as HOST:PORT
    sick: bool = False  # its device fails a known kernel, so it takes no work
    pid: int = 0
    activity: Activity = Activity()


def workers(store: Store) -> list[Presence]:
    """Those of this release. Any other could not read its jobs."""
    ours = (data for _, data in _listed(store) if data and wire.format_of(data) == Presence.FORMAT)
    return [found for data in ours if (found := readable(Presence, data))]


def of_another_release(store: Store) -> str:
    """What to tell the user if there are such workers."""
    formats = [wire.format_of(data) for _, data in _listed(store) if data]
    count = sum(each not in (0, Presence.FORMAT) for each in formats)
    some = "1 worker runs" if count == 1 else f"{count} workers run"
    return f"{some} another release, and cannot take this one's work: {wire.UPGRADE}" if count else ""


def live_targets(store: Store) -> Counter[Target]:
    return count_live(workers(store))


def count_live(listed: Iterable[Presence]) -> Counter[Target]:
    """How many workers serve each target."""
    return Counter(each.target for each in listed if not each.sick)


def _listed(store: Store) -> list[tuple[bytes, bytes | None]]:
    names = list(store.redis.smembers(keys.WORKERS))
    found = store.redis.mget(keys.worker(name.decode(errors="replace")) for name in names) if names else []
    return list(zip(names, found))


class Heartbeat:
    def __init__(self, store: Store, presence: Presence) -> None:
        self._store, self._name, self._presence = store, secrets.token_hex(8), presence
        self._renewals: list[Callable[[], object]] = []
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        if gone := [name for name, data in _listed(self._store) if data is None]:
            self._store.redis.srem(keys.WORKERS, *gone)
        self._beat()
        threading.Thread(target=self._keep_beating, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stopped.set()
        if kind is None or not issubclass(kind, RedisError):
            self._store.redis.pipeline().delete(keys.worker(self._name)).srem(keys.WORKERS, self._name).execute()

    def report_sick(self, sick: bool) -> None:
        self._presence = replace(self._presence, sick=sick)
        self._beat()

    @contextlib.contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        """Its end is told with the next beat, since another slice usually follows at once."""
        self._presence = replace(self._presence, activity=activity)
        self._beat()
        try:
            yield
        finally:
            self._presence = replace(self._presence, activity=Activity())

    @contextlib.contextmanager
    def renewing(self, renew: Callable[[], object]) -> Iterator[None]:
        self._renewals.append(renew)
        try:
            yield
        finally:
            self._renewals.remove(renew)

    def _keep_beating(self) -> None:
        while not self._stopped.wait(LEASE_S / 5):
            # The worker's own thread reports these. The last two come once the client is closed.
            with contextlib.suppress(RedisError, AutotuneError, OSError, ValueError):
                for renew in list(self._renewals):
                    renew()
                self._beat()

    def _beat(self) -> None:
        pipeline = self._store.redis.pipeline().set(keys.worker(self._name), wire.pack(self._presence), ex=int(LEASE_S))
        pipeline.sadd(keys.WORKERS, self._name).execute()
