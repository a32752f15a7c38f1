"""Time a public model from launch to its first result, with stock tinygrad and under `autotune run` with no store.

Each round starts both with empty caches, and then both again with the caches that those starts left.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

from bench.public_models import file_of
from bench.timing.launch import AUTOTUNE, environment, wall_time

_SIDES = {"stock": (), "run": (*AUTOTUNE, "run", "--")}
_CACHES = "empty", "warm"


def _round(model: list[str], order: list[str]) -> dict[tuple[str, str], float]:
    """Seconds, by side and state of the caches."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for caches in _CACHES:
            for side in order:
                program = sys.executable, "-m", "bench.public_models", *model, "--steps", "0"
                command = *_SIDES[side], *program, "--output", f"{folder}/{side}.npy"
                seconds[side, caches] = wall_time(command, environment("CPU", Path(folder, side)))[0]
            stock, ours = (np.load(f"{folder}/{side}.npy") for side in _SIDES)
            if not np.allclose(ours, stock, 1e-3, 1e-3 * np.abs(stock).max()):
                raise SystemExit(f"{model[0]}'s result differs from stock tinygrad's")
    return seconds


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, metavar="NAME[,DIMENSION=SIZE...] ...")
@click.option("--rounds", default=3, show_default=True)
def main(models: tuple[str, ...], rounds: int) -> None:
    ratios = defaultdict(list)
    for model in (each.split(",") for each in models):
        file_of(model[0])
        timed = [_round(model, sorted(_SIDES, reverse=bool(number % 2))) for number in range(rounds)]
        for caches in _CACHES:
            stock, ours = (statistics.median(each[side, caches] for each in timed) for side in _SIDES)
            ratios[caches].append(ratio := ours / stock)
            click.echo(f"{' '.join(model):24} {caches:5} caches: stock {stock:5.1f} s, run {ours:5.1f} s, {ratio:.2f}x")
    for caches, each in ratios.items():
        click.echo(f"geometric mean, {caches} caches: {statistics.geometric_mean(each):.2f}x")


if __name__ == "__main__":
    main()
