"""What `autotune ranker fit` buys: the guided search's first trials on new layers, with and without its ranker.

The layers that it is fitted on are searched first, into a store of their own. Every arm then gets the same number of
trials on each new layer, and their picks are timed side by side.
"""

from __future__ import annotations

import itertools
import json
import os
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import click

from autotune.compiler.device.devices import DeviceName
from autotune.cost import rankers
from autotune.cost.history import History
from autotune.cost.scored_space import ScoredSpace
from autotune.db.connection import Connection
from autotune.measure.measurer import Measurer
from autotune.search import guided
from autotune.search.problem import Problem
from autotune.search.trials import leader
from autotune.store import Store
from autotune.types import Candidate, Search
from bench.ablation import HELD_OUT_SEED, Trials
from bench.layers import instances
from bench.workloads import AUTOTUNE, environment, wall_time


def fitted_ranker(device: str, layers: int, seconds: float) -> rankers.Ranker | None:
    """Tune and fit as a user would. None if the command kept the shipped ranker."""
    with tempfile.TemporaryDirectory() as folder:
        env = environment(device, Path(folder))
        workload = sys.executable, "-m", "bench.layers", "0", str(layers)
        wall_time([*AUTOTUNE, "tune", "--budget", f"{seconds}s", "--", *workload], env)
        [fit] = json.loads(wall_time([*AUTOTUNE, "ranker", "fit", "--json"], env)[1])
        click.echo(f"ranker fit, on {fit['trials']} trials of {fit['kernels']} kernels: {fit['detail']}")
        with mock.patch.dict(os.environ, env, clear=True), Connection() as connection:
            store = Store(connection.redis)
            [target] = {record.target for record in store.all_records() if not isinstance(record, Exception)}
            return rankers.load(data) if (data := store.learned(target, "ranker")) else None


def pick(kernel: Trials, ranker: rankers.Ranker | None, trials: int) -> Candidate:
    history = History(ScoredSpace(kernel.structure, ranker), (kernel.default,), kernel.default_s)
    while len(history.trials) <= trials and (proposal := next(guided.propose(Problem(history, Search())), None)):
        trial, _ = kernel.get(history.scored.space.candidate(proposal.variant))
        history = replace(history, trials=(*history.trials, trial))
    return leader(history.trials).candidate


@click.command(help=__doc__)
@click.option("--device", default="CL", show_default=True)
@click.option("--layers", default=20, show_default=True, help="To fit on.")
@click.option("--seconds", default=240.0, show_default=True, help="For searching those.")
@click.option("--kernels", default=13, show_default=True, help="New layers, to compare on.")
@click.option("--trials", default=4, show_default=True, help="For each arm on each of those.")
def main(device: str, layers: int, seconds: float, kernels: int, trials: int) -> None:
    arms = {"its own ranker": fitted_ranker(device, layers, seconds)}
    gains: dict[str, list[float]] = {"the rules alone": [], "the shipped rankers": []}
    with Measurer(DeviceName.parse(device)) as measurer:
        measurer.open()
        for name, instance in itertools.islice(instances(HELD_OUT_SEED), kernels):
            kernel = Trials(measurer, instance)
            arms |= zip(gains, (rankers.rules_alone(0.0 if kernel.structure.has_local else 1.0), None))
            programs = [measurer.program(instance, pick(kernel, ranker, trials)) for ranker in arms.values()]
            times = measurer.time_together(instance, programs)
            own_s, *others_s = (times[program.binary] for program in programs)
            for found, other_s in zip(gains.values(), others_s):
                found.append(other_s / own_s)
            click.echo(f"{name:42} {' '.join(f'{other_s / own_s:.2f}x' for other_s in others_s)}")
    for other, found in gains.items():
        record = f"better on {sum(gain > 1.03 for gain in found)}, worse on {sum(gain < 0.97 for gain in found)}"
        click.echo(f"its own ranker over {other}: {statistics.geometric_mean(found):.2f}x; {record}")


if __name__ == "__main__":
    main()
