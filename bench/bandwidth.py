"""A tuned step that is bound by memory, as a share of the rate at which one core reads memory.

That rate is the best of numpy's and OpenBLAS's, on an array of the step's size. It is timed in turn with the step.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np
from threadpoolctl import threadpool_limits

from bench import llama_step
from bench.runs import Comparison, step_seconds
from bench.workloads import AUTOTUNE, OUT, ROOT, WORKLOADS, environment

_OF_A_BLOCK = llama_step.WIDTH * 2 * (llama_step.WIDTH + llama_step.KV_HEADS * llama_step.HEAD)
_OF_A_BLOCK += 3 * llama_step.WIDTH * llama_step.HIDDEN
_WEIGHTS = llama_step.DEPTH * _OF_A_BLOCK + llama_step.VOCABULARY * llama_step.WIDTH


def read_seconds(array: np.ndarray) -> float:
    times = []
    for read in (array.max, lambda: array @ array[0]):
        start = time.perf_counter()
        read()
        times.append(time.perf_counter() - start)
    return min(times)


@click.command(help=__doc__)
@click.option("--workload", type=click.Choice(list(WORKLOADS)), default="llama", hidden=True)
@click.option("--budget", type=float, help="Seconds, for tuning.")
@click.option("--rounds", default=41, show_default=True)
@click.option("--out", type=Path, default=OUT)
def main(workload: str, budget: float | None, rounds: int, out: Path) -> None:
    Comparison(workload, "CPU", out).tune("default", "bandwidth", budget)
    folder, array = (
        out / f"{workload}-CPU" / "bandwidth",
        np.ones((_WEIGHTS // llama_step.WIDTH, llama_step.WIDTH), np.float32),
    )
    command = [
        *AUTOTUNE,
        "run",
        "--",
        sys.executable,
        "-m",
        "bench.paced",
        workload,
        "tinygrad",
        str(folder / "output.npy"),
    ]
    env, pipe = environment("CPU", folder), subprocess.PIPE
    with subprocess.Popen(command, env=env, cwd=ROOT, stdin=pipe, stdout=pipe, text=True) as step, threadpool_limits(1):
        assert step.stdout and step.stdout.readline() == "ready\n"
        times = [(read_seconds(array), step_seconds(step)) for _ in range(rounds)]
    share, rate = statistics.median(a / b for a, b in times), array.nbytes / statistics.median(a for a, _ in times)
    click.echo(
        f"it reads {array.nbytes / 1e6:.0f} MB of weights at {share:.0%} of the bandwidth, {rate / 1e9:.1f} GB/s"
    )


if __name__ == "__main__":
    main()
