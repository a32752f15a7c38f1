"""Start a kernel from the record that it has on another target."""

from __future__ import annotations

from dataclasses import replace

from autotune.fleet.slices import guessing, promotion
from autotune.fleet.slices.context import WorkerContext
from autotune.fleet.slices.leased import LeasedKernel
from autotune.model.candidate import Candidate
from autotune.model.record import Record, Verdict
from autotune.model.similarity import is_similar
from autotune.model.submission import Submission
from autotune.model.trial import Outcome, Trial
from autotune.store import readable
from autotune.system.child import ChildError


def carry_over(context: WorkerContext, kernel: LeasedKernel, submission: Submission) -> None:
    """For `retune`, once the default is timed. If the old record holds on the same hardware, no search follows."""
    if (old := _closest_record(kernel)) is None:
        return
    if old.verdict is not Verdict.UNSEARCHED:
        guessing.race(context, kernel, submission)
    if _has_a_winner(old):
        holds = _race_the_winners(context, kernel, submission, old)
    else:
        holds = old.verdict is Verdict.UNSEARCHED or old.plain.code == kernel.default.plain.code
    if holds and old.target.model == kernel.default.target.model:
        if old.verdict is not Verdict.TUNED:
            same = replace(kernel.default, verdict=old.verdict, strategy=old.strategy)
            kernel.store.replace_record(same, b"", kernel.lease.token)
        kernel.save(replace(promotion.with_nothing_to_race(kernel.progress), carried=True))


def try_a_similar_winner(context: WorkerContext, kernel: LeasedKernel, submission: Submission) -> None:
    """For any other submission, once the default is timed. The search then has this winner to beat."""
    ours, held = kernel.default.target, _records(kernel)
    if any(each.target == ours and each.verdict is not Verdict.UNSEARCHED for each in held):
        return
    if similar := [each for each in held if _has_a_winner(each) and is_similar(each.target, ours)]:
        best = min(similar, key=lambda each: (each.target.model != ours.model, each.tuned_s / each.default_s))
        guessing.race(context, kernel, submission)
        _race_the_winners(context, kernel, submission, best)


def _records(kernel: LeasedKernel) -> list[Record]:
    held = kernel.store.records_of([kernel.pair.kernel])[0].records
    return [record for data in held.values() if (record := readable(Record, data))]


def _has_a_winner(record: Record) -> bool:
    return record.verdict is Verdict.TUNED and record.default_s > 0


def _closest_record(kernel: LeasedKernel) -> Record | None:
    ours = kernel.default.target
    return max(
        (each for each in _records(kernel) if each.target != ours and each.target.device == ours.device),
        key=lambda each: (
            each.target.model == ours.model,
            each.verdict is not Verdict.UNSEARCHED,
            each.target.family == ours.family,
            is_similar(each.target, ours),
            each.created,
        ),
        default=None,
    )


def _race_the_winners(context: WorkerContext, kernel: LeasedKernel, submission: Submission, old: Record) -> bool:
    """Race its opts, and then its recipe. Returns whether the last of them now holds the record."""
    holds = False
    for each in reversed(old.candidates):
        if submission.search.tries_recipes or not each.candidate.recipe:
            holds = _race_the_old_winner(context, kernel, submission, each.candidate, each.seconds / old.default_s)
    return holds


def _race_the_old_winner(
    context: WorkerContext, kernel: LeasedKernel, submission: Submission, old: Candidate, ratio: float
) -> bool:
    """It enters the trials with its old ratio, which the race then corrects."""
    try:
        program = kernel.measurer.program(kernel.instance, old)
    except ChildError:
        return False
    if program.miscompile or program.code == kernel.default.plain.code or not 0 < ratio < 1:
        return False
    seed = Trial.of(old, Outcome.TIMED, ratio, program.code, program.compile_s)
    kernel.rewrite(
        replace(kernel.progress, trials=kernel.progress.trials + 1), [*kernel.store.trials(kernel.pair), seed]
    )
    promotion.promote(context, kernel, submission)
    [(record, _)] = kernel.store.records([kernel.pair])
    return record is not None and record.winners[:1] == (old,)
