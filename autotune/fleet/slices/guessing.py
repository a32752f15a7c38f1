"""Start a CPU kernel's search from its guess: the recipe that a program runs it on while it has no record.

A record or a verdict takes the guess's place, so the guess is raced before the kernel can get either.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import replace

from autotune.fleet.schedule import Slice
from autotune.fleet.slices import promotion
from autotune.fleet.slices.context import WorkerContext
from autotune.fleet.slices.leased import KILLS_WORKERS, LeasedKernel
from autotune.model.candidate import Candidate
from autotune.model.submission import Submission
from autotune.model.trial import Outcome, Trial
from autotune.tune.measure.pool import Task
from autotune.tune.search.trials import fastest

_HOPELESS = 1.5  # times the record's time, or the default's. A trial that is closer may have been unlucky


def is_due(kernel: LeasedKernel, submission: Submission) -> bool:
    return kernel.progress.guess_is_due and submission.search.tries_recipes


def race_in_turn(
    context: WorkerContext, kernels: Sequence[LeasedKernel], submission: Submission, slice_: Slice
) -> None:
    """Until the slice's time is up. The next kernels' guesses compile while one is checked."""
    end, measurer = time.monotonic() + slice_.seconds, context.measurer
    for at, kernel in enumerate(kernels):
        for coming in reversed(kernels[at : at + 1 + measurer.pool.size]):
            coming.guarded(functools.partial(_compile, coming))
        if not kernel.failed_now:
            kernel.guarded(functools.partial(race, context, kernel, submission))
        if time.monotonic() > end or context.stopping() or kernel.lease.cancelled:
            return


def race(context: WorkerContext, kernel: LeasedKernel, submission: Submission) -> None:
    if not is_due(kernel, submission):
        return
    if guess := kernel.measurer.guess(kernel.instance):
        trials = kernel.store.trials(kernel.pair)
        trial = next((each for each in reversed(trials) if each.candidate == guess), None)
        trial = trial or _try(context, kernel, submission, guess, trials)
        to_beat = min(each.judged for each in kernel.progress.standings)
        if trial.outcome is Outcome.TIMED and trial.ratio < _HOPELESS * to_beat:
            promotion.promote(context, kernel, submission, trial)
    if not kernel.failed_now:
        kernel.save(replace(kernel.progress, guess_is_due=False))


def _compile(kernel: LeasedKernel) -> None:
    if guess := kernel.measurer.guess(kernel.instance):
        kernel.measurer.pool.request(Task("lower", kernel.instance, guess), urgent=True)


def _try(
    context: WorkerContext, kernel: LeasedKernel, submission: Submission, guess: Candidate, trials: list[Trial]
) -> Trial:
    start, beside = time.monotonic(), fastest(trials)
    if kernel.begin("trial", guess):
        trial = kernel.measurer.trial(kernel.instance, guess, trials, beside, kernel.default.default_s)
    else:
        trial = Trial.of(guess, Outcome.CRASHED, detail=KILLS_WORKERS)
    trial, took_s = replace(trial, search=submission.search.key, beside=beside.code), time.monotonic() - start
    context.metrics.count(trial, took_s)
    kernel.add_trial([*trials, trial], submission.search.key, took_s)
    kernel.lease.list_as_searched()
    return trial
