"""Time a model's step in stock tinygrad, under `autotune run` with an empty store, tuned, and in onnxruntime.

A model is one of bench/public_models.py, as in `minilm,tokens=200`, or of bench/workloads, such as `training`. The
sides take turns, and their outputs are compared. A later run uses the store that an earlier one tuned.
"""

from __future__ import annotations

import contextlib
import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from bench import public_models
from bench.timing.launch import AUTOTUNE, OUT, ROOT, environment, wall_time
from bench.timing.runs import step_seconds
from bench.workloads import WORKLOADS

_SIDES, _PEER = ("stock", "instant", "tuned"), "onnxruntime"
_RATIOS = ("instant", "stock"), ("instant", "tuned"), ("instant", _PEER), ("tuned", _PEER)
_LEAST_ROUNDS = 5
_MOST_ERROR = 1e-3  # over the output's largest value


@dataclass(frozen=True)
class Model:
    name: str
    sizes: list[str]
    folder: Path
    is_tuned: bool

    @classmethod
    def parse(cls, text: str, out: Path, is_tuned: bool) -> Model:
        name, *sizes = text.split(",")
        if name in public_models.MODELS:
            public_models.file_of(name)
        elif name not in WORKLOADS or sizes:
            known = ", ".join(dict.fromkeys([*public_models.MODELS, *WORKLOADS]))
            raise click.UsageError(f"{text} is not a model; choose from {known}. Only the public ones take sizes")
        return cls(name, sizes, out.absolute() / "instant" / text, is_tuned)

    def __str__(self) -> str:
        return " ".join([self.name, *self.sizes])

    @property
    def _public_program(self) -> list[str] | None:
        is_public = self.name in public_models.MODELS
        return [sys.executable, "-m", "bench.public_models", self.name, *self.sizes] if is_public else None

    @property
    def sides(self) -> tuple[str, ...]:
        ours = _SIDES if self.is_tuned else _SIDES[:-1]
        return (*ours, _PEER) if self._public_program else ours

    def tune(self, budget: str | None, afresh: bool) -> None:
        if (report := self.folder / "tuned" / "report.json").exists() and not afresh:
            return
        shutil.rmtree(report.parent, ignore_errors=True)
        workload = ("--", *program) if (program := self._public_program) else WORKLOADS[self.name].arguments
        command = [*AUTOTUNE, "tune", "--json", *(("--budget", budget) if budget else ()), *workload]
        seconds, printed = wall_time(command, environment("CPU", report.parent))
        report.write_text(printed)
        click.echo(f"{self}: tuned in {seconds:.0f} s")

    def launch(self, side: str) -> subprocess.Popen[str]:
        folder, env = self.folder / side, environment("CPU", self.folder / side)
        wrapper = () if side in ("stock", _PEER) else (*AUTOTUNE, "run", "--stats", str(folder / "stats.json"), "--")
        paced = [sys.executable, "-m", "bench.timing.paced", self.name, "tinygrad"]
        program = [*program, "--paced", "--output"] if (program := self._public_program) else paced
        command = [*wrapper, *program, str(folder / "output.npy"), *["--onnxruntime"] * (side == _PEER)]
        return subprocess.Popen(command, env=env, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def error(self, side: str) -> float:
        stock, ours = (np.load(self.folder / each / "output.npy") for each in ("stock", side))
        return float(np.abs(ours - stock).max() / np.abs(stock).max())

    def stats(self, side: str) -> dict[str, float]:
        return json.loads((self.folder / side / "stats.json").read_text())


def _time_a_launch(model: Model, seconds: float) -> dict[str, list[float]]:
    """A step's seconds in each round. Stock tinygrad drops out once it has had its share of the time."""
    times: dict[str, list[float]] = {side: [] for side in model.sides}
    with contextlib.ExitStack() as ending:
        processes = {side: ending.enter_context(model.launch(side)) for side in model.sides}
        for side, process in processes.items():
            if not process.stdout or process.stdout.readline() != "ready\n":
                raise SystemExit(f"{model} did not start ({side})")
        end = time.monotonic() + seconds
        while len(times["instant"]) < _LEAST_ROUNDS or time.monotonic() < end:
            sides = model.sides if sum(times["stock"]) <= seconds / 6 else model.sides[1:]
            for side in random.sample(sides, len(sides)):
                times[side].append(step_seconds(processes[side]))
    return times


def _speed(side: str, over: str, launches: list[dict[str, list[float]]]) -> float:
    """The mean over the launches, of the median over the rounds."""
    rounds = (zip(times[over], times[side]) for times in launches)
    return statistics.geometric_mean(statistics.median(theirs / ours for theirs, ours in each) for each in rounds)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, required=True, metavar="NAME[,DIMENSION=SIZE...] ...")
@click.option("--budget", metavar="TIME", help="For tuning each. Default: that of `autotune tune`.")
@click.option("--retune", is_flag=True, help="Tune afresh, even if an earlier run left a store.")
@click.option("--launches", default=1, show_default=True, help="Where a process's buffers land moves its speed.")
@click.option("--seconds", default=15.0, show_default=True, help="Of timing, in each launch.")
@click.option("--out", type=Path, default=OUT, help="Where the stores and caches are kept.")
@click.option("--no-tuning", is_flag=True, help="Leave the tuned model out.")
def main(
    names: tuple[str, ...], budget: str | None, retune: bool, launches: int, seconds: float, out: Path, no_tuning: bool
) -> None:
    speeds: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    wrong = []
    for model in [Model.parse(name, out, not no_tuning) for name in names]:
        if model.is_tuned:
            model.tune(budget, retune)
        timed = [_time_a_launch(model, seconds) for _ in range(launches)]
        medians = {side: statistics.median(each for times in timed for each in times[side]) for side in model.sides}
        errors = {side: model.error(side) for side in model.sides[1:]}
        wrong += [f"{model} ({side})" for side, error in errors.items() if not error <= _MOST_ERROR]
        stats = model.stats("instant")
        click.echo(
            f"{model}: {', '.join(f'{side} {each * 1e3:.2f} ms' for side, each in medians.items())}; "
            f"{stats['instant']} of {stats['misses']} kernels are instant; outputs off by {max(errors.values()):.0e}"
        )
        for side, over in (pair for pair in _RATIOS if set(pair) <= set(model.sides)):
            speeds[side, over][str(model)] = speed = _speed(side, over, timed)
            click.echo(f"  {side} is {speed:.2f}x {over}")
    for (side, over), found in speeds.items():
        mean, worst = statistics.geometric_mean(found.values()), min(found, key=found.__getitem__)
        click.echo(f"{side} over {over}, geometric mean: {mean:.2f}x; at worst {found[worst]:.2f}x, for {worst}")
    if wrong:
        raise SystemExit(f"these differ from stock tinygrad's result: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
