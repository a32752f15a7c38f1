"""Rebuild a shipped ranker: `collect` measures trials on random layers, and `fit` turns them into trees."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import click
import msgpack

from autotune.compiler.device.devices import DeviceName
from autotune.db import wire
from autotune.model.candidate import show_opts
from autotune.model.program import KernelInstance
from autotune.model.structure import KernelStructure
from autotune.model.submission import Search
from autotune.model.text import show_seconds
from autotune.model.trial import Trial
from autotune.system.processes import one_math_thread
from autotune.tune.cost import fitting, rankers
from autotune.tune.cost.history import History
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.measure.measurer import Measurer, Untunable
from autotune.tune.search.joint import JointSearch
from autotune.tune.search.kernel_search import KernelSearch, Method
from autotune.tune.search.proposers import Proposers
from autotune.tune.search.trials import leader
from bench.ranker import curious
from bench.timing.launch import OUT
from bench.workloads import layers

data_file = click.option(
    "--data", type=Path, default=OUT / "ranker_trials.msgpack", help="One kind of device to a file."
)


@dataclass(frozen=True)
class Sample:
    FORMAT: ClassVar[int] = 1

    name: str
    structure: KernelStructure
    default_s: float
    trials: tuple[Trial, ...]

    def history(self) -> History:
        return History(ScoredSpace(self.structure), self.trials, self.default_s)


def load(data: Path) -> list[Sample]:
    with data.open("rb") as file:
        return [wire.unpack(Sample, packed) for packed in msgpack.Unpacker(file)]


def held_out_regrets(tables: Sequence[fitting.Table], start: rankers.Ranker) -> list[float]:
    """For each kernel, the regret of a ranker that was fitted without it, but on other random layers like it."""
    folds = min(fitting.FOLDS, len(tables))
    rests = ([each for at, each in enumerate(tables) if at % folds != fold] for fold in range(folds))
    fitted = [fitting.fit(rest, start) for rest in rests]
    return [fitting.regret(fitted[at % folds](table.rows), table) for at, table in enumerate(tables)]


class _InTurn(KernelSearch):
    """Small kernels teach as much as large ones."""

    @property
    def rate(self) -> float:
        return 1 / (len(self.trials) + len(self.compiling))


def search_together(
    measurer: Measurer, method: Method, kernels: Sequence[tuple[str, KernelInstance]], known: Sequence[History]
) -> list[Sample]:
    for _, instance in kernels:
        measurer.prepare(instance)
    searches: list[tuple[str, KernelSearch]] = []
    for name, instance in kernels:
        try:
            structure, default, default_s = measurer.baseline(instance)
        except Untunable as error:
            click.echo(f"skipped {name}: {error}")
            continue
        history = History(ScoredSpace(structure), [default], default_s)
        comparable = [other for other in known if other.scored.space.structure.clang == structure.clang]
        searches.append(
            (name, _InTurn(measurer, instance, history, method, functools.partial(list, history.nearest(comparable))))
        )
    JointSearch(measurer, [each for _, each in searches], ask_early=method.proposers.in_background).measure_all(
        lambda: True
    )
    histories = ((name, each.history) for name, each in searches)
    return [Sample(name, each.scored.space.structure, each.default_s, tuple(each.trials)) for name, each in histories]


@click.group(help=__doc__)
def main() -> None:
    one_math_thread()


@main.command()
@click.option("--device", default="CPU", show_default=True)
@click.option("--minutes", default=10.0, show_default=True)
@click.option("--trials", default=16, show_default=True, help="For each kernel.")
@click.option("--seed", default=0, show_default=True, help="Another seed adds other kernels to the data.")
@data_file
def collect(device: str, minutes: float, trials: int, seed: int, data: Path) -> None:
    data.parent.mkdir(exist_ok=True)
    known = [sample.history() for sample in load(data)] if data.exists() else []
    end = time.monotonic() + 60 * minutes
    with Measurer(DeviceName.parse(device)) as measurer:
        instances = layers.instances(seed, for_cards=not measurer.open().on_host_cores)
        with Proposers.beside(measurer) as proposers:
            method = Method(
                Search(seed=seed, opts_only=True), functools.partial(curious.propose, trials=trials), proposers
            )
            while True:
                for sample in search_together(
                    measurer, method, list(itertools.islice(instances, measurer.pool.size)), known
                ):
                    known.append(sample.history())
                    with data.open("ab") as file:
                        file.write(msgpack.packb(wire.pack(sample)))
                    best = leader(sample.trials)
                    took = show_seconds(sample.default_s * best.ratio)
                    click.echo(f"{sample.name:42} {1 / best.ratio:5.2f}x {took:>8}  {show_opts(best.opts)}")
                if time.monotonic() > end:
                    break


@main.command()
@data_file
@click.option("--output", type=Path, help="Default: the shipped ranker for the data's kind of device.")
def fit(data: Path, output: Path | None) -> None:
    samples = load(data)
    if len(samples) < 2:
        raise click.ClickException(f"it takes two kernels to hold one out, and {data} has {len(samples)}; collect more")
    has_local = samples[0].structure.has_local
    tables, rules = (
        [fitting.Table.of(each.history()) for each in samples],
        rankers.rules_alone(0.0 if has_local else 1.0),
    )
    click.echo(f"{sum(len(each.times) for each in tables)} trials of {len(tables)} kernels")
    regrets = {
        "rules": [fitting.regret(rules(table.rows), table) for table in tables],
        "rules and trees": held_out_regrets(tables, rules),
    }
    for name, values in regrets.items():
        slowdown = math.exp(statistics.fmean(values))
        click.echo(f"{name}: on held-out kernels the first picks take {slowdown:.2f}x the best trial's time")
    shipped = Path(rankers.__file__).with_name(rankers.SHIPPED_FILES[has_local])
    (output or shipped).write_bytes(fitting.fit(tables, rules).data)


if __name__ == "__main__":
    main()
