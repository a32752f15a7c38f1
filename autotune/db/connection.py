"""Reach the fleet's Redis, or the embedded one when no URL is set."""

from __future__ import annotations

import contextlib
import logging
import resource
import time
from collections.abc import Collection, Iterator
from typing import Any, Self

import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from autotune import settings
from autotune.db import clients
from autotune.db.embedded import Embedded
from autotune.db.migrations import names_in_redis
from autotune.errors import AutotuneError, UsageError, one_line

_TIMEOUTS = {"socket_connect_timeout": 3.0, "socket_timeout": 15.0}
_RETRY_PAUSE_S, _QUIET_FAILURES = 0.5, 4
_REWRITE_LIMIT_S, _OPENING_WAIT_S = 60.0, 1.0
log = logging.getLogger("autotune")


class _Pause(ConstantBackoff):
    def compute(self, failures: int) -> float:
        if failures == _QUIET_FAILURES:
            log.info("waiting for Redis, which is away or read-only")
        return super().compute(failures)


class Connection:
    def __init__(self, url: str | None = None, retry_s: float = 0.0) -> None:
        """Fails at once if Redis is away now. Later commands keep trying for `retry_s`, to outlive a restart."""
        url = settings.redis_url(url)
        self._embedded = None if url else Embedded()
        self.url = self._embedded.url if self._embedded else url or ""
        self.name = "the embedded Redis" if self._embedded else f"Redis at {settings.without_password(self.url)}"
        try:
            with self.explained():
                self.redis = self._client()
                self.redis.ping()
                with contextlib.suppress(redis.RedisError):  # a store that cannot be written is migrated as it is read
                    names_in_redis.rewrite(self.redis, self._erase_after_migrating)
                if retry_s:
                    self.redis.close()
                    self.redis = self._client(retry=Retry(_Pause(_RETRY_PAUSE_S), int(retry_s / _RETRY_PAUSE_S)))
        except BaseException:
            if self._embedded:
                self._embedded.close()
            raise

    def asyncio_client(self) -> Any:
        import redis.asyncio

        return self._new_client(redis.asyncio)

    def erase_from_disk(self, names: Collection[str], wait_s: float = _REWRITE_LIMIT_S) -> bool:
        """Rewrite the server's append-only log, which still holds the names that were deleted.

        Returns False if that failed, or this user may not ask for it. After `wait_s`, the server goes on alone.
        """
        if self._embedded:
            self._embedded.delete_log_copies(holding=names)
        end, has_begun = time.monotonic() + wait_s, False
        while time.monotonic() < end:
            try:
                if not (state := self.redis.info("persistence")).get("aof_enabled"):
                    return True
                if state["aof_rewrite_in_progress"] or state["aof_rewrite_scheduled"]:
                    time.sleep(0.01)  # one that began before ours may have copied the names
                elif has_begun:
                    return state["aof_last_bgrewrite_status"] == "ok"
                else:
                    has_begun = bool(self.redis.bgrewriteaof())
            except redis.ResponseError as error:
                if "in progress" not in str(error):
                    return False
        return has_begun

    def _erase_after_migrating(self, names: Collection[str]) -> bool:
        """Returns False if the next command should try again. The embedded log may also hold names pruned long ago."""
        if self._embedded:
            return self.erase_from_disk(names)
        if names and not self.erase_from_disk(names, _OPENING_WAIT_S):
            advice = "they stay in its log until its administrator runs BGREWRITEAOF"
            log.getChild("cautions").warning(
                "removed the arguments from the workload names in %s; %s", self.name, advice
            )
        return True

    def close(self) -> None:
        self.redis.close()
        if self._embedded:
            self._embedded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.close()
        if isinstance(error, redis.RedisError):
            raise self._explain(error) from None

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turn redis-py's errors into ours."""
        try:
            yield
        except redis.RedisError as error:
            raise self._explain(error) from None

    def _explain(self, error: redis.RedisError) -> AutotuneError:
        if isinstance(error, redis.AuthenticationError):
            return AutotuneError(f"{self.name} refused the user name or password; put the right ones in the URL")
        if isinstance(error, clients.NotWritable):
            return AutotuneError(f"{self.name} takes no writes now; wait, or name the primary ({one_line(error)})")
        if isinstance(error, redis.ConnectionError | redis.TimeoutError):
            return AutotuneError(f"cannot reach {self.name}: {one_line(error)}")
        # By their text, since inside a transaction or a script these lose their class.
        if "'maxmemory'" in str(error):
            return AutotuneError(f"{self.name} is full; raise its maxmemory, or make room with `autotune store prune`")
        if "MISCONF" in str(error):
            return AutotuneError(f"{self.name} cannot write to its disk{self._why_unwritable(error)}")
        if "permission" in str(error).lower():
            return AutotuneError(f"{self.name} does not let this user do that; use a role that may ({_cause(error)})")
        return AutotuneError(f"{self.name} refused a command: {_cause(error)}")

    def _why_unwritable(self, error: redis.RedisError) -> str:
        """Redis reports any short write as a full disk, so the embedded one's limit on file size is looked at first."""
        if self._embedded and (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
            return f", where its files are limited to {limit} bytes; raise the file size limit (`ulimit -f`)"
        return f" ({str(error).partition('AOF file: ')[2] or 'it may be full'}); make room there"

    def _client(self, **options: Any) -> redis.Redis:
        try:
            client = self._new_client(redis, **options)
            pool = client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # an unknown query option would only fail later
        except (ValueError, TypeError) as error:
            raise UsageError(f"malformed Redis URL {settings.without_password(self.url)!r}: {error}") from None
        clients.reconnect_after_failover(client)
        return client

    def _new_client(self, library: Any, **options: Any) -> Any:
        if self._embedded:
            return clients.embedded_client(self._embedded, library, **_TIMEOUTS, **options)
        return clients.client(self.url, library, **_TIMEOUTS, **options)


def _cause(error: redis.RedisError) -> str:
    """Without the pipelined command, whose arguments are bytes."""
    return one_line(Exception(str(error).rpartition("caused error: ")[2]))
