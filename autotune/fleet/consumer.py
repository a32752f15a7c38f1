"""The RQ worker loop, with planning before each dequeue and a stop that never waits long."""

from __future__ import annotations

import contextlib
import logging
import signal
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any

import redis
from rq import Queue, SimpleWorker
from rq.exceptions import DequeueTimeout, StopRequested
from rq.timeouts import BaseDeathPenalty

from autotune.errors import AutotuneError, one_line
from autotune.fleet.jobs import Msgpack, SliceJob
from autotune.fleet.schedule import Slice

GRACE_S = 6.0  # how long a stopping worker may take to promote what its slice has found
_HURRY_S = 0.5  # after that, how long each step of leaving may wait on a Redis that is away
_AWAY = (redis.ConnectionError, redis.TimeoutError)
log = logging.getLogger("autotune")


class Outlook(Enum):
    WORK = auto()
    NO_WORK = auto()
    UNFIT = auto()  # this worker must leave the queue alone for now


class Abandoned(BaseException):
    """Raised in whatever is still running when the worker's grace is over."""


class _NoPenalty(BaseDeathPenalty):
    """Turns RQ's job timeout off. The sandbox and the pool already time every step."""

    def setup_death_penalty(self) -> None:
        pass

    def cancel_death_penalty(self) -> None:
        pass


class Consumer(SimpleWorker):
    """Runs jobs in this process: RQ's default worker forks for each, which would lose the sandbox."""

    death_penalty_class = _NoPenalty

    def __init__(
        self, queue: Queue, plan: Callable[[], Outlook], handler: Callable[[Slice, float], None], burst: bool
    ) -> None:
        """`handler` also gets the seconds that the slice waited in the queue."""
        super().__init__([queue], connection=queue.connection, job_class=SliceJob, serializer=Msgpack, worker_ttl=30)
        self._plan, self._handler, self._burst = plan, handler, burst
        self._idle = self._left = False
        self.stopping = False
        self._failure: BaseException | None = None

    @contextlib.contextmanager
    def signals(self) -> Iterator[None]:
        """After SIGTERM or Ctrl-C, whatever is inside ends within a few seconds, even with Redis away."""
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)}
        try:
            with contextlib.suppress(Abandoned, StopRequested):
                yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def serve(self) -> None:
        """Returns when stopped, or in burst mode when the work is done. Raises what RQ would only log."""
        for name in ("rq.worker", "rq.job", "rq.queue", "rq.registry"):
            logging.getLogger(name).disabled = True
        self.work()
        if self._failure:
            raise self._failure
        if not (self._left or self.stopping):
            raise AutotuneError("RQ ended this worker's loop; delete the rq:* keys and start it again")

    def fail(self, error: BaseException) -> None:
        """Stop the worker after this job, and have `serve` raise the error."""
        self._failure, self.stopping = self._failure or error, True

    def request_stop(self, signum: int, frame: Any) -> None:
        again, self.stopping = self.stopping, True
        signal.signal(signal.SIGALRM, self.request_stop)
        signal.setitimer(signal.ITIMER_REAL, _HURRY_S if again else GRACE_S, _HURRY_S)
        if self._idle:
            raise StopRequested
        if again:
            raise Abandoned

    def subscribe(self) -> None:
        """Ignore RQ's remote commands. To cancel a submission, we set a flag that slices read."""

    def check_for_suspension(self, burst: bool) -> None:
        """Ignore `rq suspend`."""

    def increment_total_working_time(self, *_: Any, **__: Any) -> None:
        """Nothing reads it, and RQ would use HINCRBYFLOAT: see `store.ADD_FLOAT`."""

    def heartbeat(self, *args: Any, **options: Any) -> None:
        with self._surviving():
            super().heartbeat(*args, **options)

    def run_maintenance_tasks(self) -> None:
        with self._surviving():
            try:
                super().run_maintenance_tasks()
            except (redis.ResponseError, ValueError) as error:
                log.warning("could not clear RQ's old jobs: %s", one_line(error))
                self.last_cleaned_at = datetime.now(UTC)  # type: ignore[assignment]

    def dequeue_job_and_maintain_ttl(self, timeout: int | None, max_idle_time: int | None = None) -> Any:
        while not self.stopping:
            with self._surviving():
                self.heartbeat()
                if self.should_run_maintenance_tasks:
                    self.run_maintenance_tasks()
                if (outlook := self._plan()) is Outlook.NO_WORK and self._burst:
                    break
                with self._idling():
                    if outlook is Outlook.UNFIT:
                        time.sleep(1)
                    elif found := self._dequeue():
                        return found
        self._left = True
        return None

    def execute_job(self, job: Any, queue: Queue) -> None:
        waited_s = (datetime.now(UTC) - job.enqueued_at).total_seconds() if job.enqueued_at else 0.0
        job.handler, job.origin = lambda slice_: self._handler(slice_, max(0.0, waited_s)), queue.name
        with self._surviving():
            super().execute_job(job, queue)

    def handle_exception(self, job: Any, *exc_info: Any) -> None:
        if isinstance(exc_info[1], redis.ResponseError):
            self.fail(exc_info[1])  # a full Redis, or a role that may not write: every slice would fail
        elif isinstance(exc_info[1], _AWAY):
            log.warning("Redis was away, and a slice was dropped: %s", one_line(exc_info[1]))
        elif not isinstance(exc_info[1], Abandoned):
            log.warning("set job %s aside: %s", job.id, one_line(exc_info[1]))

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """Outlive a Redis that is away, and remember any other error.

        RQ would leave its loop on either, as if all were well.
        """
        try:
            yield
        except _AWAY as error:
            log.getChild("cautions").warning("Redis is away, still trying: %s", one_line(error))
            time.sleep(1)
        except StopRequested:
            pass
        except Exception as error:
            self.fail(error)

    @contextlib.contextmanager
    def _idling(self) -> Iterator[None]:
        self._idle = True
        try:
            yield
        finally:
            self._idle = False

    def _dequeue(self) -> Any:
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
