"""A worker serves one device: plan, take a slice, work on it under a lease, and plan again."""

from __future__ import annotations

import logging
import secrets

from redis import RedisError

from autotune.errors import AutotuneError, FormatError, one_line
from autotune.fleet.consumer import Consumer
from autotune.fleet.lease import Lease, LeaseLost
from autotune.fleet.planner import Planner
from autotune.fleet.presence import Heartbeat
from autotune.fleet.schedule import Slice
from autotune.fleet.submissions import Submissions
from autotune.measure.claim import Claim
from autotune.measure.lab import Lab, Untunable
from autotune.metrics import WorkerMetrics
from autotune.store import Store
from autotune.types import Pair
from autotune.worker.library import Library
from autotune.worker.slices import Bench, SliceRun

REDIS_RETRY_S = 30.0
log = logging.getLogger("autotune")


class Worker:
    def __init__(self, store: Store, lab: Lab) -> None:
        """`lab` is open."""
        self._store, self._lab, self._hardware = store, lab, lab.device.target
        self._submissions = Submissions(store)
        self._claim = Claim(lab.device)
        self._heartbeat = Heartbeat(store, secrets.token_hex(8), self._hardware)
        self.metrics = WorkerMetrics(lab.device.name, self._hardware)
        self._bench = Bench(
            store, self._submissions, lab, Library(store), self.metrics, lambda: self._consumer.stopping
        )

    def serve(self, burst: bool = False, only: str | None = None) -> bool:
        """Work until signalled, or with `burst` until the submissions are done. Returns whether it was signalled."""
        planner = Planner(self._store, self._submissions, self._hardware)
        self._consumer = Consumer(planner.queue, lambda: planner.plan(only), self._work_on, burst)
        with self._heartbeat, self._claim.renewed():
            log.info("serving %s", self._hardware)
            self._consumer.serve()
        return self._consumer.stopping

    def _work_on(self, piece: Slice) -> None:
        submission, ledger = self._submissions.get(piece.submission), self._submissions.ledger(piece.submission)
        if piece.entry not in range(len(submission.entries)):
            raise FormatError("the job names a kernel that its submission does not have")
        pair = Pair.of(submission.entries[piece.entry], self._hardware)
        with self._claim.held(give_up=self._bench.stopping) as claimed:
            account = ledger.accounts.get(self._hardware.key)
            lease = Lease(self._store, pair, self._hardware, (submission.id, *piece.payers))
            if not claimed or ledger.cancelled or account is None or account.finished or not lease.acquire():
                return  # jobs are disposable: the planner will say if this one is still wanted
            self.metrics.slices.labels(piece.phase.value).inc()
            run = SliceRun(self._bench, submission, piece, pair, lease)
            try:
                with self._heartbeat.renewing(lease.renew), self.metrics.busy_time():
                    self._guarded(run)
            except LeaseLost:
                log.warning("lost the lease on %s, and left the kernel to another worker", pair.kernel[:12])
            finally:
                lease.release()

    def _guarded(self, run: SliceRun) -> None:
        """A kernel that cannot be tuned fails alone. A device that no longer opens ends the worker."""
        try:
            run.run()
        except (LeaseLost, RedisError):
            raise
        except (Untunable, FormatError) as error:
            run.fail(str(error))
        except AutotuneError as error:
            self._consumer.failure, self._consumer.stopping = error, True
        except Exception as error:
            log.debug("a slice failed", exc_info=True)
            run.fail(f"an internal error stopped its search: {type(error).__name__}: {one_line(error)}")
