"""Time to a tuned model: stock BEAM=2 against `autotune tune`, on the same cores, one after the other.

Every run starts with empty caches and is timed from launch to exit. Then each resulting model runs in fresh
processes, which are timed step by step in turn. Run nothing else meanwhile.
"""

from __future__ import annotations

import json
import math
import random
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np

from bench import plot
from bench.workloads import AUTOTUNE, OUT, ROOT, WORKLOADS, environment, wall_time

CLOSE = 1.03  # within 3% of BEAM=2's model time
COLD_SHARES, WARM_SHARES = (1 / 28, 1 / 13, 1 / 7), (1 / 50, 1 / 25, 1 / 12)  # budgets, as shares of BEAM=2's time
# Where a process's buffers land in memory moves its speed by several percent, so each model is launched several times.
_LAUNCHES, _LEAST_ROUNDS, _TIMING_S = 3, 5, 10.0


@dataclass
class Run:
    kind: str  # untuned, stock, cold, warm, or long: a cold run with a large budget
    budget_s: float | None
    folder: str
    wall_s: float = 0.0
    trials: int = 0
    model_s: float = 0.0
    ratio: float = 0.0  # its model time over BEAM=2's: the mean over the launches of the median over the rounds
    launch_ratios: list[float] = field(default_factory=list)
    output_error: float = 0.0  # the largest difference from the untuned output, over that output's largest value


class Bench:
    def __init__(self, name: str, device: str) -> None:
        self._name, self._device, self._workload = name, device, WORKLOADS[name]
        self._root = OUT / f"{name}-{device}"

    def stock(self, keep: bool) -> Run:
        saved = self._root / "stock" / "wall_s"
        if not (keep and saved.exists()):
            shutil.rmtree(saved.parent, ignore_errors=True)
            saved.write_text(str(wall_time(self._workload.program, self._env("stock", BEAM="2"))[0]))
        return Run("stock", None, "stock", float(saved.read_text()))

    def tune(self, kind: str, budget_s: float | None) -> Run:
        run = Run(kind, budget_s, f"{kind}-{budget_s or 'default'}")
        shutil.rmtree(self._root / run.folder, ignore_errors=True)
        if kind == "warm":
            shutil.copytree(self._root / "other-default" / "home", self._root / run.folder / "home")
        budget = ("--budget", f"{budget_s}s") if budget_s else ()
        source = self._workload.other_size if kind == "other" else self._workload.tune
        run.wall_s, printed = wall_time([AUTOTUNE, "tune", "--json", *budget, *source], self._env(run.folder))
        run.trials = json.loads(printed)["trials"]
        return run

    def time_models(self, runs: list[Run]) -> None:
        """`runs` starts with the untuned model and BEAM=2's."""
        launches = [self._time_launch(runs) for _ in range(_LAUNCHES)]
        untuned = np.load(self._root / runs[0].folder / "output.npy")
        for index, run in enumerate(runs):
            run.model_s = statistics.median(seconds for times in launches for seconds in times[index])
            ratios = [statistics.median(a / b for a, b in zip(times[index], times[1])) for times in launches]
            run.ratio, run.launch_ratios = statistics.geometric_mean(ratios), ratios
            output = np.load(self._root / run.folder / "output.npy")
            run.output_error = float(np.abs(output - untuned).max() / np.abs(untuned).max())

    def _time_launch(self, runs: list[Run]) -> list[list[float]]:
        processes = [self._launch(run) for run in runs]
        for run, process in zip(runs, processes):
            if not process.stdout or process.stdout.readline() != "ready\n":
                raise SystemExit(f"the model of {run.folder} did not start")
        times: list[list[float]] = [[] for _ in runs]
        order, end = list(range(len(runs))), time.monotonic() + _TIMING_S
        while len(times[1]) < _LEAST_ROUNDS or time.monotonic() < end:
            random.shuffle(order)
            for index in order:
                times[index].append(_step(processes[index]))
        for process in processes:
            process.communicate()
        return times

    def _launch(self, run: Run) -> subprocess.Popen[str]:
        wrapper = () if run.kind in ("untuned", "stock") else (AUTOTUNE, "run", "--")
        env = self._env(run.folder, **({"BEAM": "2"} if run.kind == "stock" else {}))
        command = [
            *wrapper,
            sys.executable,
            "-m",
            "bench.paced",
            self._name,
            str(self._root / run.folder / "output.npy"),
        ]
        return subprocess.Popen(command, env=env, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def _env(self, folder: str, **settings: str) -> dict[str, str]:
        return environment(self._device, self._root / folder, **settings)


def _step(process: Any) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def measure(name: str, device: str, keep_stock: bool, long_limit: float, quick: bool) -> list[Run]:
    bench = Bench(name, device)
    stock = bench.stock(keep_stock)
    runs = [Run("untuned", None, "untuned"), stock, bench.tune("cold", None)]
    if not quick:
        runs += [bench.tune("cold", round(share * stock.wall_s, 1)) for share in COLD_SHARES]
        bench.tune("other", None)
        runs += [bench.tune("warm", round(share * stock.wall_s, 1)) for share in WARM_SHARES]
        # Less the time that it takes outside its budget, so that the whole run fits.
        outside_s = max(run.wall_s - (run.budget_s or 0) for run in runs[4:6])
        runs.append(bench.tune("long", round(min(stock.wall_s, long_limit) - outside_s)))
    bench.time_models(runs)
    return runs


def summarise(runs: list[Run]) -> dict[str, float | None]:
    def times_less(*kinds: str) -> float | None:
        close = [run.wall_s for run in runs if run.kind in kinds and run.ratio <= CLOSE]
        return runs[1].wall_s / min(close) if close else None

    return {
        "cold_times_less": times_less("cold", "long"),
        "warm_times_less": times_less("warm"),
        "long_times_faster": next((1 / run.ratio for run in runs if run.kind == "long"), None),
        "default_speedup": runs[0].ratio / runs[2].ratio,
    }


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--device", default="CPU", show_default=True)
@click.option("--keep-stock", is_flag=True, help="Reuse the last stock runs. Not for published figures.")
@click.option("--long-limit", default=math.inf, help="Seconds. Gives the long run less time than BEAM=2 took.")
@click.option("--quick", is_flag=True, help="Only the default budget on an empty store.")
@click.option("--output", type=Path, default=OUT / "speed.json", help="The plot goes beside it, as .png.")
def main(names: tuple[str, ...], device: str, keep_stock: bool, long_limit: float, quick: bool, output: Path) -> None:
    results: dict[str, Any] = {}
    for name in names or WORKLOADS:
        runs = measure(name, device, keep_stock, long_limit, quick)
        results[name] = {"title": WORKLOADS[name].title, **summarise(runs), "runs": [asdict(run) for run in runs]}
        for run in runs:
            click.echo(
                f"{name:9}{run.folder:14}{run.wall_s:7.1f} s {run.trials:5} trials {run.model_s * 1e3:8.1f} ms "
                f"{run.ratio:6.3f} of BEAM=2's, output off by {run.output_error:.0e}"
            )
    means = {
        key: statistics.geometric_mean(values) if all(values := [each[key] for each in results.values()]) else None
        for key in summarise(runs)
    }
    checks = json.loads(wall_time([AUTOTUNE, "doctor", "--json"], environment(device, OUT / "doctor"))[1])
    document = {"target": checks[-1]["detail"], "stock_kept": keep_stock, "means": means, "workloads": results}
    output.write_text(json.dumps(document, indent=1) + "\n")
    plot.draw(document, output.with_suffix(".png"))
    click.echo(json.dumps(means))


if __name__ == "__main__":
    main()
