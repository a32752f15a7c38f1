"""What a slice does: time a kernel's default, search it for a while, or promote its finalist."""

from __future__ import annotations

import contextlib
import functools
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from autotune import search
from autotune.compiler.program import DeviceInfo, Subject
from autotune.errors import FormatError
from autotune.fleet import standing
from autotune.fleet.lease import Lease
from autotune.fleet.schedule import Phase, Slice
from autotune.fleet.submissions import Submissions
from autotune.learn.model import History
from autotune.measure.lab import Lab, Untunable
from autotune.measure.sandbox import DeviceSick
from autotune.metrics import WorkerMetrics
from autotune.search.explorer import Explorer
from autotune.search.problem import leader
from autotune.store import Store
from autotune.types import Anatomy, Entry, Opts, Outcome, Pair, Progress, Record, Submission, Trial, Verdict, show_opts
from autotune.worker.library import Library

_PROMOTE_EARLY = 0.7  # a smaller gain waits until the search ends, since a better one may yet replace it
_KILLS_WORKERS = "it took two workers down"
log = logging.getLogger("autotune")


@dataclass(frozen=True)
class Bench:
    """What a worker lends to each of its slices."""

    store: Store
    submissions: Submissions
    lab: Lab
    library: Library
    metrics: WorkerMetrics
    stopping: Callable[[], bool]


def default_record(
    device: DeviceInfo, entry: Entry, anatomy: Anatomy, trial: Trial, seconds: float, now: float
) -> Record:
    return Record(
        kernel=entry.kernel,
        target=device.target.with_flags(entry.flags),
        verdict=Verdict.UNSEARCHED,
        opts=trial.opts,
        default_s=seconds,
        tuned_s=seconds,
        flops=anatomy.flops,
        label=entry.label,
        shape=entry.shape,
        host=socket.gethostname(),
        driver=device.driver,
        created=now,
    )


@functools.lru_cache(maxsize=16)
def _caution_once(text: str) -> None:
    log.getChild("cautions").warning("%s", text)  # `tune` prints these too, since its report does not


class SliceRun:
    def __init__(self, bench: Bench, submission: Submission, piece: Slice, pair: Pair, lease: Lease) -> None:
        self._bench, self._submission, self._piece, self._pair, self._lease = bench, submission, piece, pair, lease
        self._entry = submission.entries[piece.entry]
        self._progress = Progress(started=bench.store.now())

    def run(self) -> None:
        bench = self._bench
        known = standing.current(bench.store.progress([self._pair])[0], self._submission)
        if known and known.failure:
            return
        self._subject = self._subject_of(self._entry)
        history = bench.library.history(self._pair, known)
        if known is None or history is None:
            self._time_default()
            return
        self._progress, trials = known, list(history.trials)
        if self._piece.phase is Phase.SEARCH:
            trials = self._search(history)
        urgent = self._progress.leader < _PROMOTE_EARLY * self._progress.judged or self._interrupted()
        if self._progress.has_finalist and (self._piece.phase is Phase.PROMOTE or urgent):
            self._promote(trials, history.default_s)

    def fail(self, reason: str) -> None:
        log.warning("skipped %s: %s", self._name, reason)
        self._save(replace(self._progress, failure=reason, started=self._bench.store.now()))
        self._announce("skipped")

    def _time_default(self) -> None:
        lab, entry = self._bench.lab, self._entry
        lab.prepare(self._subject)
        for index in self._piece.ahead:
            with contextlib.suppress(FormatError):  # its own slice will say so
                lab.prepare(self._subject_of(self._submission.entries[index]))
        if not self._begin("default"):
            raise Untunable(f"its default failed: {_KILLS_WORKERS}")
        anatomy, trial, seconds = lab.baseline(self._subject)
        default = default_record(lab.device, entry, anatomy, trial, seconds, self._progress.started)
        self._progress = replace(self._progress, default=default)
        self._lease.save(self._progress, trial, anatomy)

    def _search(self, history: History) -> list[Trial]:
        piece, how, end = self._piece, self._submission.search, time.monotonic() + self._piece.seconds
        explorer, ahead = self._explorer(self._pair, self._subject, history), list(2 * piece.ahead)

        def use_idle_processes() -> None:
            while ahead and self._bench.lab.pool.has_room():
                self._compile_ahead(self._submission.entries[ahead.pop(0)])

        explorer.feed(lambda promise: promise >= piece.floor)
        self._bench.lab.prepare_reference(self._subject)
        may_leave = False  # a slice makes one trial at least, so that a search always moves on
        while (opts := explorer.next_ready(self._interrupted, use_idle_processes, may_leave)) is not None:
            self._try(explorer, opts)
            may_leave = bool(piece.ahead)
            if time.monotonic() < end and not self._interrupted():
                explorer.feed(lambda promise: promise >= piece.floor)
        use_idle_processes()
        promise = explorer.promise()
        promises = {**self._progress.promise, how.key: 0.0 if promise is None else max(promise, 1e-12)}
        self._save(replace(self._progress, promise=promises))
        self._lease.list_as_searched()
        return explorer.trials

    def _explorer(self, pair: Pair, subject: Subject, history: History) -> Explorer:
        bench, how = self._bench, self._submission.search
        relatives = bench.library.relatives(pair, bench.lab.device.target.device, history.landscape)
        checkpoint = bench.submissions.checkpoint(self._submission.id)
        if caution := search.caution(how.strategy, checkpoint, bench.lab.device.target.device):
            _caution_once(caution)
        return Explorer(bench.lab, subject, history, how, search.load(how.strategy, checkpoint), relatives)

    def _compile_ahead(self, entry: Entry) -> None:
        pair = Pair.of(entry, self._bench.lab.device.target)
        if history := self._bench.library.history(pair, self._bench.store.progress([pair])[0]):
            with contextlib.suppress(FormatError):  # its own slice will say so
                self._explorer(pair, self._subject_of(entry), history).compile_ahead()

    def _try(self, explorer: Explorer, opts: Opts) -> None:
        start = time.monotonic()
        if self._begin("trial", opts):
            trial = explorer.measure(opts)
        else:
            explorer.trials.append(trial := Trial(opts, Outcome.CRASHED, detail=_KILLS_WORKERS))
        self._bench.metrics.count(trial, time.monotonic() - start)
        log.debug("%s: %s %.3f %s %s", self._name, trial.outcome, trial.ratio, show_opts(opts), trial.detail)
        self._save(
            replace(self._progress, trials=self._progress.trials + 1, leader=leader(explorer.trials).ratio), trial
        )

    def _promote(self, trials: list[Trial], default_s: float) -> None:
        bench, finalist = self._bench, leader(trials)
        [(holder, expected)] = bench.store.records([self._pair])
        held = holder.opts if holder and holder.verdict is Verdict.TUNED else None
        if finalist.opts != held:
            if self._begin("promotion", finalist.opts):
                result = bench.lab.judge(self._subject, finalist.opts, held, default_s)
            else:
                result = Trial(finalist.opts, Outcome.CRASHED, detail=_KILLS_WORKERS)
            if isinstance(result, Trial):
                bench.metrics.promotions.labels("failed").inc()
                log.warning("%s: turned down %s: %s", self._name, show_opts(finalist.opts), result.detail)
                self._save(replace(self._progress, leader=leader([*trials, result]).ratio), result)
                return
            bench.metrics.promotions.labels("won" if result.won else "lost").inc()
            if result.won:
                self._record(finalist.opts, result.seconds[0], result.ratios[0], result.spread, holder, expected)
        self._save(replace(self._progress, judged=self._progress.leader))

    def _record(
        self, opts: Opts, default_s: float, ratio: float, spread: float, holder: Record | None, expected: bytes
    ) -> None:
        assert self._progress.default is not None
        record = replace(
            self._progress.default,
            verdict=Verdict.TUNED,
            opts=opts,
            default_s=default_s,
            tuned_s=default_s * ratio,
            spread=spread,
            strategy=self._submission.search.strategy,
            host=socket.gethostname(),
            driver=self._bench.lab.device.driver,
            created=self._bench.store.now(),
        )
        if self._bench.store.replace_record(record, expected, self._lease.token):
            log.info("%s: %.2fx with %s", self._name, 1 / ratio, show_opts(opts))
            saved = (holder.tuned_s / holder.default_s if holder else 1) - ratio
            self._bench.store.count_saved(record.target.device, saved * default_s * self._entry.calls)
            self._announce("record", saved=saved)

    def _begin(self, what: str, opts: Opts = ()) -> bool:
        """False if two workers began this run and never came back: it takes workers, or their devices, down."""
        if (attempt := self._lease.start(what, opts)) == 2:
            try:
                self._bench.lab.check_device()  # only a device that was sound just before may be the second witness
            except DeviceSick:
                self._lease.retract()
                raise
        return attempt <= 2

    def _save(self, progress: Progress, trial: Trial | None = None) -> None:
        self._progress = progress
        self._lease.save(progress, trial)

    def _announce(self, kind: str, **figures: float) -> None:
        submissions, hardware = self._bench.submissions, self._bench.lab.device.target
        for submission_id in (self._submission.id, *self._piece.payers):
            account = submissions.ledger(submission_id).accounts.get(hardware.key)
            spent_s = account.spent_s if account else 0.0
            submissions.announce(submission_id, kind, hardware, self._entry.kernel, None, spent_s=spent_s, **figures)

    def _subject_of(self, entry: Entry) -> Subject:
        return Subject(self._bench.store.kernel(entry.kernel), entry.flags, entry.bindings)

    def _interrupted(self) -> bool:
        return self._lease.cancelled or self._bench.stopping()

    @property
    def _name(self) -> str:
        return f"{self._entry.label} {self._entry.shape}"
