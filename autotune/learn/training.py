"""`autotune policy train`: PPO against the cost model, which real trials of the policy's own picks keep honest."""

from __future__ import annotations

import csv
import dataclasses
import io
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.compiler.device.devices import DeviceName
from autotune.db.connection import Connection
from autotune.errors import AutotuneError, FormatError
from autotune.learn.ppo import Trainer
from autotune.learn.ppo_settings import Settings
from autotune.learn.training_set import TrainingKernel, TrainingSet
from autotune.local.tune import capture_for
from autotune.store import Store
from autotune.system import files
from autotune.tune.measure.measurer import Measurer
from autotune.tune.search.policy import Origin, Point, Policy
from autotune.tune.space.moves import Variant
from autotune.worker import REDIS_RETRY_S
from autotune.workloads.capture import WorkloadSource

_REFIT_EVERY = 8  # iterations
_KEY_CHARACTERS = 12


@dataclass(frozen=True)
class Training:
    settings: Settings
    sources: Sequence[WorkloadSource]
    from_store: bool
    device: DeviceName | None
    url: str | None
    resumed: Policy | None
    output: Path
    publish: bool = False

    @property
    def curve_path(self) -> Path:
        return self.output.with_suffix(".curve.csv")


def train(training: Training, say: Callable[[str], None], show: Callable[[Point], None]) -> Policy:
    """Train a policy.

    The checkpoint and the curve are written after every iteration, so an interrupted run can be resumed.
    """
    settings, resumed = training.settings, training.resumed
    if resumed and resumed.layers != settings.layers:
        raise FormatError(f"the checkpoint does not fit: its layers are {resumed.layers}, not {settings.layers}")
    with (
        Connection(training.url, REDIS_RETRY_S) as connection,
        Measurer(training.device, settings.num_workers) as measurer,
    ):
        measurer.open()
        training_set = TrainingSet(measurer, store := Store(connection.redis))
        members, names = _gather(training_set, training, say)
        trainer = Trainer(settings, _origin(measurer, members, names, resumed), resumed)
        _save(training, trainer.policy)
        for policy in trainer.train([member.observer for member in members], _Pricer(training_set, members, settings)):
            _save(training, policy)
            show(policy.curve[-1])
        if training.publish:
            store.put_learned(measurer.device.target, "policy", trainer.policy.to_bytes())
            say(f"workers on {measurer.device.target} use it from their next slice")
    return trainer.policy


class _Pricer:
    """Gives PPO the log speed-up of each episode's last variant, and times a few of them for real."""

    def __init__(self, training_set: TrainingSet, members: Sequence[TrainingKernel], settings: Settings) -> None:
        self._training_set, self._members, self._settings = training_set, members, settings

    def __call__(self, iteration: int, kernels: Sequence[int], variants: Sequence[Variant]) -> tuple[np.ndarray, int]:
        episodes = [(self._members[kernel], variant) for kernel, variant in zip(kernels, variants)]
        made = self._training_set.measure(self._worth_timing(episodes, self._due(iteration + 1) - self._due(iteration)))
        if iteration % _REFIT_EVERY == 0:
            self._training_set.refit()
        groups = itertools.groupby(episodes, key=lambda episode: episode[0])
        return np.concatenate(
            [self._training_set.price(member, [variant for _, variant in group]) for member, group in groups]
        ), made

    def _due(self, iterations: int) -> int:
        """How many real trials are due by now. They are spread evenly over the iterations after pretraining."""
        total = self._settings.iterations
        first = min(int(self._settings.pretrain * total), total - 1)
        return self._settings.real_trials * max(0, iterations - first) // (total - first)

    @staticmethod
    def _worth_timing(
        episodes: Sequence[tuple[TrainingKernel, Variant]], count: int
    ) -> list[tuple[TrainingKernel, Variant]]:
        """New variants, two at a time from the kernels that have had the fewest trials."""
        turns: dict[TrainingKernel, int] = {}
        ranked: list[tuple[int, int, int, TrainingKernel, Variant]] = []
        for member, variant in dict.fromkeys(episodes) if count else ():
            if member.measured([variant]) == [None]:
                turns[member] = turns.get(member, -1) + 1
                ranked.append((turns[member] // 2, len(member.history.trials), len(ranked), member, variant))
        return [(member, variant) for *_, member, variant in sorted(ranked)[:count]]


def _gather(
    training_set: TrainingSet, training: Training, say: Callable[[str], None]
) -> tuple[list[TrainingKernel], list[str]]:
    members, names = [], []
    for source in training.sources:
        workload = capture_for(training_set.measurer, source, training.device)
        say(f"{workload.name}: timing the defaults of {len(workload.entries)} kernels")
        for entered in training_set.enter_all(workload):
            if isinstance(entered, TrainingKernel):
                members.append(entered)
            else:
                say(f"skipped {entered}")
        names.append(workload.name)
    if training.from_store:
        members += (searched := list(training_set.enter_searched()))
        names.append(f"{len(searched)} kernels from the store")
    if not (playable := [member for member in dict.fromkeys(members) if member.observer.view(()).mask.sum() > 1]):
        raise AutotuneError(
            f"nothing to learn from on {training_set.measurer.device.target}: no kernel of {', '.join(names)} has opts"
        )
    return playable, names


def _origin(
    measurer: Measurer, members: Sequence[TrainingKernel], names: Sequence[str], resumed: Policy | None
) -> Origin:
    target = measurer.device.target
    before = resumed.origin if resumed else Origin(target.device, "", (), ())
    if before.device != target.device:
        raise FormatError(f"the checkpoint does not fit: it was trained on {before.device}, not {target.device}")
    kernels = (*before.kernels, *(member.entry.kernel[:_KEY_CHARACTERS] for member in members))
    trained_on = dict.fromkeys((*before.training_set, *names))
    return Origin(target.device, str(target), tuple(trained_on), tuple(dict.fromkeys(kernels)))


def _save(training: Training, policy: Policy) -> None:
    files.write_atomically(training.output, policy.to_bytes())
    curve = io.StringIO()
    header = [field.name for field in dataclasses.fields(Point)]
    csv.writer(curve, lineterminator="\n").writerows([header, *map(dataclasses.astuple, policy.curve)])
    files.write_atomically(training.curve_path, curve.getvalue().encode())
