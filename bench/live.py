"""How soon a JIT loop under `run --live` is as fast as a restarted one, once its records are stored."""

from __future__ import annotations

import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click

from bench.timing.launch import AUTOTUNE, OUT, ROOT, environment, wall_time
from bench.timing.runs import Comparison, step_seconds
from bench.workloads import WORKLOADS

_CLOSE_ENOUGH, _ROUNDS = 1.05, 9


@click.command(help=__doc__)
@click.argument("name", type=click.Choice(list(WORKLOADS)))
@click.option("--budget", type=float, help="Seconds, for tuning.")
@click.option("--limit", default=120.0, show_default=True, help="Seconds to wait for it.")
@click.option("--out", type=Path, default=OUT)
def main(name: str, budget: float | None, limit: float, out: Path) -> None:
    Comparison(name, "CPU", out).tune("default", "restarted", budget)
    folder = out / f"{name}-CPU"
    shutil.rmtree(folder / "live", ignore_errors=True)
    tuned, empty, file = environment("CPU", folder / "restarted"), environment("CPU", folder / "live"), folder / "store"
    wall_time([*AUTOTUNE, "store", "export", str(file)], tuned)

    def launch(env: dict[str, str], *flags: str) -> subprocess.Popen[str]:
        paced = sys.executable, "-m", "bench.timing.paced", name, "tinygrad", str(folder / "output.npy")
        command = [*AUTOTUNE, "run", *flags, "--", *paced]
        process = subprocess.Popen(command, env=env, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert process.stdout and process.stdout.readline() == "ready\n"
        return process

    with launch(tuned) as restarted, launch(empty, "--live") as live:
        before, goal = (statistics.median(step_seconds(each) for _ in range(_ROUNDS)) for each in (live, restarted))
        wall_time([*AUTOTUNE, "store", "import", str(file)], empty)
        start, steps = time.monotonic(), [step_seconds(live)]
        while steps[-1] > _CLOSE_ENOUGH * goal and time.monotonic() < start + limit:
            steps.append(step_seconds(live))
        waited_s = time.monotonic() - start
        ratio = statistics.median(step_seconds(live) / step_seconds(restarted) for _ in range(_ROUNDS))
    click.echo(
        f"{name}: {before / goal:.2f}x a restarted loop's time at first, and {ratio:.2f}x after {waited_s:.0f} s; "
        f"the slowest step meanwhile took {max(steps) / before:.2f}x an untuned one"
    )


if __name__ == "__main__":
    main()
