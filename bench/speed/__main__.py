"""Time to a tuned model: stock BEAM=2 against the default `autotune tune`, on the same cores, one after the other.

Every run starts with empty caches and is timed from launch to exit. Then the resulting models run in fresh processes,
which are timed step by step in turn, with PyTorch beside them if it is installed. Run nothing else meanwhile.
"""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from bench.speed import plot
from bench.timing.launch import OUT
from bench.timing.runs import Comparison, Run
from bench.workloads import USUAL, WORKLOADS

CURVE_SHARES = 1 / 6, 1 / 3, 1 / 2  # further budgets, as shares of what the default command spent


def measure(comparison: Comparison, repeats: int, curve: bool, launches: int, seconds: float) -> list[Run]:
    runs = [Run("untuned", "untuned")]
    for number in range(1, repeats + 1):
        runs += [comparison.stock(f"stock-{number}"), comparison.tune("default", f"default-{number}")]
        if curve:
            runs.append(comparison.tune("opts-only", f"opts-only-{number}"))
    for budget_s in (round(share * runs[2].spent_s, 1) for share in CURVE_SHARES if curve):
        runs.append(comparison.tune("budget", f"budget-{budget_s}s", budget_s))
    runs += comparison.pytorch()
    comparison.time_models(runs, runs[1], launches, seconds)
    return runs


def ratios(runs: list[Run]) -> dict[str, list[float]]:
    """One value for each repeat. Each of our runs is set against the BEAM=2 run just before it."""
    stock, default, opts_only, pytorch = (
        [run for run in runs if run.kind == kind] for kind in ("stock", "default", "opts-only", "pytorch")
    )
    ours = [run for run in runs if run.kind in ("default", "budget")]
    found = {
        "default: times less tuning than BEAM=2": [a.wall_s / b.wall_s for a, b in zip(stock, default)],
        "default: model speed over BEAM=2's": [a.ratio / b.ratio for a, b in zip(stock, default)],
        "default: model speed over untuned": [runs[0].ratio / each.ratio for each in default],
        "default: model time over PyTorch's": [each.ratio / limit.ratio for limit in pytorch for each in default],
        "default: model speed over --opts-only's": [a.ratio / b.ratio for a, b in zip(opts_only, default)],
        "times less tuning, for the quickest run whose model is as fast as BEAM=2's": [
            each.wall_s / min(as_fast)
            for each in stock
            if (as_fast := [run.wall_s for run in ours if run.ratio <= each.ratio])
        ],
    }
    return {name: values for name, values in found.items() if values}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--device", default="CPU", show_default=True)
@click.option("--repeats", default=3, show_default=True, help="Of BEAM=2 and of ours, in turn.")
@click.option("--curve/--no-curve", default=True, help="Also tune with --opts-only, and at three budgets.")
@click.option("--launches", default=3, show_default=True, help="How often each model is started and timed.")
@click.option("--seconds", default=10.0, show_default=True, help="Of timing, for each launch.")
@click.option("--out", type=Path, default=OUT, help="Gets speed.json, speed.png, and a folder for each run.")
def main(
    names: tuple[str, ...], device: str, repeats: int, curve: bool, launches: int, seconds: float, out: Path
) -> None:
    """Results of other workloads that speed.json already holds stay in it."""
    path = out / "speed.json"
    document: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
    for name in names or USUAL:
        runs = measure(Comparison(name, device, out), repeats, curve, launches, seconds)
        title = f"{WORKLOADS[name].title} on {device}"
        document[title] = {"ratios": ratios(runs), "runs": [asdict(run) for run in runs]}
        path.write_text(json.dumps(document, indent=1) + "\n")
        click.echo("\n  ".join([title, *map(str, runs)]))
        for what, values in ratios(runs).items():
            click.echo(f"  {what}: {statistics.geometric_mean(values):.2f} ({min(values):.2f} to {max(values):.2f})")
    plot.draw(document, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
