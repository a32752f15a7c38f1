"""The RQ worker loop, with planning before each dequeue and a stop that never waits long."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Callable
from typing import Any

import redis
from rq import Queue, SimpleWorker
from rq.exceptions import DequeueTimeout, StopRequested
from rq.timeouts import BaseDeathPenalty

from autotune.errors import one_line
from autotune.fleet.jobs import Msgpack, SliceJob
from autotune.fleet.schedule import Slice

GRACE_S = 7  # how long a stopping worker may take to promote what its slice has found
log = logging.getLogger("autotune")


class Abandoned(BaseException):
    """Raised in a slice that is still running when the worker's grace is over."""


class _NoPenalty(BaseDeathPenalty):
    """The sandbox and the pool time every step. RQ's alarm could only fire in the middle of one."""

    def setup_death_penalty(self) -> None:
        pass

    def cancel_death_penalty(self) -> None:
        pass


class Consumer(SimpleWorker):
    """Runs jobs in this process: RQ's default worker forks for each, which would lose the sandbox."""

    death_penalty_class = _NoPenalty

    def __init__(self, queue: Queue, plan: Callable[[], bool], handler: Callable[[Slice], None], burst: bool) -> None:
        super().__init__([queue], connection=queue.connection, job_class=SliceJob, serializer=Msgpack, worker_ttl=30)
        self._plan, self._handler, self._burst = plan, handler, burst
        self._idle = False
        self.stopping = False
        self.failure: Exception | None = None

    def serve(self) -> None:
        """Returns when stopped, or in burst mode when the work is done. Raises what RQ would only log."""
        for name in ("rq.worker", "rq.job", "rq.queue", "rq.registry"):
            logging.getLogger(name).disabled = True
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)}
        try:
            self.work()
        finally:
            signal.alarm(0)
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if self.failure:
            raise self.failure

    def request_stop(self, signum: int, frame: Any) -> None:
        again, self.stopping = self.stopping, True
        if self._idle:
            raise StopRequested
        if again:
            raise Abandoned
        signal.signal(signal.SIGALRM, self.request_stop)
        signal.alarm(GRACE_S)

    def subscribe(self) -> None:
        """RQ's remote commands are not served: cancelling is a flag that slices read."""

    def dequeue_job_and_maintain_ttl(self, timeout: int | None, max_idle_time: int | None = None) -> Any:
        while not self.stopping:
            try:
                self.heartbeat()
                if self.should_run_maintenance_tasks:
                    self.run_maintenance_tasks()
                if not self._plan() and self._burst:
                    break
                if found := self._dequeue():
                    return found
            except (redis.ConnectionError, redis.TimeoutError) as error:
                log.warning("Redis is away, still trying: %s", one_line(error))
                time.sleep(1)
            except StopRequested:
                break
            except Exception as error:
                self.failure = error
                break
        return None

    def execute_job(self, job: Any, queue: Queue) -> None:
        job.handler, job.origin = self._handler, queue.name
        try:
            super().execute_job(job, queue)
        except (redis.ConnectionError, redis.TimeoutError) as error:
            log.warning("Redis is away, and a slice was dropped: %s", one_line(error))

    def handle_exception(self, job: Any, *exc_info: Any) -> None:
        if isinstance(exc_info[1], redis.ResponseError):
            self.failure, self.stopping = exc_info[1], True  # a full or read-only Redis: every slice would fail
        elif not isinstance(exc_info[1], Abandoned):
            log.warning("set job %s aside: %s", job.id, one_line(exc_info[1]))

    def _dequeue(self) -> Any:
        self._idle = True
        try:
            return Queue.dequeue_any(self.queues, 1, self.connection, job_class=SliceJob, serializer=Msgpack)
        except DequeueTimeout:
            return None
        except (redis.ResponseError, ValueError) as error:
            if isinstance(error, redis.ResponseError) and "WRONGTYPE" not in str(error):
                raise
            log.warning("set a malformed job aside: %s", one_line(error))
            self.connection.delete(self.queues[0].intermediate_queue_key)
            return None
        finally:
            self._idle = False
