"""A device that only sleeps, behind a real worker. Its target is named SIMULATED, so no real program can hit it."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Collection
from typing import Any
from unittest.mock import Mock

import msgpack

from autotune.model.candidate import Candidate
from autotune.model.kernel import Kernel
from autotune.model.program import DeviceInfo, KernelInstance, Program
from autotune.model.structure import Access, Axis, KernelStructure
from autotune.model.target import Target
from autotune.model.text import digest
from autotune.model.trial import Outcome, Trial
from autotune.tune.measure.deadline import Deadline
from autotune.tune.measure.pool import Task
from autotune.tune.measure.race import RaceResult

TARGET = Target("SIMULATED", "no hardware", "none", "none", "none", "none")
TRIAL_S = 0.5  # about what a real one takes on two cores, with its lowering


def kernel(size: int) -> Kernel:
    """One that is like no other. It has a kernel's form, and is never compiled."""
    return Kernel(msgpack.packb([1, [["NOOP", "void", [], os.urandom(size)]]]))


class Pool:
    """Every candidate is ready at once, and no process is ever spare."""

    size, idle = 1, 0

    def first_done(self, tasks: Collection[Task], timeout: float) -> Task | None:
        return next(iter(tasks), None)

    def wake(self) -> None:
        pass

    def request(self, task: Task, urgent: bool = False) -> None:
        pass

    def withdraw(self, tasks: Collection[Task]) -> list[Task]:
        return []


class Measurer:
    """Adds the time that it has slept to `busy[index]`, which the benchmark reads."""

    def __init__(self, index: int, busy: Any) -> None:
        self.device = DeviceInfo(f"SIMULATED:{index}", TARGET, "none", False, b"")
        self.sandbox = Mock()  # an idle worker closes it
        self.deadline = Deadline()
        self.pool, self._index, self._busy = Pool(), index, busy

    def device_seconds(self) -> float:
        return self._busy[self._index]

    def floor_s(self) -> float:
        return 0.0

    cores = 1

    def peaks(self) -> None:
        pass

    def work(self, instance: KernelInstance) -> None:
        pass

    def check_device(self) -> None:
        pass

    def prepare(self, instance: KernelInstance) -> None:
        pass

    def program(self, instance: KernelInstance, candidate: Candidate) -> Program:
        return Program(candidate.opts or (), digest(candidate), "", 0.0, "", b"")

    def baseline(self, instance: KernelInstance) -> tuple[KernelStructure, Trial, float]:
        self._work()
        rng = random.Random(instance.kernel.key)
        rows, columns, inner = sizes = [32 * rng.randint(1, 32) for _ in range(3)]
        axes = tuple(Axis(size, "REDUCE" if at == 2 else "WEAK", at, size) for at, size in enumerate(sizes))
        strides = [(columns, 1, 0), (inner, 0, 1), (0, inner, 1)]
        accesses = tuple(Access(each, 4, not at, bool(at), (False,) * 3) for at, each in enumerate(strides))
        structure = KernelStructure(axes, accesses, 2, 0, 2.0 * rows * columns * inner)
        return structure, Trial((), Outcome.TIMED, 1.0, "default"), structure.flops / 1e10

    def trial(self, instance: KernelInstance, candidate: Candidate, *_: object) -> Trial:
        self._work()
        return Trial.of(candidate, Outcome.TIMED, self._ratio(instance, candidate), digest(candidate))

    def verify(self, instance: KernelInstance, candidate: Candidate, default_s: float) -> None:
        self._work()

    def judge(
        self, instance: KernelInstance, candidate: Candidate, holder: Candidate | None, default_s: float
    ) -> RaceResult:
        self._work()
        ratio, rivals = (
            self._ratio(instance, candidate),
            (1.0, *(() if holder is None else (self._ratio(instance, holder),))),
        )
        return RaceResult(True, tuple(ratio / each for each in rivals), tuple(default_s * each for each in rivals), 0.0)

    def _work(self) -> None:
        time.sleep(TRIAL_S)
        self._busy[self._index] += TRIAL_S

    @staticmethod
    def _ratio(instance: KernelInstance, candidate: Candidate) -> float:
        return random.Random(digest(instance.kernel.key, candidate)).uniform(0.4, 2.0)
