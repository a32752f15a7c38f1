"""The first step of every slice: time a kernel's default if that is not known, and check what is stored of it."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Sequence
from dataclasses import replace

from autotune.compiler.kernel.layers import with_layer
from autotune.errors import FormatError
from autotune.fleet import kernel_states
from autotune.fleet.schedule import Phase, Slice
from autotune.fleet.slices.carrying import carry_over, try_a_similar_winner
from autotune.fleet.slices.context import WorkerContext
from autotune.fleet.slices.leased import KILLS_WORKERS, LeasedKernel
from autotune.fleet.slices.recheck import check_holder, drop_miscompiled_leaders
from autotune.model.program import KernelInstance
from autotune.model.progress import Progress
from autotune.model.record import CHECK_VERSION, Record, Verdict, Verified
from autotune.model.structure import KernelStructure
from autotune.model.submission import Submission
from autotune.model.trial import ESTIMATED, Trial
from autotune.model.workload import Entry
from autotune.tune.measure.measurer import Measurer, Untunable


def first_progress(
    measurer: Measurer, entry: Entry, structure: KernelStructure, trial: Trial, seconds: float, now: float
) -> Progress:
    """For a kernel whose default has just been timed."""
    device = measurer.device
    default = Record(
        kernel=entry.kernel,
        target=device.target.with_flags(entry.flags),
        verdict=Verdict.UNSEARCHED,
        candidates=(Verified(trial.candidate, seconds, trial.code),),
        default_s=seconds,
        flops=structure.flops,
        label=entry.label,
        shape=entry.shape,
        host=socket.gethostname(),
        driver=device.driver,
        created=now,
        check=CHECK_VERSION,
        calls=entry.calls,
        bindings=entry.bindings,
        weights=entry.weights,
        line=entry.line,
        backward=entry.backward,
        estimated=trial.detail == ESTIMATED,
    )
    return Progress(now, default, floor_s=measurer.floor_s(), cores=measurer.cores)


def make_ready(context: WorkerContext, kernel: LeasedKernel, submission: Submission, slice_: Slice) -> bool:
    """Whether the slice may go on to search or promote it. If its default had to be timed, that is all for now."""

    def step() -> bool:
        known = kernel_states.current(context.store.progress([kernel.pair])[0], submission)
        if known and known.failure:
            return False
        kernel.progress = known or kernel.progress
        if untimed := context.histories.history(kernel.pair, known) is None:
            _time_default(kernel, submission, [submission.entries[index] for index in slice_.ahead])
            if submission.retune:
                carry_over(context, kernel, submission)
            else:
                try_a_similar_winner(context, kernel, submission)
        if untimed or slice_.phase is Phase.BASELINE:
            check_holder(kernel, submission)
            return False
        drop_miscompiled_leaders(kernel)
        default = replace(kernel.default, work=kernel.default.work or kernel.measurer.work(kernel.instance))
        kernel.progress = replace(kernel.progress, default=default, cores=kernel.measurer.cores)
        return True

    return bool(kernel.guarded(step))


def _time_default(kernel: LeasedKernel, submission: Submission, coming: Sequence[Entry]) -> None:
    """Idle compile processes start on the defaults of the kernels that are `coming`."""
    store, measurer = kernel.store, kernel.measurer
    instances = [kernel.instance]
    for entry in coming:
        with contextlib.suppress(FormatError):  # its own slice will say so
            instances.append(KernelInstance.of(store.kernel(entry.kernel), entry))
    for instance in instances:
        measurer.prepare(instance)
        if submission.search.tries_recipes:
            measurer.prepare_guess(instance)
    measurer.floor_s()  # if this fails the worker is sick, which must leave no mark on the kernel
    if not kernel.begin("default"):
        raise Untunable(f"its default failed: {KILLS_WORKERS}")
    structure, trial, seconds = measurer.baseline(kernel.instance)
    kernel.progress = first_progress(measurer, kernel.entry, structure, trial, seconds, store.now())
    default = replace(with_layer(kernel.default, kernel.instance.kernel), work=measurer.work(kernel.instance))
    if submission.search.tries_recipes:
        may_have_a_guess = measurer.guess(kernel.instance) is not None
    else:
        may_have_a_guess = default.target.device == "CPU"
    kernel.progress = replace(kernel.progress, default=default, guess_is_due=may_have_a_guess)
    kernel.lease.save(kernel.progress, trial, structure)
