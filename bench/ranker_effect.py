"""Does `ranker fit` help programs that it has not seen?

It tunes some workloads and fits a ranker. Then it tunes each of the other programs twice, from a copy of that store
with the ranker and from one without, and times the two tuned models in turn. A ranker that `ranker fit` refuses is
tried all the same, to see whether the refusal was right. Run it again to add more runs, which narrows the intervals.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click

from autotune.compiler.device.devices import DeviceName
from autotune.db.connection import Connection
from autotune.maintenance.rankers import searched_kernels
from autotune.store import Store
from autotune.system.processes import one_math_thread
from autotune.tune.cost import holding_out
from bench.timing.launch import AUTOTUNE, OUT, environment, wall_time
from bench.timing.runs import Comparison, Run
from bench.workloads import WORKLOADS

_GATHERED, _FITTED = "gathered", "fitted"  # the two stores, and the runs that start from them
_TEACHERS, _PROGRAMS = ("bert", "resnet50"), ("mobile", "mixer", "llama")
# Student's t for a 95% interval, by the degrees of freedom. Between two rows, the earlier one errs on the wide side.
_T = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 9: 2.26, 12: 2.18, 15: 2.13, 30: 2.04}
_FIRST_OVERHEAD_S = 60.0  # allowed for starting and timing a program, until one run has shown what it takes
_SECONDS = click.FloatRange(0, min_open=True)


def tune(name: str, budget_s: float, env: dict[str, str]) -> int:
    """Returns the number of trials."""
    command = [*AUTOTUNE, "tune", "--json", "--budget", f"{budget_s}s", *WORKLOADS[name].arguments]
    [target] = json.loads(wall_time(command, env)[1])["targets"]
    return target["trials"]


def copy_store(source: Path, folder: Path) -> None:
    """The new folder's other caches are empty."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source / "home", folder / "home")


class _FromStores(Comparison):
    def tune_from(self, store: Path, budget_s: float) -> Run:
        copy_store(store, self._root / store.name)
        return Run("budget", store.name, budget_s, trials=tune(self._name, budget_s, self.env(store.name)))


class Experiment:
    """Each step saves its result, and is skipped if that is already there."""

    def __init__(self, out: Path, device: str, settings: dict[str, Any]) -> None:
        self._out, self._device, self._file = out, device, out / "results.json"
        self.results: dict[str, Any] = {"settings": settings, "gathered": {}, "fit": None, "forced": False, "pairs": []}
        if self._file.exists():
            self.results = json.loads(self._file.read_text())
        if self.results["settings"] != settings:
            raise click.ClickException(f"{out} was begun with {self.results['settings']}; give those, or another --out")

    def gather(self, name: str, budget_s: float) -> None:
        if name not in self.results["gathered"]:
            self.results["gathered"][name] = tune(name, budget_s, self._env(_GATHERED))
            self._save()
        click.echo(f"gathered {self.results['gathered'][name]} trials of {name}")

    def fit(self) -> None:
        """Give the second store a ranker."""
        if not self.results["fit"]:
            copy_store(self._out / _GATHERED, self._out / _FITTED)
            [self.results["fit"]] = json.loads(wall_time([*AUTOTUNE, "ranker", "fit", "--json"], self._env(_FITTED))[1])
            self._save()
        fit = self.results["fit"]
        click.echo(f"`ranker fit` {'STORED' if fit['stored'] else 'REFUSED'} the ranker: {fit['detail']}")
        if fit["fitted"]:
            picks = f"{fit['fitted']:.2f}x the best trial's time with it, and {fit['current']:.2f}x without"
            click.echo(f"  on held-out {fit['held_out']}, the first picks take {picks}")
        if not (fit["stored"] or self.results["forced"]):
            self._force_a_ranker()
        if self.results["forced"]:
            click.echo("  it was stored by force, to see whether the refusal was right")

    def pairs_of(self, name: str) -> list[dict[str, Any]]:
        return [pair for pair in self.results["pairs"] if pair["program"] == name]

    def expected_seconds(self, name: str, budget_s: float) -> float:
        """How long `compare` may take."""
        return max((pair["took_s"] for pair in self.pairs_of(name)), default=2 * budget_s + _FIRST_OVERHEAD_S)

    def compare(self, name: str, budget_s: float, timing_s: float) -> None:
        start, repeat = time.monotonic(), len(self.pairs_of(name))
        comparison, stores = _FromStores(name, self._device, self._out), (_GATHERED, _FITTED)
        in_turn = reversed(stores) if repeat % 2 else stores
        runs = {store: comparison.tune_from(self._out / store, budget_s) for store in in_turn}
        without, fitted = runs[_GATHERED], runs[_FITTED]
        comparison.time_models([without, fitted], without, 1, timing_s)
        figures = {"model_s": [without.model_s, fitted.model_s], "trials": [without.trials, fitted.trials]}
        self.results["pairs"].append(
            {"program": name, "speed": 1 / fitted.ratio, "took_s": time.monotonic() - start, **figures}
        )
        self._save()
        both = (f"{run.model_s * 1e3:.2f} ms after {run.trials} trials" for run in (fitted, without))
        click.echo(f"{name}, run {repeat + 1}: {1 / fitted.ratio:.2f}x; with the ranker {', without '.join(both)}")

    def _force_a_ranker(self) -> None:
        with patch.dict(os.environ, self._env(_FITTED), clear=True), Connection() as connection:
            store = Store(connection.redis)
            [(target, kernels)] = searched_kernels(store, DeviceName.parse(self._device).kind).items()
            if not kernels:
                raise click.ClickException("no kernel has enough trials to fit on; give a longer --gather")
            store.put_learned(target, "ranker", holding_out.fit(kernels).data)
        self.results["forced"] = True
        self._save()

    def _env(self, store: str) -> dict[str, str]:
        return environment(self._device, self._out / store)

    def _save(self) -> None:
        (unfinished := self._file.with_suffix(".tmp")).write_text(json.dumps(self.results, indent=1) + "\n")
        unfinished.replace(self._file)


def mean_and_margin(groups: Sequence[Sequence[float]]) -> tuple[float, float | None]:
    """The mean of the groups' means, and half of its 95% interval, from the spread within each group."""
    means = [statistics.fmean(group) for group in groups]
    if not (freedom := sum(len(group) - 1 for group in groups)):
        return statistics.fmean(means), None
    variance = sum((each - mean) ** 2 for group, mean in zip(groups, means) for each in group) / freedom
    error = math.sqrt(variance * sum(1 / len(group) for group in groups)) / len(groups)
    return statistics.fmean(means), error * _T[max(row for row in _T if row <= freedom)]


def summary(pairs: Sequence[dict[str, Any]]) -> str:
    gains = defaultdict(list)
    for pair in pairs:
        gains[pair["program"]].append(math.log(pair["speed"]))
    lines = ["Speed with the ranker over that without. The 95% intervals hold for these programs and this one store."]
    for name, groups in (*((name, [group]) for name, group in gains.items()), ("all", list(gains.values()))):
        mean, margin = mean_and_margin(groups)
        line = f"  {name:10} {math.exp(mean):.2f}x from {sum(map(len, groups))} runs"
        if margin is not None:
            verdict = "undecided" if abs(mean) <= margin else "it helps" if mean > 0 else "it hurts"
            line += f" ({math.exp(mean - margin):.2f}x to {math.exp(mean + margin):.2f}x): {verdict}"
        lines.append(line)
    return "\n".join(lines)


@click.command(help=__doc__)
@click.argument("programs", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--teacher", "teachers", multiple=True, default=_TEACHERS, type=click.Choice(list(WORKLOADS)))
@click.option("--device", default="CL", show_default=True)
@click.option("--gather", type=_SECONDS, default=150.0, show_default=True, help="Seconds of tuning for each teacher.")
@click.option("--budget", type=_SECONDS, default=15.0, show_default=True, help="Seconds of tuning for each program.")
@click.option("--timing", type=click.FloatRange(0), default=2.0, show_default=True, help="Seconds to time two models.")
@click.option("--repeats", type=click.IntRange(1), default=12, show_default=True, help="Most runs of a program.")
@click.option("--minutes", type=_SECONDS, default=15.0, show_default=True, help="Begin no run that would end later.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default=OUT / "ranker_effect")
def main(
    programs: tuple[str, ...],
    teachers: tuple[str, ...],
    device: str,
    gather: float,
    budget: float,
    timing: float,
    repeats: int,
    minutes: float,
    out: Path,
) -> None:
    one_math_thread()
    end, programs = time.monotonic() + 60 * minutes, programs or _PROGRAMS
    if seen := set(programs) & set(teachers):
        raise click.UsageError(f"{min(seen)} cannot be both a teacher and a program")
    settings = {"device": device, "teachers": list(teachers), "gather": gather, "budget": budget}
    experiment = Experiment(out.resolve(), device, settings)
    for name in teachers:
        experiment.gather(name, gather)
    experiment.fit()
    waiting = sorted(set(programs), key=lambda name: (len(experiment.pairs_of(name)), programs.index(name)))
    while waiting:
        name = waiting.pop(0)
        if (
            len(experiment.pairs_of(name)) >= repeats
            or time.monotonic() + experiment.expected_seconds(name, budget) > end
        ):
            continue
        try:
            experiment.compare(name, budget, timing)
            waiting.append(name)
        except SystemExit as failure:  # one of its commands failed
            click.echo(f"{name} gets no more runs: {failure}", err=True)
    pairs = experiment.results["pairs"]
    click.echo(summary(pairs) if pairs else "No program has had a run. Run it again to go on.")


if __name__ == "__main__":
    main()
