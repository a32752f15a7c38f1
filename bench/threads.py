"""What threads gain and cost: a tuned model on all cores, on one thread, beside PyTorch, and among other processes.

Each model is tuned by the default command, and the variants are then timed in turn. Run nothing else meanwhile.
"""

from __future__ import annotations

import random
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import click
from tinygrad import Device
from tinygrad.device import TinyELF

from autotune.compiler.codegen import pool_slot
from autotune.compiler.device.thread_pool import POOL
from autotune.system.cores import usable_cores
from bench.llm.paced import timed
from bench.timing.launch import OUT
from bench.timing.runs import Comparison, Run, step_seconds
from bench.workloads import WORKLOADS

_LEAST_ROUNDS, _STEPS_IN_A_CROWD = 5, 3
Process = subprocess.Popen[str]


def hand_over_s(pause_s: float, rounds: int) -> float:
    """A launch in which every thread has to turn up for its task. It includes a call from Python."""
    POOL.use(usable_cores())
    POOL.bound(TinyELF(pool_slot.EMPTY, "", Device["CPU"].renderer.target, ()))
    times = []
    for _ in range(rounds):
        if pause_s:
            time.sleep(pause_s)
        times.append(timed(POOL.rouse))
    return statistics.median(times)


def _in_turn(timers: Mapping[str, Callable[[], float]], seconds: float) -> dict[str, float]:
    """How many times as long each takes as the first: the median over the rounds."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    first, end = times[next(iter(timers))], time.monotonic() + seconds
    while len(first) < _LEAST_ROUNDS or time.monotonic() < end:
        for name in random.sample(list(timers), len(timers)):
            times[name].append(timers[name]())
    return {name: statistics.median(a / b for a, b in zip(own, first)) for name, own in times.items()}


def _all_at_once(processes: Sequence[Process]) -> float:
    """The mean time of a step."""
    for process in processes:
        print("\n" * (_STEPS_IN_A_CROWD - 1), file=process.stdin, flush=True)
    outputs = [process.stdout for process in processes if process.stdout] * _STEPS_IN_A_CROWD
    return statistics.fmean(float(each.readline()) for each in outputs)


def _scaling(comparison: Comparison, tuned: Run, seconds: float) -> dict[str, float]:
    one = {"AUTOTUNE_THREADS": "1"}
    variants = {"all cores": (tuned, {}), "one thread": (tuned, one)}
    for pytorch in comparison.pytorch():
        variants |= {"PyTorch on all cores": (pytorch, {}), "PyTorch on one thread": (pytorch, one)}
    with comparison.launched(list(variants.values())) as processes:
        return _in_turn({name: partial(step_seconds, each) for name, each in zip(variants, processes)}, seconds)


def _crowding(comparison: Comparison, tuned: Run, count: int, seconds: float) -> float:
    with comparison.launched([(tuned, {"AUTOTUNE_THREADS": "1"})] * count + [(tuned, {})] * count) as processes:
        crowds = {"one each": processes[:count], "all": processes[count:]}
        return _in_turn({name: partial(_all_at_once, each) for name, each in crowds.items()}, seconds)["all"]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--seconds", default=10.0, show_default=True, help="Of timing, for each comparison.")
@click.option("--keep", is_flag=True, help="Use the records that this or bench.speed left in --out.")
@click.option("--crowd/--no-crowd", default=True, help="Also run twice as many processes as there are cores.")
@click.option("--out", type=Path, default=OUT)
def main(names: tuple[str, ...], seconds: float, keep: bool, crowd: bool, out: Path) -> None:
    awake_s, asleep_s = hand_over_s(0, 2000), hand_over_s(0.002, 200)
    click.echo(
        f"a hand-over to {usable_cores()} threads: {awake_s * 1e6:.1f} us, or {asleep_s * 1e6:.0f} us if they sleep"
    )
    for name in names:
        comparison = Comparison(name, "CPU", out)
        tuned = Run("default", "default-1") if keep else comparison.tune("default", "default-1")
        click.echo(f"{WORKLOADS[name].title}: time over ours on all cores")
        for variant, ratio in list(_scaling(comparison, tuned, seconds).items())[1:]:
            click.echo(f"  {variant}: {ratio:.2f}x")
        if crowd:
            ratio = _crowding(comparison, tuned, count := 2 * usable_cores(), seconds)
            click.echo(f"  {count} processes on all cores each, over one thread each: {ratio:.2f}x")


if __name__ == "__main__":
    main()
