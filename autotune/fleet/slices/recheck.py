"""Check and race again what is already stored: a kernel's record, and the trials that lead its search."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from autotune.compiler import version
from autotune.compiler.codegen.miscompiles import known_failure
from autotune.compiler.kernel.layers import with_layer
from autotune.db import wire
from autotune.fleet import kernel_states
from autotune.fleet.slices.leased import KILLS_WORKERS, LeasedKernel
from autotune.fleet.withdrawal import reopened, withdraw
from autotune.model.candidate import OPTS, Candidate
from autotune.model.program import KernelInstance
from autotune.model.record import CHECK_VERSION, Record, Verdict, Verified
from autotune.model.submission import Submission
from autotune.model.trial import Outcome, Trial
from autotune.system.child import ChildError
from autotune.tune.measure.measurer import Measurer
from autotune.tune.search.trials import leader, with_failure, with_ratio

log = logging.getLogger("autotune")


class Inconclusive(Exception):
    """The check did not finish, for a reason that says nothing against the candidate."""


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


def what_passes(
    record: Record,
    measurer: Measurer,
    instance: KernelInstance,
    default: Verified,
    failure_of: Callable[[Candidate], Trial | None],
) -> tuple[Record | None, list[Trial]]:
    """A tuned record with only the candidates that pass today's check, if any do; and the failures of the others."""
    passed, failures = [], []
    for each in record.candidates:
        if failure := known_failure(instance.kernel, each.candidate, record.target) or failure_of(each.candidate):
            failures.append(failure)
        else:
            program = measurer.served(instance, each.candidate)
            passed.append(each._replace(code=each.code or program.code, binary=program.binary))
    checked = replace(with_layer(record, instance.kernel), check=max(record.check, CHECK_VERSION))
    return _with_only(checked, passed, default), failures


def check_holder(kernel: LeasedKernel, submission: Submission) -> Record | None:
    """Check and race the kernel's record if that is due, and drop what fails. Returns what may defend its place."""
    store = kernel.store
    [(holder, expected)] = store.records([kernel.pair])
    if holder is None or holder.verdict is not Verdict.TUNED:
        return None
    if not (holder.is_outdated or kernel_states.is_check_due(holder, kernel.progress, submission)):
        return holder
    left: Record | None = None
    try:
        left, failures = _checked(kernel, holder, submission.force)
        if failures:
            if withdraw(store, kernel.lease, holder, expected, kernel.instance.kernel, failures, left):
                for each in failures:
                    log.getChild("cautions").warning("%s: withdrew %s: %s", kernel.name, each.candidate, each.detail)
            kernel.progress = kernel_states.current(store.progress([kernel.pair])[0], submission) or kernel.progress
            expected = wire.pack(left) if left else b""
        if left:
            left = _raced_again(kernel, left, expected)
    except (Inconclusive, ChildError) as error:
        log.warning("%s: could not check its record: %s", kernel.name, error)
    kernel.save(replace(kernel.progress, holder_checked=store.now()))
    return left


def drop_miscompiled_leaders(kernel: LeasedKernel) -> None:
    """Opts may have been timed before they were known to miscompile. They skip work, so they tend to lead."""
    trials = kernel.store.trials(kernel.pair)
    while trials and (best := leader(trials)).candidate != trials[0].candidate:
        if not (failure := known_failure(kernel.instance.kernel, best.candidate, kernel.default.target)):
            break
        trials = with_failure(trials, failure)
        kernel.rewrite(replace(kernel.progress.with_standing(OPTS, judged=1.0), promise={}), trials)


def _checked(kernel: LeasedKernel, holder: Record, force: bool) -> tuple[Record | None, list[Trial]]:
    measurer, instance, default = kernel.measurer, kernel.instance, kernel.default
    binaries = {} if force or holder.is_outdated else {each.candidate: each.binary for each in holder.candidates}

    def failure(candidate: Candidate) -> Trial | None:
        is_known = candidate in binaries and measurer.can_build(instance, candidate)
        if is_known and measurer.served(instance, candidate).binary == binaries[candidate]:
            return None
        if not kernel.begin("check", candidate):
            return Trial.of(candidate, Outcome.CRASHED, detail=KILLS_WORKERS)
        found = failure_of(measurer, instance, candidate, default.best, default.default_s)
        kernel.lease.retract()
        return found

    return what_passes(holder, measurer, instance, default.plain, failure)


def _raced_again(kernel: LeasedKernel, holder: Record, expected: bytes) -> Record | None:
    """Race each candidate whose code is no longer what was raced, and store the result. Its opts go first."""
    measurer, instance, default = kernel.measurer, kernel.instance, kernel.default
    kept: list[Verified] = []
    for each in reversed(holder.candidates):
        code = measurer.program(instance, each.candidate).code
        if code not in (each.code, default.plain.code):
            rival = kept[0].candidate if kept and kept[0].code != default.plain.code else None
            result = measurer.race(instance, each.candidate, rival, default.default_s, defends=True)
            to_beat = kept[0].seconds / holder.default_s if kept else 1.0
            _correct_trial(kernel, each.candidate, result.ratios[0] if result.won else max(result.ratios[0], to_beat))
            if not result.won:
                log.info("%s: dropped %s, whose code is no longer the fastest", kernel.name, each.candidate)
                continue
            each = each._replace(seconds=holder.default_s * result.ratios[0])
        kept.insert(0, each._replace(code=code))
    raced = _with_only(replace(holder, generators=version.generators()), kept, default.plain)
    if len(kept) < len(holder.candidates):
        kernel.save(reopened(kernel.progress, kernel.store.trials(kernel.pair)))
        kernel.store.unsettle(kernel.pair)
    kernel.store.replace_record(raced or default, expected, kernel.lease.token)
    return raced


def _correct_trial(kernel: LeasedKernel, candidate: Candidate, ratio: float) -> None:
    """Give its trial the race's ratio, so that the search knows what there is to beat."""
    trials = kernel.store.trials(kernel.pair)
    if own := [each for each in trials[1:] if (each.candidate, each.outcome) == (candidate, Outcome.TIMED)]:
        kernel.rewrite(kernel.progress.with_standing(candidate.sort, judged=ratio), with_ratio(trials, own[-1], ratio))


def _with_only(record: Record, kept: list[Verified], default: Verified) -> Record | None:
    """A recipe that has lost its opts falls back on the default's. None if no more than those is left."""
    if len(kept) == len(record.candidates):
        return replace(record, candidates=tuple(kept))
    if not kept or kept[-1].candidate.recipe:
        kept = [*kept, default._replace(seconds=record.default_s)]
    if kept[0].candidate == default.candidate:
        return None
    if kept[0].candidate.recipe:
        return replace(record, candidates=tuple(kept))
    return replace(record, candidates=tuple(kept), shares=(), threads=1)
