"""An H100 with a made-up clock. The worker, the pool, NVRTC and the sandbox's process are real, and no kernel runs."""

from __future__ import annotations

import asyncio
import json
import math
import pickle
import random
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from unittest.mock import patch

from autotune.compiler.device.devices import DeviceName
from autotune.compiler.kernel import codec, inspection
from autotune.fleet.schedule import Phase, Slice
from autotune.local.tune import tune
from autotune.model.program import DeviceInfo, KernelInstance, Program
from autotune.model.submission import Search, Terms
from autotune.system.processes import one_math_thread
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.measure import measurer, runner
from autotune.tune.measure.cases import Case, Effort
from autotune.tune.measure.sandbox import Sandbox
from autotune.tune.search import proposers
from autotune.tune.space import features
from autotune.worker import Worker
from autotune.workloads.capture import Command, capture
from bench.simulated.pool import SleepingPool
from bench.watched import Stopwatches
from bench.workloads import WORKLOADS

DEVICE = DeviceName("NULL", 0, "NULL:CUDA:sm_90")
_LAUNCH_S, _SAMPLE_S = 3e-6, 1e-3


class Runner(runner.Runner):
    """A kernel takes what the shipped ranker predicts, off by a fixed random factor. Every output is right."""

    def open(self, device: str | None) -> DeviceInfo:
        info = super().open(device)
        self._renderer = pickle.loads(info.renderer)
        self._scored_spaces: dict[KernelInstance, ScoredSpace] = {}
        return replace(info, target=replace(info.target, model="simulated H100"))

    def self_test(self, instance: KernelInstance, program: Program) -> None:
        pass

    def run_once(self, instance: KernelInstance, program: Program) -> None:
        pass

    def examine(self, instance: KernelInstance, program: Program, default: Program | None, effort: Effort) -> str:
        return ""

    def times(self, instance: KernelInstance, programs: Sequence[Program], case: Case) -> list[float]:
        time.sleep(_SAMPLE_S * len(programs))
        return [_LAUNCH_S + self._seconds(instance, program) for program in programs]

    def _seconds(self, instance: KernelInstance, program: Program) -> float:
        if instance not in self._scored_spaces:
            ast = codec.decode(instance.kernel, self._device)
            self._scored_spaces[instance] = ScoredSpace(inspection.read(ast, self._renderer, instance.bindings))
        scored = self._scored_spaces[instance]
        guess = scored.describe([scored.space.variant(program.candidate) or ()])[0][0, 0]
        return features.work(scored.space.structure) * math.exp(guess + random.Random(program.code).gauss(0, 0.15))


def _mark_search_slices() -> list[tuple[float, float]]:
    """From now on, the list gets the CPU time of the thread and of its process, before and after each search slice."""
    work_on, marks = Worker._work_on, list[tuple[float, float]]()

    def marked(worker: Worker, slice_: Slice, waited_s: float) -> None:
        before = time.thread_time(), time.process_time()
        work_on(worker, slice_, waited_s)
        if slice_.phase is Phase.SEARCH:
            marks.extend([before, (time.thread_time(), time.process_time())])

    patch.object(Worker, "_work_on", marked).start()
    return marks


def main(name: str, budget_s: str, cores: str = "0") -> None:
    """Tune in this process, and print the worker's figures. bench/worker_time.py sets up its environment.

    With a number of cores, the pool is simulated too.
    """
    one_math_thread()
    if int(cores):
        patch.object(measurer, "Pool", lambda _, environment: SleepingPool(int(cores), environment)).start()
    marks = _mark_search_slices()
    Sandbox.new_runner = Runner  # type: ignore[method-assign]
    stopwatches = Stopwatches()
    proposers._LEAST_POOL = 1  # strategies get processes of their own, as on a box with cores to spare
    source = WORKLOADS[name].model or asyncio.run(capture(Command(WORKLOADS[name].program), DeviceName.parse("CUDA")))
    terms = Terms(Search(opts_only=True), float(budget_s))  # the clock knows only opts
    trials = sum(each.trials for each in tune(source, DEVICE, terms, None, lambda _: None).targets)
    if figures := stopwatches.figures():
        thread_s, process_s = ((last - first) / trials for first, last in zip(marks[0], marks[-1]))
        figures |= {"trials": trials, "thread_cpu_s": thread_s, "process_cpu_s": process_s}
    print(json.dumps(figures))


if __name__ == "__main__":
    from bench.simulated import card  # by a name that the sandbox can import

    card.main(*sys.argv[1:])
