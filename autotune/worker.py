"""A worker serves one device: it takes a slice, proposes, measures, records, promotes, and plans the next.

Each step is a module of fleet/slices.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import socket
import time
from collections.abc import Iterator

from autotune.errors import AutotuneError, FormatError
from autotune.fleet import budget, presence
from autotune.fleet.consumer import Abandoned, Consumer, Outlook
from autotune.fleet.health import Health
from autotune.fleet.lease import Lease, LeaseHolder, LeaseLost
from autotune.fleet.planner import Planner
from autotune.fleet.presence import Activity, Heartbeat, Presence
from autotune.fleet.schedule import Phase, Slice
from autotune.fleet.slices import baseline, guessing, promotion
from autotune.fleet.slices.context import WorkerContext
from autotune.fleet.slices.history_cache import HistoryCache
from autotune.fleet.slices.leased import LeasedKernel
from autotune.fleet.slices.limits import Limits
from autotune.fleet.slices.searching import SliceSearch
from autotune.fleet.submissions import Submissions
from autotune.model.progress import Progress
from autotune.model.record import Pair
from autotune.model.submission import Submission
from autotune.monitor.metrics import WorkerMetrics
from autotune.store import Store
from autotune.tune.measure.deadline import OutOfTime
from autotune.tune.measure.device_lock import DeviceLock
from autotune.tune.measure.measurer import Measurer
from autotune.tune.measure.sandbox import DeviceSick
from autotune.tune.search.proposers import Proposers

REDIS_RETRY_S = 30.0
IDLE_S = 10.0  # a worker that has had no slice for this long lets go of its device
_PLANNING_S = 0.5  # a shorter pause between two slices went to planning, and is charged to the second
log = logging.getLogger("autotune")


class Worker:
    def __init__(self, store: Store, measurer: Measurer, metrics_address: str = "") -> None:
        """The measurer must already be open."""
        self._store, self._hardware = store, measurer.device.target
        self._submissions = Submissions(store)
        self._planner = Planner(store, self._submissions, self._hardware)
        self._device_lock = DeviceLock(measurer.device)
        where = measurer.device.name, socket.gethostname(), metrics_address
        self._heartbeat = Heartbeat(store, Presence(self._hardware, *where, pid=os.getpid(), activity=Activity()))
        self._limits = Limits(store, measurer)
        self.metrics = WorkerMetrics(measurer.device.name, self._hardware)
        self._health = Health(measurer, self._device_lock, self._heartbeat, self.metrics)
        self._measurer, self._busy_until = measurer, time.monotonic()

    def serve(self, burst: bool = False, only: str | None = None) -> bool:
        """Work until signalled, or with `burst` until the submissions are done. Returns whether it was signalled."""
        plan = functools.partial(self._plan, only, burst)
        self._consumer = consumer = Consumer(self._planner.queue, plan, self._work_on, burst)
        self._health.examine()
        histories, measurer = HistoryCache(self._store, self._hardware), self._measurer
        with Proposers.beside(measurer) as proposers, consumer.signals(), self._heartbeat, self._device_lock.renewed():
            self._context = WorkerContext(
                self._store, self._submissions, measurer, histories, self.metrics, proposers, lambda: consumer.stopping
            )
            log.info("serving %s", self._hardware)
            if mixed := presence.of_another_release(self._store):
                log.getChild("cautions").warning("%s", mixed)
            consumer.serve()
        return consumer.stopping

    def _work_on(self, slice_: Slice, waited_s: float) -> None:
        """A slice's whole life. A step that fails for one kernel leaves the others to go on."""
        context, submission = self._context, self._submissions.get(slice_.submission)
        with self._take(submission, slice_, waited_s) as kernels:
            ready = [kernel for kernel in kernels if baseline.make_ready(context, kernel, submission, slice_)]
            if kernels:
                self._limits.measure_if_unknown()
            if guessed := [kernel for kernel in ready if guessing.is_due(kernel, submission)]:
                guessing.race_in_turn(context, guessed, submission, slice_)
                return
            wanted = self._limits.worth_searching(ready, submission) if slice_.phase is Phase.SEARCH else []
            search = SliceSearch(context, submission, slice_, wanted)
            for kernel, candidate in search.propose():
                if trial := search.measure(kernel, candidate):
                    search.record(kernel, trial)
                    if slice_.one_each and promotion.is_due(kernel, slice_, stopping=False):
                        search.feed_the_pool()
                        promotion.promote(context, kernel, submission)  # while its buffers are loaded
            search.end()
            for kernel in ready:
                if promotion.is_due(kernel, slice_, context.stopping()):
                    search.keep_the_pool_busy()
                    promotion.promote(context, kernel, submission)

    def _plan(self, only: str | None, burst: bool) -> Outlook:
        """Queue the next slices. The consumer calls it before it waits for each one."""
        if time.monotonic() - self._busy_until > IDLE_S:
            self._measurer.sandbox.close()  # it holds the kernels' buffers, and some drivers' lock on the GPU
        if not self._health.is_fit(may_wait=not burst):
            return Outlook.UNFIT
        return Outlook.WORK if self._planner.plan(only) else Outlook.NO_WORK

    @contextlib.contextmanager
    def _take(self, submission: Submission, slice_: Slice, waited_s: float) -> Iterator[list[LeasedKernel]]:
        """Lock the device, and lease the slice's kernels. There are none if the slice is no longer wanted."""
        entries = (*(member.entry for member in slice_.members), *slice_.ahead)
        if any(index not in range(len(submission.entries)) for index in entries):
            raise FormatError("the job names a kernel that its submission does not have")
        ledger = self._submissions.ledger(submission.id)
        account = ledger.accounts.get(self._hardware.key)
        spent_s, cut_off_s = account.spent_s if account else 0.0, budget.cut_off_s(submission)
        with self._device_lock.held(give_up=self._context.stopping) as locked, contextlib.ExitStack() as stack:
            wanted = locked and not ledger.cancelled and account and not account.finished
            wanted = wanted and spent_s < min(slice_.until_s, cut_off_s)
            if kernels := self._lease(submission, slice_, stack) if wanted else []:
                self._context.histories.refresh()
                names = tuple(kernel.name for kernel in kernels)
                activity = Activity(slice_.phase, submission.id, names, kernels[0].progress.started)
                stack.enter_context(self._heartbeat.doing(activity))
                stack.enter_context(self._surviving(kernels))
                stack.enter_context(self.metrics.slice(slice_.phase, waited_s, self._measurer.device_seconds))
                stack.enter_context(self._charged(kernels, cut_off_s - spent_s))
            yield kernels
            for kernel in (kernel for kernel in kernels if kernel.failed_now):
                self._context.announce(kernel, "skipped")

    def _lease(self, submission: Submission, slice_: Slice, stack: contextlib.ExitStack) -> list[LeasedKernel]:
        """Those of the slice's kernels that no other worker holds."""
        kernels, holder, now = [], LeaseHolder(), self._store.now()
        if holder.charged_until - self._busy_until < _PLANNING_S:
            holder.charged_until = self._busy_until
        for member in slice_.members:
            entry = submission.entries[member.entry]
            pair = Pair.of(entry, self._hardware)
            lease = Lease(self._store, pair, self._hardware, (submission.id, *member.payers), holder)
            if lease.acquire():
                stack.callback(lease.release)
                stack.enter_context(self._heartbeat.renewing(lease.renew))
                kernels.append(LeasedKernel(self._store, self._measurer, lease, entry, pair, Progress(started=now)))
        return kernels

    @contextlib.contextmanager
    def _charged(self, kernels: list[LeasedKernel], most_s: float) -> Iterator[None]:
        """Charge all of a slice's time to the budget, and cut the slice short after this long."""
        try:
            with self._measurer.deadline.after(most_s):
                yield
        except OutOfTime:
            for kernel in kernels:
                kernel.lease.retract()
        kernels[0].lease.charge()

    @contextlib.contextmanager
    def _surviving(self, kernels: list[LeasedKernel]) -> Iterator[None]:
        """Handle what ends a whole slice. The planner will queue whatever it left undone."""
        try:
            yield
        except LeaseLost as error:
            log.warning("lost the lease on %.12s, and left the kernel to another worker", error)
        except DeviceSick as error:
            self._health.fell_sick(error)
        except (AutotuneError, OSError) as error:  # this machine's trouble, such as a full disk
            self._consumer.fail(error)
        except Abandoned:
            for kernel in kernels:
                kernel.lease.retract()
            raise
        finally:
            self._busy_until = time.monotonic()
