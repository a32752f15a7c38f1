"""Measure the device's peaks once for its target, and leave the kernels alone that have reached them."""

from __future__ import annotations

import logging
import time
from dataclasses import replace

from autotune.fleet.slices.leased import LeasedKernel
from autotune.measure import roofline
from autotune.measure.measurer import Measurer
from autotune.store import Store
from autotune.system.cores import usable_cores
from autotune.types import Peaks

_TRUSTED_S = 60.0  # how long a fresh measurement may be used to end searches
log = logging.getLogger("autotune")


class Limits:
    """One worker's view of its device's peaks. Its methods are called with the device locked."""

    def __init__(self, store: Store, measurer: Measurer) -> None:
        self._store, self._measurer = store, measurer
        self._cores = usable_cores() if measurer.device.on_host_cores else 1
        self._has_looked = False
        self._measured_at: float | None = None
        self._was_quiet = False

    def measure_if_unknown(self) -> None:
        """Peaks from a busy machine are measured again by the next worker to start."""
        if not self._has_looked:
            self._has_looked = True
            if (stored := self._stored()) is None or not stored.quiet:
                self._measure()

    def leaves_alone(self, kernel: LeasedKernel) -> bool:
        """Whether the kernel is at its limit. If so, its submission searches it no further.

        The stored peaks may be too low. So they are measured afresh first, and that must find the machine quiet.
        """
        [(record, _)] = self._store.records([kernel.pair])
        timing = replace(record or kernel.default, work=kernel.default.work)
        if not ((peaks := self._stored()) and roofline.is_at_limit(timing, peaks)):
            return False
        if self._measured_at is None or time.monotonic() - self._measured_at > _TRUSTED_S:
            peaks = self._measure() or peaks
        if not (self._was_quiet and roofline.is_at_limit(timing, peaks)):
            return False
        log.info("%s: left alone, since it is at the device's limit", kernel.name)
        kernel.save(replace(kernel.progress, at_limit=self._store.now()))
        return True

    def _stored(self) -> Peaks | None:
        return self._store.peaks(self._measurer.device.target).get(self._cores)

    def _measure(self) -> Peaks | None:
        fresh = self._measurer.peaks()
        self._measured_at, self._was_quiet = time.monotonic(), bool(fresh and fresh.quiet)
        if fresh is None:
            return None
        self._cores = fresh.cores
        self._store.put_peaks(self._measurer.device.target, peaks := fresh.raised_to(self._stored()))
        return peaks
