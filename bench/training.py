"""A distilgpt2 fine-tuning step under `autotune run` with an empty store, in float32 and bfloat16, beside PyTorch.

The three processes make their steps in turn, on the same cores, from the same random weights and tokens.
"""

from __future__ import annotations

import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from bench.timing.launch import AUTOTUNE, ROOT, environment
from bench.timing.runs import step_seconds

_PEER, _OURS, _NARROW = "PyTorch, float32", "autotune, float32", "autotune, bfloat16"
# A loss may differ from PyTorch's by this share. bfloat16 weights lose the smallest updates.
_TOLERANCES = {_PEER: 0.0, _OURS: 0.01, _NARROW: 0.05}


@click.command(help=__doc__)
@click.option("--pytorch", default=sys.executable, help="A Python that has torch and numpy. Default: this one.")
@click.option("--optimiser", type=click.Choice(["adamw", "sgd"]), default="adamw", show_default=True)
@click.option("--tokens", type=click.IntRange(1, 1024), default=128, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=9, show_default=True)
def main(pytorch: str, optimiser: str, tokens: int, rounds: int) -> None:
    ours = *AUTOTUNE, "run", "--", sys.executable
    runs = {
        _PEER: ((pytorch,), "pytorch", "float32"),
        _OURS: (ours, "tinygrad", "float32"),
        _NARROW: (ours, "tinygrad", "bfloat16"),
    }
    processes, losses = {}, {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        for name, (python, framework, dtype) in runs.items():
            command = [*python, "-m", "bench.workloads.fine_tuning", framework, dtype, optimiser, str(tokens)]
            env, start = environment("CPU", Path(folder) / dtype), time.perf_counter()
            process = subprocess.Popen(
                command, env=env, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            processes[name] = running.enter_context(process)
            if not (line := process.stdout and process.stdout.readline()):
                raise click.ClickException(f"{name} did not start: {' '.join(command)}")
            losses[name] = json.loads(line)
            shown = ", ".join(f"{each:.4f}" for each in losses[name])
            click.echo(f"{name}: the first losses are {shown}, after {time.perf_counter() - start:.0f} s")
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(rounds):
            for name in random.sample(list(runs), len(runs)):
                times[name].append(step_seconds(processes[name]))

    for name, reference in ((_PEER, None), (_OURS, _PEER), (_NARROW, _OURS)):
        line = f"{name:20}{statistics.median(times[name]) * 1e3:7.0f} ms a step"
        if reference:
            speed = statistics.median(theirs / each for theirs, each in zip(times[reference], times[name]))
            line += f", {speed:.2f}x the speed of {reference}"
        click.echo(line)
    for name, tolerance in _TOLERANCES.items():
        if not all(abs(each - theirs) <= tolerance * theirs for each, theirs in zip(losses[name], losses[_PEER])):
            raise click.ClickException(f"the losses of {name} are more than {tolerance:.0%} from PyTorch's")


if __name__ == "__main__":
    main()
