"""Measure the device's peaks once for its target, and leave the kernels alone that have reached them."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from autotune.fleet.kernel_states import REAL_SEARCH_TRIALS
from autotune.fleet.slices.leased import LeasedKernel
from autotune.model.candidate import Candidate
from autotune.model.submission import Submission
from autotune.model.target import Peaks
from autotune.store import Store
from autotune.system.child import ChildError
from autotune.tune.measure import roofline
from autotune.tune.measure.measurer import Measurer

_TRUSTED_S = 60.0  # how long a fresh measurement may be used to end searches
log = logging.getLogger("autotune")


class Limits:
    """One worker's view of its device's peaks. Its methods are called with the device locked."""

    def __init__(self, store: Store, measurer: Measurer) -> None:
        self._store, self._measurer = store, measurer
        self._has_looked = False
        self._measured_at: float | None = None
        self._was_quiet = False

    def worth_searching(self, kernels: Sequence[LeasedKernel], submission: Submission) -> list[LeasedKernel]:
        """The others are marked, so that this submission plans no more search for them."""
        return [each for each in kernels if submission.insists or not self._leaves_alone(each, submission)]

    def measure_if_unknown(self) -> None:
        """Peaks from a busy machine are measured again by the next worker to start."""
        if not self._has_looked:
            self._has_looked = True
            if (stored := self._stored()) is None or not stored.quiet:
                self._measure()

    def _leaves_alone(self, kernel: LeasedKernel, submission: Submission) -> bool:
        [(record, _)] = self._store.records([kernel.pair])
        record = record or kernel.default
        best = record.candidates[0] if submission.search.tries_recipes else record.plain
        work, peaks = record.work or kernel.default.work, self._stored()
        was_searched = kernel.progress.trials >= REAL_SEARCH_TRIALS
        seems_so = work and peaks and roofline.is_at_limit(work, best.seconds, peaks, was_searched)
        if not (seems_so and self._is_at_limit_here(kernel, best.candidate, was_searched)):
            return False
        log.info("%s: left alone, since it is at the device's limit", kernel.name)
        kernel.save(replace(kernel.progress, at_limit=self._store.now()))
        return True

    def _is_at_limit_here(self, kernel: LeasedKernel, candidate: Candidate, was_searched: bool) -> bool:
        """Stored figures end no search. Peaks may be too low, and a time may be another host's or of warm weights."""
        measurer = self._measurer
        if self._measured_at is None or time.monotonic() - self._measured_at > _TRUSTED_S:
            self._measure()
        if not (self._was_quiet and (peaks := self._stored()) and (work := measurer.work(kernel.instance))):
            return False
        try:
            program = measurer.served(kernel.instance, candidate)
        except ChildError:
            return False
        measurer.floor_s()
        seconds = measurer.time_together(kernel.instance, [program]).get(program.code, 0.0)
        return roofline.is_at_limit(work, seconds, peaks, was_searched)

    def _stored(self) -> Peaks | None:
        return self._store.peaks(self._measurer.device.target).get(self._measurer.cores)

    def _measure(self) -> None:
        fresh = self._measurer.peaks()
        self._measured_at, self._was_quiet = time.monotonic(), bool(fresh and fresh.quiet)
        if fresh:
            self._store.put_peaks(self._measurer.device.target, fresh.raised_to(self._stored()))
