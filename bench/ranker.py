"""Rebuild the shipped CPU ranker: `collect` measures trials on random layers, and `fit` turns them into trees."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import msgpack
import numpy as np

from autotune import wire
from autotune.compiler.devices import DeviceName
from autotune.learn import features, prior
from autotune.learn.model import History, Landscape
from autotune.measure.lab import Lab
from autotune.search import guided, transfer
from autotune.search.explorer import Explorer
from autotune.search.problem import Problem, Proposal, leader
from autotune.types import Anatomy, Search, Trial

DATA = Path(__file__).parent / "out" / "ranker_trials.msgpack"
TREES, DEPTH = 160, 6


@dataclass(frozen=True)
class Sample:
    name: str
    anatomy: Anatomy
    default_s: float
    trials: tuple[Trial, ...]

    def history(self, learned: bool) -> History:
        return History(Landscape(self.anatomy, learned), self.trials, self.default_s)


def load() -> list[Sample]:
    with DATA.open("rb") as file:
        return [wire.unpack(Sample, packed) for packed in msgpack.Unpacker(file)]


def curious(problem: Problem) -> Iterator[Proposal]:
    """The guided search, with one pick in three taken from further down its list."""
    proposals = list(itertools.islice(guided.propose(problem, per_second=random.random() < 0.5), 120))
    return iter(proposals[random.randrange(len(proposals)) :] if proposals and random.random() < 1 / 3 else proposals)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--minutes", default=10.0, show_default=True)
@click.option("--trials", default=16, show_default=True, help="For each kernel.")
@click.option("--seed", default=0, show_default=True, help="Another seed adds other kernels to the data.")
@click.option("--rules-only", is_flag=True, help="Do not let the current ranker choose the trials.")
def collect(minutes: float, trials: int, seed: int, rules_only: bool) -> None:
    from bench.layers import subjects

    random.seed(seed)
    DATA.parent.mkdir(exist_ok=True)
    known = [sample.history(not rules_only) for sample in load()] if DATA.exists() else []
    end = time.monotonic() + 60 * minutes
    with Lab(DeviceName.parse("CPU")) as lab:
        lab.open()
        for name, subject in itertools.takewhile(lambda _: time.monotonic() < end, subjects(seed)):
            anatomy, default, default_s = lab.baseline(subject)
            landscape = Landscape(anatomy, not rules_only)
            comparable = (other for other in known if other.landscape.space.anatomy.clang == anatomy.clang)
            relatives = sorted(comparable, key=lambda other: transfer.distance(other.landscape, landscape))[:6]
            explorer = Explorer(lab, subject, History(landscape, [default], default_s), Search(), curious, relatives)
            explorer.run(while_=lambda: len(explorer.trials) <= trials)  # noqa: B023 - used at once
            known.append(explorer.history)
            with DATA.open("ab") as file:
                file.write(msgpack.packb(wire.pack(Sample(name, anatomy, default_s, tuple(explorer.trials)))))
            best = leader(explorer.trials)
            gflops = anatomy.flops / default_s / best.ratio / 1e9
            click.echo(f"{name:42} {1 / best.ratio:5.2f}x {gflops:5.1f} GFLOPS  {' '.join(map(str, best.opts))}")


def table(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    history = sample.history(learned=False)
    timed = list(dict(history.timed()).items())  # plans that gave one binary share one ratio
    return history.landscape.rows([plan for _, plan in timed]), np.array([history.log_time(r) for r, _ in timed])


def train(tables: list[tuple[np.ndarray, np.ndarray]]) -> prior.Forest:
    import lightgbm

    rows, times = (np.concatenate(parts) for parts in zip(*tables))
    errors = times - prior.cpu_rules(rows)
    # The order of the fast candidates matters; how slow the slow ones are does not.
    weights = np.concatenate([0.25 + np.exp(own.min() - own) for _, own in tables])
    settings = {
        "objective": "huber", "alpha": 0.3, "learning_rate": 0.1, "num_leaves": 32, "max_depth": DEPTH,
        "min_data_in_leaf": 6, "feature_fraction": 0.35, "bagging_fraction": 0.8, "bagging_freq": 1,
        "seed": 0, "deterministic": True, "num_threads": 1, "verbose": -1, "use_missing": False,
    }  # fmt: skip
    # All of a kernel's times share the noise of one default's. Fit that part, and take most of it out.
    owners, offsets = np.repeat(range(len(tables)), [len(own) for _, own in tables]), np.zeros(len(tables))
    for trees in (10, 25, 50, TREES):
        booster = lightgbm.train(settings, lightgbm.Dataset(rows, errors - offsets[owners], weight=weights), trees)
        offsets = 0.8 * np.bincount(owners, weights * (errors - booster.predict(rows))) / np.bincount(owners, weights)
    forest = flatten([tree["tree_structure"] for tree in booster.dump_model()["tree_info"]])
    np.testing.assert_allclose(forest(rows), booster.predict(rows), atol=1e-4)
    return forest


def flatten(trees: list[dict[str, Any]]) -> prior.Forest:
    nodes: list[list[float]] = []

    def add(node: dict[str, Any]) -> int:
        index = len(nodes)
        nodes.append([node.get("split_feature", 0), node.get("threshold", 0), index, index, node.get("leaf_value", 0)])
        if "left_child" in node:
            nodes[index][2:4] = add(node["left_child"]), add(node["right_child"])
        return index

    roots = np.array([add(tree) for tree in trees])
    flat = np.array(nodes)
    return prior.Forest(roots, flat[:, 0].astype(int), flat[:, 1], flat[:, 2:4].astype(int).ravel(), flat[:, 4], DEPTH)


@main.command()
def fit() -> None:
    tables = [table(sample) for sample in load()]
    regrets: dict[str, list[float]] = {"rules": [], "rules and ranker": []}
    for fold in range(5):
        forest = train([each for index, each in enumerate(tables) if index % 5 != fold])
        for rows, times in tables[fold::5]:
            for name, guess in zip(regrets, (prior.cpu_rules(rows), prior.cpu_rules(rows) + forest(rows))):
                regrets[name].append(times[guess.argmin()] - times.min())
    click.echo(f"{sum(len(times) for _, times in tables)} trials of {len(tables)} kernels")
    for name, values in regrets.items():
        click.echo(f"{name}: on held-out kernels the first pick takes {np.exp(np.mean(values)):.2f}x the best's time")
    path = Path(prior.__file__).with_name(prior.RANKER_FILE)
    np.savez_compressed(path, feature_version=features.VERSION, **vars(train(tables)))


if __name__ == "__main__":
    main()
