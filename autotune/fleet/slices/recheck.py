"""Check again what is already stored: a kernel's record, and the trials that lead its search."""

from __future__ import annotations

import logging
from dataclasses import replace

from autotune.compiler.codegen.miscompiles import known_failure
from autotune.compiler.kernel.layers import with_layer
from autotune.fleet import kernel_states
from autotune.fleet.slices.leased import KILLS_WORKERS, LeasedKernel
from autotune.fleet.withdrawal import withdraw
from autotune.measure.measurer import Measurer
from autotune.program import KernelInstance
from autotune.search.trials import leader, with_failure
from autotune.types import CHECK_VERSION, OPTS, Candidate, Outcome, Record, Submission, Trial, Verdict

log = logging.getLogger("autotune")


class Inconclusive(Exception):
    """The check did not finish, for a reason that says nothing against the opts."""


def failure_of(
    measurer: Measurer, instance: KernelInstance, candidate: Candidate, default: Candidate, default_s: float
) -> Trial | None:
    """Proof that the candidate is wrong, illegal or crashes; None if it passes. Raises Inconclusive or DeviceSick."""
    failure = measurer.verify(instance, candidate, default_s)
    if failure and failure.outcome is Outcome.CRASHED:
        # The machine may be short of memory, or the default may be what crashed. A crash counts only if the
        # default passes the same check, and the candidate then crashes again.
        if control := measurer.verify(instance, default, default_s):
            raise Inconclusive(f"its default fails here too: {control.detail}")
        failure = measurer.verify(instance, candidate, default_s)
    if failure and failure.outcome is Outcome.TIMED_OUT:
        raise Inconclusive(f"its check timed out: {failure.detail}")
    return failure


def to_check(record: Record, measurer: Measurer, instance: KernelInstance) -> list[Candidate]:
    """What a tuned record may serve here. A recipe that this release cannot build is never served by it."""
    return [each for each in record.winners if not each.recipe or measurer.can_build(instance, each)]


def as_passed(record: Record, measurer: Measurer, instance: KernelInstance) -> Record:
    """A record that has just passed the check, with the fields that an earlier release left out."""
    plain = record.plain._replace(code=measurer.program(instance, record.plain.candidate).binary)
    candidates = *record.candidates[:-1], plain
    return replace(with_layer(record, instance.kernel), check=max(record.check, CHECK_VERSION), candidates=candidates)


def check_holder(kernel: LeasedKernel, submission: Submission) -> Record | None:
    """Check the kernel's record if that is due, and withdraw it if it fails. Returns it if it may defend its place."""
    store = kernel.store
    [(holder, expected)] = store.records([kernel.pair])
    if holder is None or holder.verdict is not Verdict.TUNED:
        return None
    if not (holder.is_outdated or kernel_states.is_check_due(holder, kernel.progress, submission)):
        return holder
    passed = None
    try:
        if failure := known_failure(kernel.instance.kernel, holder.plain.candidate, holder.target) or _run_check(
            kernel, holder
        ):
            if withdraw(store, kernel.lease, holder, expected, kernel.instance.kernel, failure):
                log.getChild("cautions").warning(
                    "%s: withdrew its record, %s: %s", kernel.name, failure.candidate, failure.detail
                )
            kernel.progress = kernel_states.current(store.progress([kernel.pair])[0], submission) or kernel.progress
        else:
            passed = as_passed(holder, kernel.measurer, kernel.instance)
            if passed != holder:
                store.replace_record(passed, expected, kernel.lease.token)
    except Inconclusive as error:
        log.warning("%s: could not check its record: %s", kernel.name, error)
    kernel.save(replace(kernel.progress, holder_checked=store.now()))
    return passed


def drop_miscompiled_leaders(kernel: LeasedKernel) -> None:
    """Earlier releases timed opts that are now known to miscompile. They skip work, so they tend to lead."""
    trials = kernel.store.trials(kernel.pair)
    while trials and (best := leader(trials)).candidate != trials[0].candidate:
        if not (failure := known_failure(kernel.instance.kernel, best.candidate, kernel.default.target)):
            break
        trials = with_failure(trials, failure)
        kernel.rewrite(replace(kernel.progress.with_standing(OPTS, judged=1.0), promise={}), trials)


def _run_check(kernel: LeasedKernel, holder: Record) -> Trial | None:
    measurer, default = kernel.measurer, kernel.default
    for candidate in to_check(holder, measurer, kernel.instance):
        if not kernel.begin("check", candidate):
            return Trial.of(candidate, Outcome.CRASHED, detail=KILLS_WORKERS)
        if failure := failure_of(measurer, kernel.instance, candidate, default.best, default.default_s):
            return failure
        kernel.lease.retract()
    return None
