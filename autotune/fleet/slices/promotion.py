"""Promote a kernel's fastest trial: check it, race it, correct the trials by the result, and store a winner.

Plain opts and recipes each have a finalist, since a record holds the best of both.
"""

from __future__ import annotations

import logging
import socket
import time
from dataclasses import replace

from autotune.compiler import version
from autotune.compiler.kernel.layers import with_layer
from autotune.db import wire
from autotune.fleet.lease import LeaseLost
from autotune.fleet.schedule import Phase, Slice
from autotune.fleet.slices.context import WorkerContext
from autotune.fleet.slices.leased import KILLS_WORKERS, LeasedKernel
from autotune.fleet.slices.recheck import check_holder
from autotune.model.candidate import OPTS, Candidate
from autotune.model.progress import Progress, Standing
from autotune.model.record import CHECK_VERSION, Record, Verdict, Verified
from autotune.model.submission import Submission
from autotune.model.trial import Outcome, Trial
from autotune.tune.measure.race import RaceResult
from autotune.tune.search.trials import leader, with_failure, with_leaders, with_ratio

_PROMOTE_EARLY = 0.7  # a smaller gain waits until the search ends, since a better one may yet replace it
_MOST_LOST_RACES = 3  # in a row. After that, the runners-up are taken to be no better
_USUAL_ERROR = 1.15  # a winner's trial is corrected only if it was further off, to avoid needless races
log = logging.getLogger("autotune")


def is_due(kernel: LeasedKernel, slice_: Slice, stopping: bool) -> bool:
    """Whether to promote the kernel's finalist now. A large gain does not wait for the search to end."""
    progress = kernel.progress
    urgent = progress.best < _PROMOTE_EARLY * min(each.judged for each in progress.standings)
    urgent = urgent or kernel.lease.cancelled or stopping
    return progress.has_finalist and (slice_.phase is Phase.PROMOTE or urgent)


def promote(
    context: WorkerContext, kernel: LeasedKernel, submission: Submission, finalist: Trial | None = None
) -> None:
    """With no finalist given, it is the fastest trial that is worth a race."""
    if (saved := kernel.guarded(lambda: _race(context, kernel, submission, finalist))) is not None:
        context.announce(kernel, "record", saved=saved)


def _race(context: WorkerContext, kernel: LeasedKernel, submission: Submission, finalist: Trial | None) -> float | None:
    """Check and race the finalist. For a new record, returns the share of the default's time that it newly saves.

    If it loses, a runner-up may be the finalist afterwards. The planner then asks for another promotion.
    """
    [(stored, _)] = kernel.store.records([kernel.pair])
    holder = check_holder(kernel, submission)
    trials = kernel.store.trials(kernel.pair)
    finalist = finalist or leader(trials, with_leaders(kernel.progress, trials).finalist_sort or OPTS)
    if finalist.candidate in (trials[0].candidate, *(holder.winners if holder else ())):
        kernel.save(_judged(with_leaders(kernel.progress, trials), finalist, finalist.ratio))
        return None

    held, start = _rival(kernel, finalist, holder), time.monotonic()
    if kernel.begin("promotion", finalist.candidate):
        result = kernel.measurer.judge(kernel.instance, finalist.candidate, held, kernel.default.default_s)
    else:
        result = Trial.of(finalist.candidate, Outcome.CRASHED, detail=KILLS_WORKERS)
    kernel.progress = replace(kernel.progress, promotion_s=time.monotonic() - start)
    if isinstance(result, Trial):
        context.metrics.promotions.labels("failed").inc()
        log.warning("%s: turned down %s: %s", kernel.name, finalist.candidate, result.detail)
        kernel.rewrite(kernel.progress, with_failure(trials, result))
        return None

    context.metrics.promotions.labels("won" if result.won else "lost").inc()
    ratio, to_beat = _ratios(result, trials, held)
    if not result.won:
        _note_loss(kernel, finalist, with_ratio(trials, finalist, max(ratio, to_beat)), to_beat)
        return None
    record = _new_record(kernel, submission, finalist, result, holder)
    if not _store(kernel, record, stored):
        return None
    if 1 / _USUAL_ERROR < ratio / finalist.ratio < _USUAL_ERROR:
        ratio = finalist.ratio
    else:
        trials = with_ratio(trials, finalist, ratio)
    progress = _judged(kernel.progress, finalist, ratio)
    kernel.rewrite(replace(progress, races_lost=0, holder_checked=record.created), trials)
    log.info("%s: %s", kernel.name, _news(record, holder, finalist.candidate, result))
    saved = (holder.tuned_s / holder.default_s if holder else 1) - record.tuned_s / record.default_s
    kernel.store.count_saved(record.target.device, saved * record.default_s * kernel.entry.calls)
    return saved


def _news(record: Record, holder: Record | None, winner: Candidate, result: RaceResult) -> str:
    """What has changed. Speed-ups over the default vary from race to race, so only a first record is given one."""
    if holder is None or not holder.winners:
        return f"{1 / result.ratios[0]:.2f}x faster than the default, with {winner}"
    if record.best != winner:
        return f"its record keeps {record.best}; the opts that it falls back on are now {winner}"
    if len(result.ratios) > 1 and (winner.recipe or not holder.best.recipe):
        return f"{1 / result.ratios[1]:.2f}x faster than its last record, with {winner}"
    return f"{winner} takes the place of {holder.best}, which was no faster here or no longer builds"


def _rival(kernel: LeasedKernel, finalist: Trial, holder: Record | None) -> Candidate | None:
    """What a finalist must beat besides the default: opts race the record's opts, and a recipe races its best."""
    if holder is None:
        return None
    if finalist.recipe and holder.best.recipe and kernel.measurer.can_build(kernel.instance, holder.best):
        return holder.best
    return None if holder.opts == kernel.default.opts else holder.plain.candidate


def _judged(progress: Progress, finalist: Trial, ratio: float) -> Progress:
    return progress.with_standing(finalist.candidate.sort, judged=ratio)


def _ratios(result: RaceResult, trials: list[Trial], held: Candidate | None) -> tuple[float, float]:
    """The finalist's ratio by the race, and the ratio that it had to beat, both comparable with the trials'."""
    if held is None or len(result.ratios) == 1:
        return result.ratios[0], 1.0
    over_default, over_holder = result.ratios
    own = (trial.ratio for trial in reversed(trials) if (trial.candidate, trial.outcome) == (held, Outcome.TIMED))
    to_beat = next(own, over_default / over_holder)
    return over_holder * to_beat, to_beat


def with_nothing_to_race(progress: Progress) -> Progress:
    return replace(progress, standings=tuple(Standing(each.leader, min(each)) for each in progress.standings))


def _note_loss(kernel: LeasedKernel, finalist: Trial, trials: list[Trial], to_beat: float) -> None:
    lost = (kernel.progress.races_lost + 1) % _MOST_LOST_RACES
    judged = to_beat if lost else leader(trials, finalist.candidate.sort).ratio
    kernel.rewrite(replace(_judged(kernel.progress, finalist, judged), races_lost=lost), trials)


def _new_record(
    kernel: LeasedKernel, submission: Submission, finalist: Trial, result: RaceResult, holder: Record | None
) -> Record:
    measurer, default_s = kernel.measurer, result.seconds[0]
    code = measurer.program(kernel.instance, finalist.candidate).code
    binary = measurer.served(kernel.instance, finalist.candidate).binary
    candidates = [Verified(finalist.candidate, default_s * result.ratios[0], code, binary)]
    if finalist.recipe:
        before = holder or kernel.default
        candidates.append(before.plain._replace(seconds=default_s * before.plain.seconds / before.default_s))
    elif holder and holder.best.recipe:  # the record's recipe stays only if it beats the new opts too
        rematch = measurer.rematch(kernel.instance, holder.best, finalist.candidate, default_s)
        if rematch and rematch.won:
            candidates.insert(0, holder.candidates[0]._replace(seconds=candidates[0].seconds * rematch.ratios[0]))
    best = candidates[0].candidate.recipe
    return replace(
        with_layer(kernel.default, kernel.instance.kernel),
        verdict=Verdict.TUNED,
        candidates=tuple(candidates),
        default_s=default_s,
        estimated=kernel.default.estimated and result.default_stood_in,
        spread=result.spread,
        work=measurer.work(kernel.instance),  # its weights may now be timed cold where its default's were warm
        shares=holder.shares if holder and candidates[0].candidate != finalist.candidate else finalist.shares,
        strategy=submission.search.strategy,
        host=socket.gethostname(),
        driver=measurer.device.driver,
        created=kernel.store.now(),
        check=CHECK_VERSION,
        generators=version.generators(),
        threads=measurer.device.threads if best and best.has_tasks else 1,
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
            kernel.save(with_nothing_to_race(kernel.progress))
            return False
        if current and current.verdict is Verdict.TUNED and current.winners != (before and before.winners):
            kernel.save(kernel.progress)  # the winner stays a finalist, and races the newcomer next
            return False
        if kernel.store.replace_record(record, expected, kernel.lease.token):
            return True
        if not kernel.lease.renew():
            raise LeaseLost(str(kernel.pair))
