"""A worker serves one device: plan, take a slice, work on it under a lease, and plan again."""

from __future__ import annotations

import logging
import socket

from redis import RedisError

from autotune.errors import AutotuneError, FormatError, one_line
from autotune.fleet.consumer import Abandoned, Consumer, Outlook
from autotune.fleet.lease import Lease, LeaseLost
from autotune.fleet.planner import Planner
from autotune.fleet.presence import Heartbeat, Presence
from autotune.fleet.schedule import Slice
from autotune.fleet.submissions import Submissions
from autotune.measure.claim import Claim
from autotune.measure.lab import Lab, Untunable
from autotune.measure.sandbox import DeviceSick
from autotune.metrics import WorkerMetrics
from autotune.store import Store
from autotune.types import Pair
from autotune.worker.health import Health
from autotune.worker.library import Library
from autotune.worker.slices import Bench, SliceRun

REDIS_RETRY_S = 30.0
log = logging.getLogger("autotune")


class Worker:
    def __init__(self, store: Store, lab: Lab, metrics_address: str = "") -> None:
        """`lab` is open."""
        self._store, self._hardware = store, lab.device.target
        self._submissions = Submissions(store)
        self._claim = Claim(lab.device)
        self._heartbeat = Heartbeat(
            store, Presence(self._hardware, lab.device.name, socket.gethostname(), metrics_address)
        )
        self.metrics = WorkerMetrics(lab.device.name, self._hardware)
        self._health = Health(lab, self._claim, self._heartbeat, self.metrics)
        self._bench = Bench(
            store, self._submissions, lab, Library(store), self.metrics, lambda: self._consumer.stopping
        )

    def serve(self, burst: bool = False, only: str | None = None) -> bool:
        """Work until signalled, or with `burst` until the submissions are done. Returns whether it was signalled."""
        planner = Planner(self._store, self._submissions, self._hardware)

        def plan() -> Outlook:
            if not self._health.is_fit(may_wait=not burst):
                return Outlook.UNFIT
            return Outlook.WORK if planner.plan(only) else Outlook.NO_WORK

        self._consumer = Consumer(planner.queue, plan, self._work_on, burst)
        with self._consumer.signals(), self._heartbeat, self._claim.renewed():
            log.info("serving %s", self._hardware)
            self._consumer.serve()
        return self._consumer.stopping

    def _work_on(self, piece: Slice, waited_s: float) -> None:
        submission, ledger = self._submissions.get(piece.submission), self._submissions.ledger(piece.submission)
        if piece.entry not in range(len(submission.entries)):
            raise FormatError("the job names a kernel that its submission does not have")
        pair = Pair.of(submission.entries[piece.entry], self._hardware)
        with self._claim.held(give_up=self._bench.stopping) as claimed:
            account = ledger.accounts.get(self._hardware.key)
            lease = Lease(self._store, pair, self._hardware, (submission.id, *piece.payers))
            if not claimed or ledger.cancelled or account is None or account.finished or not lease.acquire():
                return  # jobs are disposable: the planner will say if this one is still wanted
            run, counted = SliceRun(self._bench, submission, piece, pair, lease), self.metrics.slice
            try:
                with (
                    self._heartbeat.renewing(lease.renew),
                    counted(piece.phase, waited_s, self._bench.lab.device_seconds),
                ):
                    self._guarded(run)
            except LeaseLost:
                log.warning("lost the lease on %s, and left the kernel to another worker", pair.kernel[:12])
            except Abandoned:
                lease.retract()
                raise
            finally:
                lease.release()

    def _guarded(self, run: SliceRun) -> None:
        """A kernel that cannot be tuned fails alone. A sick device fails none."""
        try:
            run.run()
        except (LeaseLost, RedisError):
            raise
        except DeviceSick as error:
            self._health.fell_sick(error)
        except (Untunable, FormatError) as error:
            run.fail(str(error))
        except (AutotuneError, OSError) as error:  # this machine's trouble, such as a full disk, and not the kernel's
            self._consumer.fail(error)
        except Exception as error:
            log.debug("a slice failed", exc_info=True)
            run.fail(f"an internal error stopped its search: {type(error).__name__}: {one_line(error)}")
