"""Every Prometheus series. Labels are bounded: none holds a kernel key or a submission id."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from autotune.errors import AutotuneError
from autotune.model.target import Target
from autotune.model.trial import Outcome, Trial

if TYPE_CHECKING:
    from autotune.monitor.snapshot import Snapshot

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class WorkerMetrics:
    def __init__(self, device: str, target: Target) -> None:
        self.registry = registry = CollectorRegistry()

        def series(kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Any:
            return kind(f"autotune_{name}", meaning, labels, registry=registry, **options)

        ProcessCollector(namespace="autotune", registry=registry)
        info = series(Gauge, "worker_info", "A worker's target.", "device", "model", "compiler")
        info.labels(device, target.model, target.compiler).set(1)
        self.sick = series(Gauge, "device_sick", "1 while the device fails a known kernel.")
        self.promotions = series(Counter, "promotions", "Finalists judged.", "result")
        self._trials = series(Counter, "trials", "Candidates tried.", "outcome")
        self._slices = series(Counter, "slices", "Slices run.", "phase")
        self._busy = series(Counter, "busy_seconds", "Time spent in slices.")
        self._device_busy = series(Counter, "device_busy_seconds", "Time in which the sandbox used the device.")
        self._compile = series(Histogram, "compile_seconds", "CPU time to compile a candidate.", buckets=_SECONDS)
        self._run = series(Histogram, "measure_seconds", "Time to run, time and check one.", buckets=_SECONDS)
        self._wait = series(Histogram, "queue_wait_seconds", "How long a slice was queued.", buckets=(*_SECONDS, 300))
        for outcome in Outcome:
            self._trials.labels(outcome.name.lower())
        for result in ("won", "lost", "failed"):
            self.promotions.labels(result)

    def count(self, trial: Trial, measure_s: float) -> None:
        self._trials.labels(trial.outcome.name.lower()).inc()
        if trial.code:
            self._compile.observe(trial.compile_s)
            self._run.observe(measure_s)

    @contextlib.contextmanager
    def slice(self, phase: str, waited_s: float, device_seconds: Callable[[], float]) -> Iterator[None]:
        self._slices.labels(phase).inc()
        self._wait.observe(waited_s)
        start, device_start = time.monotonic(), device_seconds()
        try:
            yield
        finally:
            self._busy.inc(time.monotonic() - start)
            self._device_busy.inc(device_seconds() - device_start)

    def serve(self, host: str, port: int) -> None:
        try:
            start_http_server(port, host, self.registry)
        except OSError as error:
            raise AutotuneError(f"cannot serve metrics on {host}:{port}: {error.strerror or error}") from None


class FleetMetrics(Collector):
    """The exporter's series, read from Redis at each scrape."""

    def __init__(self, take_snapshot: Callable[[], Snapshot | None]) -> None:
        self._take_snapshot = take_snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot = self._take_snapshot()
        yield _family("redis_up", "1 if the exporter can read Redis.", "", {(): snapshot is not None})
        if snapshot is not None:
            yield from _work(snapshot)
            yield from _results(snapshot)


def _work(snapshot: Snapshot) -> Iterator[Metric]:
    workers = collections.Counter((*_hardware(w.target), "sick" if w.sick else "live") for w in snapshot.workers)
    depths: dict[tuple[str, ...], float] = collections.defaultdict(float)
    ages: dict[tuple[str, ...], float] = collections.defaultdict(float)
    for target, backlog in snapshot.queues.items():
        workers.update({(*_hardware(target), state): 0 for state in ("live", "sick")})
        depths[_hardware(target)] += backlog.depth
        ages[_hardware(target)] = max(ages[_hardware(target)], backlog.oldest_s)
    yield _family("workers", "Workers with a heartbeat.", "device model state", workers)
    yield _family("queue_depth", "Slices in the queue.", "device model", depths)
    yield _family("queue_oldest_seconds", "How long the next slice has been queued.", "device model", ages)
    # Zeros too, so that a quiet fleet's graphs are flat and not empty.
    kinds = {"any", *(target.device for target in snapshot.queues), *(device for device, _ in snapshot.submissions)}
    counts = {(kind, state): snapshot.submissions[kind, state] for kind in kinds for state in ("waiting", "running")}
    yield _family("submissions", "Open submissions; a waiting one has no worker.", "device state", counts)
    waits = {(kind,): snapshot.longest_wait_s.get(kind, 0) for kind in kinds}
    yield _family("submission_wait_seconds", "The age of the oldest waiting submission.", "device", waits)
    spent = {(kind,): snapshot.spent_s.get(kind, 0) for kind in kinds}
    yield _family("open_spent_seconds", "The worker time that the open submissions have had.", "device", spent)


def _results(snapshot: Snapshot) -> Iterator[Metric]:
    kinds = {target.device for target in snapshot.queues}.union(*snapshot.totals.values())

    def totals(name: str, *labels: str) -> dict[tuple[str, ...], float]:
        return {(kind, *labels): snapshot.totals.get(name, {}).get(kind, 0) for kind in kinds}

    yield _family("records", "Records in the store.", "device", totals("records"))
    saved = "Seconds taken off one run of each workload, summed over the promotions."
    yield _family("model_seconds_saved", saved, "device", totals("saved"), CounterMetricFamily)
    lookups = totals("hit", "hit") | totals("miss", "miss")
    yield _family("lookups", "Kernels that users' processes looked up.", "device result", lookups, CounterMetricFamily)


def _hardware(target: Target) -> tuple[str, str]:
    return target.device, target.model


def _family(name: str, meaning: str, labels: str, values: Mapping[Any, float], kind: Any = GaugeMetricFamily) -> Metric:
    family = kind(f"autotune_{name}", meaning, labels=labels.split())
    for label_values, value in sorted(values.items()):
        family.add_metric(label_values, value)
    return family
