"""Promote a kernel's fastest trial: check it, race it, correct the trials by the result, and store a winner."""

from __future__ import annotations

import logging
import socket
from dataclasses import replace

from autotune.compiler.layers import with_layer
from autotune.db import wire
from autotune.fleet.lease import LeaseLost
from autotune.fleet.schedule import Phase, Slice
from autotune.fleet.slices.context import WorkerContext
from autotune.fleet.slices.leased import KILLS_WORKERS, LeasedKernel
from autotune.fleet.slices.recheck import check_holder
from autotune.measure.race import RaceResult
from autotune.search.trials import leader, with_failure, with_ratio
from autotune.types import CHECK_VERSION, Outcome, Record, Submission, Trial, Verdict

_PROMOTE_EARLY = 0.7  # a smaller gain waits until the search ends, since a better one may yet replace it
_MOST_LOST_RACES = 3  # in a row. Races run even after the budget has ended, so their number is limited
_USUAL_ERROR = 1.15  # a winner's trial is corrected only if it was further off, to avoid needless races
log = logging.getLogger("autotune")


def is_due(kernel: LeasedKernel, slice_: Slice, stopping: bool) -> bool:
    """Whether to promote the kernel's finalist now. A large gain does not wait for the search to end."""
    progress = kernel.progress
    urgent = progress.leader < _PROMOTE_EARLY * progress.judged or kernel.lease.cancelled or stopping
    return progress.has_finalist and (slice_.phase is Phase.PROMOTE or urgent)


def promote(context: WorkerContext, kernel: LeasedKernel, submission: Submission) -> None:
    if (saved := kernel.guarded(lambda: _race(context, kernel, submission))) is not None:
        context.announce(kernel, "record", saved=saved)


def _race(context: WorkerContext, kernel: LeasedKernel, submission: Submission) -> float | None:
    """Check and race the finalist. For a new record, returns the share of the default's time that it newly saves.

    If it loses, a runner-up may be the finalist afterwards. The planner then asks for another promotion.
    """
    [(stored, _)] = kernel.store.records([kernel.pair])
    holder = check_holder(kernel, submission)
    trials = kernel.store.trials(kernel.pair)
    finalist = leader(trials)
    if finalist.candidate in (trials[0].candidate, holder and holder.candidate):
        kernel.save(replace(kernel.progress, leader=finalist.ratio, judged=finalist.ratio))
        return None

    if kernel.begin("promotion", finalist.candidate):
        held = holder.candidate if holder else None
        result = kernel.measurer.judge(kernel.instance, finalist.candidate, held, kernel.default.default_s)
    else:
        result = Trial.of(finalist.candidate, Outcome.CRASHED, detail=KILLS_WORKERS)
    if isinstance(result, Trial):
        context.metrics.promotions.labels("failed").inc()
        log.warning("%s: turned down %s: %s", kernel.name, finalist.candidate, result.detail)
        kernel.rewrite(kernel.progress, with_failure(trials, result))
        return None

    context.metrics.promotions.labels("won" if result.won else "lost").inc()
    ratio, to_beat = _ratios(result, trials, holder)
    if not result.won:
        _note_loss(kernel, with_ratio(trials, finalist, max(ratio, to_beat)), to_beat)
        return None
    record = _new_record(kernel, submission, finalist, result)
    if not _store(kernel, record, stored):
        return None
    if 1 / _USUAL_ERROR < ratio / finalist.ratio < _USUAL_ERROR:
        ratio = finalist.ratio
    else:
        trials = with_ratio(trials, finalist, ratio)
    kernel.rewrite(replace(kernel.progress, judged=ratio, races_lost=0, holder_checked=record.created), trials)
    log.info("%s: %.2fx with %s", kernel.name, 1 / result.ratios[0], record.candidate)
    saved = (holder.tuned_s / holder.default_s if holder else 1) - result.ratios[0]
    kernel.store.count_saved(record.target.device, saved * record.default_s * kernel.entry.calls)
    return saved


def _ratios(result: RaceResult, trials: list[Trial], holder: Record | None) -> tuple[float, float]:
    """The finalist's ratio by the race, and the ratio that it had to beat, both comparable with the trials'."""
    if holder is None or len(result.ratios) == 1:
        return result.ratios[0], 1.0
    over_default, over_holder = result.ratios
    own = (
        trial.ratio
        for trial in reversed(trials)
        if (trial.candidate, trial.outcome) == (holder.candidate, Outcome.TIMED)
    )
    to_beat = next(own, over_default / over_holder)
    return over_holder * to_beat, to_beat


def _note_loss(kernel: LeasedKernel, trials: list[Trial], to_beat: float) -> None:
    lost = (kernel.progress.races_lost + 1) % _MOST_LOST_RACES
    judged = to_beat if lost else leader(trials).ratio
    kernel.rewrite(replace(kernel.progress, judged=judged, races_lost=lost), trials)


def _new_record(kernel: LeasedKernel, submission: Submission, finalist: Trial, result: RaceResult) -> Record:
    return replace(
        with_layer(kernel.default, kernel.instance.kernel),
        code=kernel.measurer.program(kernel.instance, finalist.candidate).binary,
        verdict=Verdict.TUNED,
        opts=finalist.opts,
        default_s=result.seconds[0],
        tuned_s=result.seconds[0] * result.ratios[0],
        spread=result.spread,
        strategy=submission.search.strategy,
        host=socket.gethostname(),
        driver=kernel.measurer.device.driver,
        created=kernel.store.now(),
        check=CHECK_VERSION,
    )


def _store(kernel: LeasedKernel, record: Record, before: Record | None) -> bool:
    """Replace `before`, the record from before the race. An import or a planner may have replaced it meanwhile."""
    while True:
        [(current, expected)] = kernel.store.records([kernel.pair])
        if current == record:
            return True  # the write went through, and its reply was lost
        if wire.is_newer(
            Record, expected
        ):  # a later release's record is never replaced, so racing again would not help
            kernel.save(replace(kernel.progress, judged=kernel.progress.leader))
            return False
        if current and current.verdict is Verdict.TUNED and current.candidate != (before and before.candidate):
            kernel.save(kernel.progress)  # the winner stays a finalist, and races the newcomer next
            return False
        if kernel.store.replace_record(record, expected, kernel.lease.token):
            return True
        if not kernel.lease.renew():
            raise LeaseLost(str(kernel.pair))
