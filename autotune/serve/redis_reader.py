"""Read records from Redis under one time limit, whatever Redis or the network does, and try again after a failure."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from autotune import settings
from autotune.db import embedded
from autotune.errors import AutotuneError, one_line
from autotune.model.kernel import Kernel
from autotune.model.target import Target
from autotune.store import KernelRecords, Store
from autotune.system.packages import missing_package

T = TypeVar("T")
WAIT_S = 0.5  # in all. A healthy Redis uses none of it
_FREE_S, _FREE_PER_KERNEL_S = 0.003, 0.0001
FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0  # before a Redis that failed is tried again
_LOADING_LIMIT_S, _BETWEEN_STEPS_S = 60.0, 0.1  # of the embedded server's start
_QUIET_S, _LAST_COUNTS_S = 1.0, 0.1


class Reader:
    """Connects and reads in a thread, because a name lookup or a trickle of bytes ignores socket timeouts."""

    def __init__(self, url: str | None, will_write: bool = False) -> None:
        self._will_write = will_write
        self._url = settings.redis_url(url)
        self._name = f"Redis at {settings.without_password(self._url)}" if self._url else "the embedded Redis"
        self._left_s, self._last_call = WAIT_S, time.monotonic()
        self._away = ""
        self._retry_at, self._pause_s = 0.0, FIRST_PAUSE_S
        self._embedded: embedded.Embedded | None = None
        if self._needs_server():
            if not importlib.util.find_spec("redis"):
                raise AutotuneError(f"cannot read {self._name}: {missing_package('redis')}")
            import autotune.db.clients  # noqa: F401 - a fork while the thread imports it would leave it locked
        self._start()

    def read(self, kernels: Sequence[str]) -> list[KernelRecords]:
        return self.call(lambda client: self._fetch(client, kernels), len(kernels))

    def sizes(self, target: Target, layers: Sequence[str]) -> list[dict[str, tuple[int, ...]]]:
        return self.call(lambda client: Store(client).sizes(target, layers) if client else [], len(layers))

    def kernels(self, keys: Sequence[str]) -> list[Kernel]:
        return self.call(lambda client: Store(client).kernels_or_empty(keys) if client else [], len(keys))

    def call(self, request: Callable[[Any], T], kernels: int) -> T:
        """Run a request in the reading thread.

        Once Redis has failed or used up its time, every call raises AutotuneError at once, until the thread has found
        it healthy again.
        """
        if self._pid != os.getpid():
            self._embedded = None
            self._start()  # a fork has no threads
        if self._away:
            raise AutotuneError(self._away)
        reply = queue.SimpleQueue[Any]()
        self._requests.put((request, reply))
        self._wait_while_loading(reply)
        start = time.monotonic()
        # A server that runs for months earns its allowance back.
        self._left_s = min(WAIT_S, self._left_s + WAIT_S * (start - self._last_call) / _LONGEST_PAUSE_S)
        self._last_call = start
        free_s = _FREE_S + _FREE_PER_KERNEL_S * kernels
        try:
            result = reply.get(timeout=max(0, self._left_s) + free_s)
        except queue.Empty:
            result = AutotuneError(f"{self._name} is too slow")
        self._left_s -= max(0, time.monotonic() - start - free_s)
        if isinstance(result, Exception):
            ours = isinstance(result, AutotuneError)
            if start > self._retry_at + _LONGEST_PAUSE_S:
                self._pause_s = FIRST_PAUSE_S
            self._pause()
            self._away = problem = str(result) if ours else f"cannot read {self._name}: {one_line(result)}"
            self._requests.put(Counter())  # wakes the thread, to set its alarm
            raise AutotuneError(problem)
        return result

    def count(self, device: str, is_hit: bool) -> None:
        """Add to the exporter's counts of hits and misses. They are sent when the thread is idle, so nobody waits."""
        if not self._away:
            self._requests.put(Counter([f"{'hit' if is_hit else 'miss'}:{device}"]))

    def close(self) -> None:
        if self._pid == os.getpid():
            self._requests.put(None)
            if self._url is None:
                self._thread.join(0.2 if self._away else 5)  # it may be the embedded server's last user
            elif not self._away:
                self._thread.join(_LAST_COUNTS_S)

    def _start(self) -> None:
        self._pid, self._is_connected = os.getpid(), False
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        client: Any = None
        try:
            client = self._connect()
        except Exception as error:
            client = error
        counts: Counter[str] = Counter()
        while True:
            try:
                item = self._requests.get(timeout=_QUIET_S if counts or self._away else None)
            except queue.Empty:
                if self._away and time.monotonic() > self._retry_at:
                    client = self._recover(client)
                self._send(client, counts)
                continue
            if item is None:
                break
            if isinstance(item, Counter):
                counts += item
                continue
            request, reply = item
            try:
                client = client or self._connect()
                reply.put(client if isinstance(client, Exception) else request(client))
            except Exception as error:
                reply.put(error)
        self._send(client, counts)
        if self._embedded is not None:
            self._migrate()
            self._embedded.close()

    def _migrate(self) -> None:
        """Opening a `Connection` brings the store up to date. It is left to the end, so that no lookup waits."""
        with contextlib.suppress(Exception):
            if not self._away and settings.redis_url(None) is None and embedded.has_data():
                from autotune.db.connection import Connection

                Connection().close()

    def _recover(self, client: Any) -> Any:
        """Try Redis again, while nobody waits for it."""
        try:
            client = self._connect() if client is None or isinstance(client, Exception) else client
            if client is not None:
                client.ping()
        except Exception:
            self._pause()
        else:
            self._left_s, self._away = WAIT_S, ""
        return client

    def _pause(self) -> None:
        self._retry_at, self._pause_s = time.monotonic() + self._pause_s, min(2 * self._pause_s, _LONGEST_PAUSE_S)

    def _wait_while_loading(self, reply: queue.SimpleQueue[Any]) -> None:
        """The embedded server loads all of its data when it starts. That is not a slow Redis, and is waited for."""
        last_busy = time.monotonic()
        end = last_busy + _LOADING_LIMIT_S
        while self._url is None and not self._is_connected and reply.empty() and time.monotonic() < end:
            time.sleep(0.002)
            if embedded.is_busy():
                last_busy = time.monotonic()
            elif time.monotonic() > last_busy + _BETWEEN_STEPS_S:
                return

    def _send(self, client: Any, counts: Counter[str]) -> None:
        if counts and not self._away:
            with contextlib.suppress(Exception):  # no server, a replica, a role that may not: the program is unaffected
                Store(client).count_lookups(counts)
        counts.clear()

    def _needs_server(self) -> bool:
        """Whether there is a Redis to ask. The embedded one is not started if nothing was ever submitted here."""
        return self._url is not None or self._will_write or embedded.has_data()

    def _connect(self) -> Any:
        if not self._needs_server():
            return None
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        from autotune.db import clients

        # One retry, for a connection that the server closed while the program was busy.
        options = {"socket_timeout": 5, "retry": Retry(NoBackoff(), 1)}
        if self._url is not None:
            return clients.client(self._url, **options)
        self._embedded = self._embedded or embedded.Embedded()
        self._is_connected = True
        return clients.embedded_client(self._embedded, **options)

    @staticmethod
    def _fetch(client: Any, kernels: Sequence[str]) -> list[KernelRecords]:
        if client is None:
            return [KernelRecords({}, False) for _ in kernels]
        return Store(client).records_of(kernels)
