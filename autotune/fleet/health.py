"""A worker whose device is sick leaves the queue, says so, and comes back once a known kernel runs again."""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING

from autotune.fleet.presence import Heartbeat
from autotune.tune.measure.device_lock import DeviceLock
from autotune.tune.measure.measurer import Measurer
from autotune.tune.measure.sandbox import DeviceSick

if TYPE_CHECKING:
    from autotune.monitor.metrics import WorkerMetrics

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 5.0, 120.0
log = logging.getLogger("autotune")


class Health:
    def __init__(
        self, measurer: Measurer, device_lock: DeviceLock, heartbeat: Heartbeat, metrics: WorkerMetrics
    ) -> None:
        self._measurer, self._device_lock, self._heartbeat, self._metrics = measurer, device_lock, heartbeat, metrics
        self._sickness: DeviceSick | None = None
        self._pause_s, self._checked = _FIRST_PAUSE_S, 0.0

    def examine(self) -> None:
        """The self-test at start-up. It comes before the first heartbeat, so nobody counts on a sick worker."""
        try:
            self._measurer.check_device()
        except DeviceSick as error:
            self.fell_sick(error)

    def fell_sick(self, error: DeviceSick) -> None:
        log.error("left the queue: %s", error)
        self._pause_s, self._checked = _FIRST_PAUSE_S, time.monotonic()
        self._set(error)

    def is_fit(self, may_wait: bool) -> bool:
        """Raises DeviceSick where the worker may not wait for the device to recover."""
        if self._sickness and not may_wait:
            raise self._sickness
        if self._sickness and time.monotonic() - self._checked > self._pause_s:
            try:
                with self._device_lock.held():
                    self._measurer.check_device(tries=1)
            except DeviceSick:
                self._pause_s, self._checked = min(2 * self._pause_s, _LONGEST_PAUSE_S), time.monotonic()
            else:
                log.info("rejoined the queue: %s runs the known kernel again", self._measurer.device.name)
                self._measurer.pool.forget_all()  # the compiler may have been the sick part
                self._set(None)
        return self._sickness is None

    def _set(self, sickness: DeviceSick | None) -> None:
        self._sickness = sickness
        self._metrics.sick.set(sickness is not None)
        self._heartbeat.report_sick(sickness is not None)
