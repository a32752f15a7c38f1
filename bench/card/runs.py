"""The processes that one step of bench/card/ starts. Each has a log, and is stopped when the step's time is up."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.card.sizes import SIZES, Sizes
from bench.timing.launch import AUTOTUNE, ROOT, environment

_GRACE_S = 3.0


class Failed(Exception):
    pass


class OutOfTime(Failed):
    pass


class Card(NamedTuple):
    dev: str  # for DEV. Empty leaves it unset
    name: str  # of the device that tinygrad then opens
    target: str
    is_real: bool
    is_exclusive: bool  # its driver lets only one process open it

    @property
    def is_simulated(self) -> bool:
        return self.name == "NULL"


class Timing(NamedTuple):
    seconds: dict[str, float]  # by step
    outputs: dict[str, np.ndarray]

    def error(self, reference: Timing) -> float:
        """The largest difference between their outputs, over the reference's largest value."""
        pairs = ((self.outputs[name], theirs) for name, theirs in reference.outputs.items())
        return float(np.max([np.abs(ours - theirs).max() / (np.abs(theirs).max() or 1) for ours, theirs in pairs]))


@dataclass(frozen=True)
class Runs:
    """A run has a name, and a folder of that name for its caches and its store."""

    card: Card
    size: str
    folder: Path
    deadline: float
    settings: Mapping[str, str] = field(default_factory=dict)  # of every process

    @property
    def sizes(self) -> Sizes:
        return SIZES[self.size]

    def program(self, program: str, run: str | None, seconds: float = 0.0) -> list[str]:
        """The command that leaves its result in a run's folder. With no run, it only compiles and runs once."""
        result = str(self.folder / run / "result.npz") if run else "-"
        return [sys.executable, "-m", "bench.card.programs", program, self.size, str(self.folder), result, str(seconds)]

    def result(self, run: str) -> Timing:
        with np.load(self.folder / run / "result.npz") as saved:
            outputs = {name: saved[name] for name in saved if name.startswith("output of ")}
            return Timing({name: float(saved[name]) for name in saved if name not in outputs}, outputs)

    def timed(self, program: str, run: str, **settings: str) -> Timing:
        """In stock tinygrad."""
        self.start(run, "timing", self.program(program, run, self.sizes.timing_s), **settings)
        return self.result(run)

    def served(self, program: str, run: str) -> tuple[Timing, dict[str, Any]]:
        """On that run's records. Returns the figures of `run --stats` too."""
        stats = self.folder / run / "stats.json"
        command = *AUTOTUNE, "run", "--stats", str(stats), "--", *self.program(program, run, self.sizes.timing_s)
        self.start(run, "timing", command)
        return self.result(run), json.loads(stats.read_text())

    def tune(self, run: str, budget_s: float, arguments: Sequence[str]) -> dict[str, Any]:
        """With empty caches. Its trials are saved beside the run's folder."""
        self.forget(run)
        worker, trials = self.folder / run / "worker.json", self.folder / f"{run}.trials"
        module = "bench.card.simulation" if self.card.is_simulated else "bench.watched"
        tune = sys.executable, "-m", module, str(worker), "tune", "--json", "--budget", f"{budget_s:.1f}s", *arguments
        wall_s = self.start(run, "tune", tune)
        [report] = json.loads(self.printed(run, "tune"))["targets"]
        self.start(run, "export", [*AUTOTUNE, "store", "export", "--trials", str(trials)])
        return {
            "budget_s": budget_s,
            "wall_s": wall_s,
            "trials": report["trials"],
            "trials_file": str(trials),
            "reported_speedup": report["speedup"],
            "winners": Counter(each["kind"] for each in report["kernels"] if each["state"] == "tuned"),
            "kernels": report["kernels"],
            "worker": json.loads(worker.read_text()),
        }

    def forget(self, run: str) -> None:
        shutil.rmtree(self.folder / run, ignore_errors=True)

    def start(self, run: str, log: str, command: Sequence[str], **settings: str) -> float:
        """Run a command to its end. Returns the seconds from launch to exit. Raises Failed."""
        folder, start = self.folder / run, time.monotonic()
        env = environment(
            self.card.dev, folder, PYTHONPATH=str(ROOT), NULL_ALLOW_COPYOUT="1", **self.settings, **settings
        )
        if not self.card.dev:
            del env["DEV"]
        with (folder / f"{log}.out").open("w") as out, (errors := folder / f"{log}.err").open("w") as err:
            process = subprocess.Popen(
                command, env=env, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True
            )
        try:
            code = process.wait(max(0.0, self.deadline - start))
        except subprocess.TimeoutExpired:
            raise OutOfTime(f"{run}'s {log} was stopped after {time.monotonic() - start:.0f} s") from None
        finally:
            _stop(process)
        if code:
            last_words = errors.read_text(errors="replace").strip().rpartition("\n")[2][:300]
            raise Failed(f"{run}'s {log} ended with {code}: {last_words} (see {errors})")
        return time.monotonic() - start

    def printed(self, run: str, log: str) -> str:
        return (self.folder / run / f"{log}.out").read_text()


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With whatever it has started. It is asked first, so that `autotune` can stop its Redis."""
    for number in (signal.SIGTERM, signal.SIGKILL) if process.poll() is None else ():
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_S)
