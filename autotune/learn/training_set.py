"""The kernels that a policy trains on. A variant's speed is timed in the sandbox, or predicted by the cost model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from autotune.errors import FormatError
from autotune.fleet.lease import Lease, LeaseLost
from autotune.fleet.slices.baseline import first_progress
from autotune.fleet.slices.history_cache import HistoryCache
from autotune.model.candidate import OPTS
from autotune.model.program import KernelInstance
from autotune.model.record import Pair
from autotune.model.workload import Entry, Workload
from autotune.store import Store
from autotune.tune.cost.history import History
from autotune.tune.cost.model import CostModel
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.measure.device_lock import DeviceLock
from autotune.tune.measure.measurer import Measurer, Untunable
from autotune.tune.measure.pool import Task
from autotune.tune.search.actions import Observer
from autotune.tune.search.trials import leader
from autotune.tune.space.moves import Variant

FAILED = -2.0  # the log speed-up of a variant that is wrong, crashes or hangs
_AHEAD, _MOST_STORED = 8, 2000
_CAUTION = 0.5  # standard deviations taken off a prediction, or a policy would seek out the cost model's errors


@dataclass(eq=False)
class TrainingKernel:
    """One kernel of a training set."""

    entry: Entry
    instance: KernelInstance
    history: History

    @cached_property
    def observer(self) -> Observer:
        return Observer(self.history.scored.space.structure)

    def task(self, variant: Variant) -> Task:
        return Task("lower", self.instance, self.history.scored.space.candidate(variant))

    def measured(self, variants: Sequence[Variant]) -> list[float | None]:
        """Each variant's log speed-up over the default, if it has had a trial."""
        ratios, space = self.history.ratios, self.history.scored.space
        found = (ratios.get(nest) if (nest := space.nest(variant)) else math.inf for variant in variants)
        return [None if ratio is None else FAILED if math.isinf(ratio) else -math.log(ratio) for ratio in found]


class TrainingSet:
    def __init__(self, measurer: Measurer, store: Store | None) -> None:
        """The measurer must already be open. With a store, its trials are reused and the new ones are added to it."""
        self.measurer, self._store, self.device_lock = measurer, store, DeviceLock(measurer.device)
        self._histories = HistoryCache(store, measurer.device.target) if store else None
        if self._histories:
            self._histories.refresh()
        self._members: dict[Pair, TrainingKernel] = {}
        self._models: dict[TrainingKernel, CostModel] = {}

    def enter(self, entry: Entry, instance: KernelInstance) -> TrainingKernel:
        """Add a kernel, and time its default unless that is known. Raises Untunable."""
        if (pair := self._pair(entry)) not in self._members:
            self._members[pair] = TrainingKernel(entry, instance, self._stored(pair) or self._baseline(entry, instance))
        return self._members[pair]

    def enter_all(self, workload: Workload) -> Iterator[TrainingKernel | Untunable]:
        kernels = list(zip(workload.entries, instances(workload)))
        known = self._store.progress([self._pair(entry) for entry, _ in kernels]) if self._store else []
        for at, (entry, instance) in enumerate(kernels):
            for ahead in range(at, min(at + _AHEAD, len(kernels))):
                if not (known and known[ahead]):
                    self.measurer.prepare(kernels[ahead][1])
            try:
                yield self.enter(entry, instance)
            except Untunable as error:
                yield Untunable(f"{entry.label} {entry.shape}: {error}")

    def enter_searched(self) -> Iterator[TrainingKernel]:
        """The kernels that the fleet has searched on this target."""
        store, hardware = self._store, self.measurer.device.target
        assert store is not None
        pairs = store.recently_searched(hardware.device, _MOST_STORED)
        for record in (progress.default for progress in store.progress(pairs) if progress):
            if record and record.target.with_flags(()) == hardware and (structure := store.structure(record.pair)):
                entry = Entry(record.kernel, 1, record.label, record.shape, record.target.flags)
                if not any(axis.symbolic for axis in structure.axes):  # the store does not say which sizes were timed
                    with contextlib.suppress(FormatError, Untunable):
                        yield self.enter(entry, KernelInstance(store.kernel(record.kernel), entry.flags))

    def measure(self, wanted: Sequence[tuple[TrainingKernel, Variant]]) -> int:
        """Give each variant a trial unless it has had one, and return how many were made."""
        new = [(member, variant) for member, variant in wanted if member.measured([variant]) == [None]]
        made = 0
        for at, (member, variant) in enumerate(new):
            for later, later_variant in new[at : at + _AHEAD]:
                self.measurer.pool.request(Task("lower", later.instance))
                self.measurer.pool.request(later.task(later_variant))
            if member.measured([variant]) == [None]:
                self._try(member, variant)
                made += 1
        return made

    def price(self, member: TrainingKernel, variants: Sequence[Variant]) -> np.ndarray:
        """Each variant's log speed-up: measured if it has had a trial, and else predicted."""
        if member not in self._models:
            others = (other.history for other in self._members.values() if other is not member)
            relatives = member.history.nearest(other for other in others if len(other.trials) > 1)
            self._models[member] = CostModel(member.history, relatives)
        mean, deviation = self._models[member].predict(variants)
        predicted = member.history.log_time(1.0) - mean - _CAUTION * np.minimum(deviation, 1)
        return np.array([guess if real is None else real for real, guess in zip(member.measured(variants), predicted)])

    def refit(self) -> None:
        """Let every kernel's predictions learn from the other kernels' new trials."""
        self._models.clear()

    def _baseline(self, entry: Entry, instance: KernelInstance) -> History:
        with self.device_lock.held_and_renewed():
            structure, trial, seconds = self.measurer.baseline(instance)
        with self._leased(entry) as lease:
            if lease and self._store and not self._stored(self._pair(entry)):
                now = self._store.now()
                self._store.put_kernels([instance.kernel])
                progress = first_progress(self.measurer, entry, structure, trial, seconds, now)
                lease.save(progress, trial, structure)
        return History(
            self._histories.scored(structure) if self._histories else ScoredSpace(structure), [trial], seconds
        )

    def _try(self, member: TrainingKernel, variant: Variant) -> None:
        history, pair = member.history, self._pair(member.entry)
        candidate = history.scored.space.candidate(variant)
        with self.device_lock.held_and_renewed():
            trial = self.measurer.trial(
                member.instance, candidate, history.trials, leader(history.trials), history.default_s
            )
        member.history = replace(history, trials=[*history.trials, trial])
        self._models.pop(member, None)
        with self._leased(member.entry) as lease:
            if lease and self._store and (progress := self._store.progress([pair])[0]):
                trials = self._store.trials(pair)
                if trials and all(each.candidate != candidate for each in trials):
                    best = leader([*trials, trial]).ratio
                    lease.save(replace(progress.with_standing(OPTS, leader=best), trials=progress.trials + 1), trial)
                    lease.list_as_searched()

    @contextlib.contextmanager
    def _leased(self, entry: Entry) -> Iterator[Lease | None]:
        """The kernel's lease, or None while a worker holds it. What was measured is then used here, and not stored."""
        lease = Lease(self._store, self._pair(entry), self.measurer.device.target, ()) if self._store else None
        try:
            with contextlib.suppress(LeaseLost):
                yield lease if lease and lease.acquire() else None
        finally:
            if lease:
                lease.release()

    def _stored(self, pair: Pair) -> History | None:
        return (
            self._histories.history(pair, self._store.progress([pair])[0]) if self._histories and self._store else None
        )

    def _pair(self, entry: Entry) -> Pair:
        return Pair.of(entry, self.measurer.device.target)


def instances(workload: Workload) -> list[KernelInstance]:
    kernels = {kernel.key: kernel for kernel in workload.kernels}
    return [KernelInstance.of(kernels[entry.kernel], entry) for entry in workload.entries]
