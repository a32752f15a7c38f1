"""redis-py clients for a checked URL or the embedded server, which outlive a failover or a killed server."""

from __future__ import annotations

import queue
import re
import threading
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

import redis
from redis.connection import parse_url
from redis.sentinel import MasterNotFoundError

from autotune import settings

if TYPE_CHECKING:
    from autotune.db.embedded import Embedded

# Matched by text, since inside a transaction or a script these errors lose their class.
_FAILOVER = re.compile(r"read only replica|instance state changed|Link with MASTER is down|Not enough good replicas")


class NotWritable(redis.ConnectionError):
    """The server has become a replica, or waits for one. redis-py retries this as it does a lost connection."""


def is_failover(reply: object) -> bool:
    return isinstance(reply, redis.ResponseError) and bool(_FAILOVER.search(str(reply)))


def client(url: str, library: Any = redis, **options: Any) -> Any:
    """`library` is redis or redis.asyncio. Raises ValueError or TypeError for an option that it does not know."""
    options["protocol"] = 2
    if "+" in urlsplit(url).scheme:
        return _sentinel_client(url, library, options)
    return library.Redis.from_url(url, **options)


def embedded_client(server: Embedded, library: Any = redis, **options: Any) -> Any:
    """A client for the embedded server. It takes the socket's path and no URL, since a path need not be UTF-8."""
    kind = library.UnixDomainSocketConnection
    if library is redis:
        kind, options["server"] = _RevivingConnection, server
    return library.Redis.from_pool(
        library.ConnectionPool(connection_class=kind, path=server.address, protocol=2, **options)
    )


def reconnect_after_failover(client: redis.Redis) -> None:
    """Call it before the client's first command. A new connection follows a host name to the new primary."""
    pool = client.connection_pool
    pool.connection_class = type("FailoverConnection", (_FollowsPrimary, pool.connection_class), {})


class _FollowsPrimary:
    def send_packed_command(self: Any, *args: Any, **options: Any) -> None:
        if not self.is_connected:
            self.connect()  # this asks the sentinels, where redis-py's retry of a command dials the old primary again
        super().send_packed_command(*args, **options)  # type: ignore[misc]

    def read_response(self: Any, *args: Any, **options: Any) -> Any:
        try:
            reply = super().read_response(*args, **options)  # type: ignore[misc]
        except redis.ResponseError as error:
            if not is_failover(error):
                raise
            reply = error
        # A transaction's reply is a list, with the errors of its scripts inside.
        if refusal := next(filter(is_failover, reply if isinstance(reply, list) else [reply]), None):
            self.disconnect()
            raise NotWritable(str(refusal))
        return reply


class _RevivingConnection(redis.UnixDomainSocketConnection):
    def __init__(self, server: Embedded, **options: Any) -> None:
        super().__init__(**options)
        self._server = server

    def _connect(self) -> Any:
        try:
            return super()._connect()
        except (FileNotFoundError, ConnectionRefusedError):
            self._server.revive()
            return super()._connect()


class _Sentinels(redis.Sentinel):
    """Asks them all at once. redis-py asks in turn, so one whose host is down uses up the time that a lookup has."""

    def __init__(self, hosts: list[tuple[str, int]], sentinel_kwargs: dict[str, Any]) -> None:
        super().__init__(hosts, sentinel_kwargs=sentinel_kwargs)
        self._singles = [redis.Sentinel([host], sentinel_kwargs=sentinel_kwargs) for host in hosts]

    def discover_master(self, service_name: str) -> Any:
        answers, failures = queue.SimpleQueue[Any](), []

        def ask(single: redis.Sentinel) -> None:
            try:
                answers.put(single.discover_master(service_name))
            except Exception as error:
                answers.put(error)

        for single in self._singles:
            threading.Thread(target=ask, args=[single], daemon=True).start()
        for _ in self._singles:
            if not isinstance(answer := answers.get(), Exception):
                return answer
            failures.append(str(answer))
        raise MasterNotFoundError("; ".join(dict.fromkeys(failures)))


def _sentinel_client(url: str, library: Any, options: dict[str, Any]) -> Any:
    """redis-py has no URL for Sentinel, so that form is taken apart here."""
    scheme = (parts := urlsplit(url)).scheme.partition("+")[0]
    service, _, database = parts.path.strip("/").partition("/")
    credentials = "".join(parts.netloc.rpartition("@")[:2])
    master: dict[str, Any] = {**options, **parse_url(f"{scheme}://{credentials}master/{database}?{parts.query}")}
    del master["host"]
    if master.pop("connection_class", None):
        master["ssl"] = True
    shared = {name: value for name, value in master.items() if name.startswith(("socket_", "ssl", "protocol"))}
    own = {name: master.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    kind = _Sentinels if library is redis else library.Sentinel
    sentinels = kind(settings.sentinel_hosts(url), sentinel_kwargs=shared | own)
    return sentinels.master_for(unquote(service), **master)
