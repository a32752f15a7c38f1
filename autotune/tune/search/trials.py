"""Read a kernel's list of trials, and correct it when a check or a race knows better."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from autotune.model.candidate import OPTS, RECIPES, SORTS
from autotune.model.progress import Progress
from autotune.model.trial import Outcome, Trial


def leader(trials: Sequence[Trial], sort: int = OPTS) -> Trial:
    """The fastest trial of one sort that no later one overruled; or else the default."""
    latest = {(trial.opts, trial.recipe): trial for trial in trials if (RECIPES if trial.recipe else OPTS) == sort}
    standing = [trial for trial in latest.values() if trial.outcome is Outcome.TIMED]
    return min(standing or trials[:1], key=lambda trial: trial.ratio)


def fastest(trials: Sequence[Trial]) -> Trial:
    """The faster of the two leaders."""
    return min((leader(trials, sort) for sort in SORTS), key=lambda trial: trial.ratio)


def with_leaders(progress: Progress, trials: Sequence[Trial]) -> Progress:
    for sort in SORTS:
        progress = progress.with_standing(sort, leader=leader(trials, sort).ratio)
    return progress


def with_failure(trials: Sequence[Trial], failure: Trial) -> list[Trial]:
    """Mark as failed every trial of these opts, or of the same code. The first trial is the default, and stays."""
    codes = {trial.code for trial in (*trials, failure) if trial.candidate == failure.candidate} - {
        "",
        trials[0].code,
    }
    marked = [
        replace(trial, outcome=failure.outcome, ratio=failure.ratio, detail=failure.detail)
        if trial.candidate == failure.candidate or trial.code in codes
        else trial
        for trial in trials[1:]
    ]
    was_tried = any(trial.candidate == failure.candidate for trial in trials)
    return [trials[0], *marked, *([] if was_tried else [failure])]


def with_ratio(trials: Sequence[Trial], raced: Trial, ratio: float) -> list[Trial]:
    """Give a trial the ratio that a race found.

    Trials that were timed beside it shared its error, so they are corrected by the same factor.
    """
    moves = {raced.code: True}
    corrected = []
    for trial in trials:
        if trial.outcome is Outcome.TIMED and (trial.candidate == raced.candidate or trial.code == raced.code != ""):
            trial = replace(trial, ratio=ratio, beside="")
        elif trial.code and moves.setdefault(trial.code, bool(trial.beside) and moves.get(trial.beside, False)):
            trial = replace(trial, ratio=trial.ratio * ratio / raced.ratio)
        corrected.append(trial)
    return corrected
