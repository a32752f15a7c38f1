"""Every Prometheus series. Labels are bounded: none holds a kernel key or a submission id."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, start_http_server

from autotune.errors import AutotuneError
from autotune.types import Outcome, Target, Trial

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class WorkerMetrics:
    def __init__(self, device: str, target: Target) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace="autotune", registry=registry)
        info = Gauge("autotune_worker_info", "A worker's target.", ("device", "model", "compiler"), registry=registry)
        info.labels(device, target.model, target.compiler).set(1)
        self._trials = Counter("autotune_trials", "Candidates tried.", ("outcome",), registry=registry)
        self._compile = Histogram(
            "autotune_compile_seconds",
            "CPU time to lower and compile a candidate.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._run = Histogram(
            "autotune_measure_seconds", "Time to run, time and check a candidate.", buckets=_SECONDS, registry=registry
        )
        self.slices = Counter("autotune_slices", "Slices run.", ("phase",), registry=registry)
        self._busy = Counter("autotune_busy_seconds", "Time spent in slices.", registry=registry)
        self.promotions = Counter("autotune_promotions", "Finalists judged.", ("result",), registry=registry)
        for outcome in Outcome:
            self._trials.labels(outcome.name.lower())

    def count(self, trial: Trial, measure_s: float) -> None:
        self._trials.labels(trial.outcome.name.lower()).inc()
        if trial.binary:
            self._compile.observe(trial.compile_s)
            self._run.observe(measure_s)

    @contextlib.contextmanager
    def busy_time(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._busy.inc(time.monotonic() - start)

    def serve(self, host: str, port: int) -> None:
        try:
            start_http_server(port, host, self.registry)
        except OSError as error:
            raise AutotuneError(f"cannot serve metrics on {host}:{port}: {error.strerror or error}") from None
