"""`autotune policy evaluate`: a policy's greedy rollout on each kernel, verified and timed beside the default."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from autotune.learn.training_set import TrainingKernel, TrainingSet
from autotune.model.candidate import DEFAULT
from autotune.model.workload import Workload
from autotune.system.child import ChildError
from autotune.tune.measure.measurer import Measurer, Untunable
from autotune.tune.search.policy import Policy
from autotune.tune.space.moves import Variant


@dataclass(frozen=True)
class Evaluation:
    prog: str  # the kernel's label, shape and short key
    schedule_str: str
    speedup: float  # over the default; 1 after a failure, since the default then stays
    kernel: str
    calls: int
    default_s: float
    held_out: bool
    failure: str = ""


def evaluate(measurer: Measurer, policy: Policy, workload: Workload) -> Iterator[Evaluation | Untunable]:
    """Yield the policy's result on each kernel. It neither reads the store nor writes to it."""
    training_set, members = TrainingSet(measurer, None), []
    for entered in training_set.enter_all(workload):
        if isinstance(entered, TrainingKernel):
            members.append(entered)
        else:
            yield entered
    variants = policy.roll_out([member.observer for member in members])[0]
    for at, (member, variant) in enumerate(zip(members, variants)):
        for later, later_variant in list(zip(members, variants))[at : at + measurer.pool.size]:
            measurer.pool.request(later.task(later_variant))
        with training_set.device_lock.held_and_renewed():
            result = _judge(measurer, member, variant, held_out=not policy.origin.holds(member.entry.kernel))
        yield result


def _judge(measurer: Measurer, member: TrainingKernel, variant: Variant, held_out: bool) -> Evaluation:
    entry, candidate, default_s = member.entry, member.task(variant).candidate, member.history.default_s
    name = f"{entry.label} {entry.shape} {entry.kernel[:8]}"
    result = Evaluation(name, str(candidate), 1.0, entry.kernel, entry.calls, default_s, held_out)
    if not variant:
        return replace(result, schedule_str="default")
    if failure := measurer.verify(member.instance, candidate, default_s):
        return replace(result, failure=f"{failure.outcome}: {failure.detail}")
    try:
        ours, default = measurer.program(member.instance, candidate), measurer.program(member.instance, DEFAULT)
        times = measurer.time_together(member.instance, [ours, default])
        return replace(result, speedup=times[default.code] / times[ours.code], default_s=times[default.code])
    except (ChildError, KeyError):
        return replace(result, failure="it failed while being timed")
