"""The runs that a benchmark compares: tune one workload in several ways, then time the resulting models in turn."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from bench.timing.launch import AUTOTUNE, ROOT, environment, wall_time
from bench.workloads import WORKLOADS

Kind = Literal["untuned", "stock", "pytorch", "default", "opts-only", "budget"]
_LEAST_ROUNDS = 5
_SPINNING_S = 0.08  # for which another process's idle threads may still be busy


@dataclass
class Run:
    kind: Kind
    name: str  # of its folder too
    budget_s: float | None = None
    wall_s: float = 0.0  # of tuning, from launch to exit
    spent_s: float = 0.0  # the part of that which counts against a budget
    target: str = ""
    trials: int = 0
    reported_speedup: float = 0.0
    worker: dict[str, float] = field(default_factory=dict)  # bench/watched.py's figures
    model_s: float = 0.0
    ratio: float = 0.0  # its model time over the reference's: the mean over the launches of the median over the rounds
    launch_ratios: list[float] = field(default_factory=list)
    output_error: float = 0.0  # the largest difference from the untuned output, over that output's largest value

    def __str__(self) -> str:
        tuning = f"{self.wall_s:6.1f} s {self.trials or '':5}" if self.wall_s else ""
        spread = f"{min(self.launch_ratios):.3f} to {max(self.launch_ratios):.3f}"
        return (
            f"{self.name:14}{tuning:14} {self.model_s * 1e3:9.3f} ms {self.ratio:6.3f} ({spread}), "
            f"output off by {self.output_error:.0e}"
        )


class Comparison:
    """Every run starts with empty caches, in a folder of its own."""

    def __init__(self, workload: str, device: str, out: Path) -> None:
        self._name, self._workload, self._device = workload, WORKLOADS[workload], device
        self._root = out / f"{workload}-{device}"

    def stock(self, name: str = "stock") -> Run:
        shutil.rmtree(self._root / name, ignore_errors=True)
        return Run("stock", name, wall_s=wall_time(self._workload.program, self.env(name, BEAM="2"))[0])

    def tune(self, kind: Kind, name: str, budget_s: float | None = None) -> Run:
        folder = self._root / name
        shutil.rmtree(folder, ignore_errors=True)
        watched = sys.executable, "-m", "bench.watched", str(folder / "worker.json")
        budget = ("--budget", f"{budget_s}s") if budget_s else ()
        only = ("--opts-only",) if kind == "opts-only" else ()
        command = [*watched, "tune", "--json", *budget, *only, *self._workload.arguments]
        wall_s, printed = wall_time(command, self.env(name))
        (folder / "report.json").write_text(printed)
        report, worker = json.loads(printed), json.loads((folder / "worker.json").read_text())
        [found] = report["targets"]
        figures = found["spent_s"], found["target"], found["trials"], found["speedup"]
        return Run(kind, name, budget_s, wall_s, *figures, worker)

    def pytorch(self) -> list[Run]:
        """Empty if PyTorch is not installed, or lacks this workload."""
        return [Run("pytorch", "pytorch")] if self._workload.in_pytorch and importlib.util.find_spec("torch") else []

    def time_models(self, runs: list[Run], reference: Run, launches: int, seconds: float) -> None:
        """`runs` starts with the untuned model. Where a process's buffers land moves its speed, hence `launches`."""
        timings = [self._time_launch(runs, seconds) for _ in range(launches)]
        untuned = np.load(self._output(runs[0]))
        for run in runs:
            run.model_s = statistics.median(each for times in timings for each in times[run.name])
            run.launch_ratios = [
                statistics.median(a / b for a, b in zip(times[run.name], times[reference.name])) for times in timings
            ]
            run.ratio = statistics.geometric_mean(run.launch_ratios)
            if run.kind != "pytorch":  # it has other weights
                run.output_error = float(np.abs(np.load(self._output(run)) - untuned).max() / np.abs(untuned).max())

    @contextlib.contextmanager
    def launched(self, variants: Sequence[tuple[Run, Mapping[str, str]]]) -> Iterator[list[subprocess.Popen[str]]]:
        """Each run's model with some settings, in a process that is ready for `step_seconds`."""
        processes = [self._launch(run, settings) for run, settings in variants]
        for (run, _), process in zip(variants, processes):
            if not process.stdout or process.stdout.readline() != "ready\n":
                raise SystemExit(f"the model of {run.name} did not start")
        yield processes
        for process in processes:
            process.communicate()

    def _time_launch(self, runs: list[Run], seconds: float) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {run.name: [] for run in runs}
        with self.launched([(run, {"BEAM": "2"} if run.kind == "stock" else {}) for run in runs]) as processes:
            end = time.monotonic() + seconds
            while len(times[runs[0].name]) < _LEAST_ROUNDS or time.monotonic() < end:
                for run, process in random.sample(list(zip(runs, processes)), len(runs)):
                    times[run.name].append(step_seconds(process))
        return times

    def _launch(self, run: Run, settings: Mapping[str, str]) -> subprocess.Popen[str]:
        wrapper = () if run.kind in ("untuned", "stock", "pytorch") else (*AUTOTUNE, "run", "--")
        framework, env = "pytorch" if run.kind == "pytorch" else "tinygrad", self.env(run.name, **settings)
        command = [*wrapper, sys.executable, "-m", "bench.timing.paced", self._name, framework, str(self._output(run))]
        return subprocess.Popen(command, env=env, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def _output(self, run: Run) -> Path:
        return self._root / run.name / "output.npy"

    def env(self, folder: str, **settings: str) -> dict[str, str]:
        return environment(self._device, self._root / folder, **settings)


def step_seconds(process: subprocess.Popen[str]) -> float:
    assert process.stdout
    time.sleep(_SPINNING_S)
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())
