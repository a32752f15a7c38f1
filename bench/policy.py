"""The shipped policy beside other ways to spend 1, 4 and 8 trials a kernel, on models that it never trained on.

It takes every kernel with at least 1% of its model's time. No method sees another's trials or another kernel's.
Winners are verified, then timed again, interleaved with the default, which a method keeps if it found nothing faster.
"""

from __future__ import annotations

import functools
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from autotune.compiler.device.devices import DeviceName
from autotune.learn.training_set import TrainingKernel, TrainingSet
from autotune.local.tune import capture_for
from autotune.model.candidate import DEFAULT, Candidate
from autotune.model.submission import Search
from autotune.model.trial import Trial
from autotune.tune.cost.history import History
from autotune.tune.measure.measurer import Measurer
from autotune.tune.search import guided, policy, strategies
from autotune.tune.search.problem import Problem, Proposal, Strategy
from autotune.tune.search.trials import leader
from autotune.tune.space.moves import Variant
from autotune.tune.space.variants import canonical, upcast
from autotune.workloads.capture import Command
from bench.timing.launch import OUT
from bench.workloads import USUAL, WORKLOADS

CPU = DeviceName.parse("CPU")
LEAST_SHARE = 0.01
TILES = ((4, 4), (4, 8), (8, 4), (2, 16))  # along the largest other output axis, and along the contiguous one


def ranker_alone(problem: Problem) -> Iterator[Proposal]:
    """guided's candidates in the order of the shipped ranker's predictions, which no trial corrects."""
    fresh = Problem(replace(problem.history, trials=problem.history.trials[:1]), problem.search)
    variants = [proposal.variant for proposal in guided.propose(fresh)]
    guesses = problem.history.scored.describe(variants)[0][:, 0]
    tried = {canonical(problem.space.variant(trial.candidate) or ()) for trial in problem.history.trials}
    ranked = (variants[at] for at in np.argsort(guesses, kind="stable"))
    return (
        problem.in_turn(variant) for variant in ranked if problem.is_new(variant) and canonical(variant) not in tried
    )


def fixed_tile(sizes: tuple[int, int], problem: Problem) -> Iterator[Proposal]:
    """One trial, with the nearest amounts that divide the axes."""
    outputs = [axis for axis in problem.space.structure.axes if axis.kind == "WEAK"]
    axes = [max(outputs[:-1], key=lambda axis: axis.size, default=None), outputs[-1] if outputs else None]
    variant: Variant = ()
    for axis, size in zip(axes, sizes):
        if axis and (amounts := problem.space.amounts("UPCAST", axis.factor)):
            variant += upcast(axis.origin, min(amounts, key=lambda amount: abs(math.log(amount / size))))
    return iter([problem.in_turn(variant)] if len(problem.history.trials) == 1 and problem.is_new(variant) else [])


class _WithoutPolicy(guided.Ranking):
    def ask_the_policy(self) -> None:
        pass


METHODS: dict[str, Strategy] = {
    "rl": strategies.load("rl"),
    "random": strategies.load("random"),
    "ranker alone": ranker_alone,
    "guided": guided.propose,
    "guided without the policy": lambda problem: _WithoutPolicy(problem).proposals(),
    **{f"tile {a}x{b}": functools.partial(fixed_tile, (a, b)) for a, b in TILES},
}


def play(training_set: TrainingSet, member: TrainingKernel, budgets: Sequence[int]) -> dict[str, list[Trial]]:
    """The methods take their turns together, so that their candidates compile side by side."""
    start, space = member.history, member.history.scored.space
    own = {name: list(start.trials) for name in METHODS}
    for _ in range(max(budgets)):
        problems = {name: Problem(History(start.scored, tuple(own[name]), start.default_s), Search()) for name in own}
        picks = {name: pick.variant for name in own if (pick := next(METHODS[name](problems[name]), None))}
        training_set.measure([(member, variant) for variant in picks.values()])
        by_nest = {
            space.nest(variant): t for t in member.history.trials if (variant := space.variant(t.candidate)) is not None
        }
        for name, variant in picks.items():
            own[name].append(replace(by_nest[space.nest(variant)], opts=space.opts(variant)))
    return own


def retime(
    measurer: Measurer, member: TrainingKernel, own: dict[str, list[Trial]], budgets: Sequence[int]
) -> dict[str, list[float]]:
    @functools.cache
    def is_right(candidate: Candidate) -> bool:
        return measurer.verify(member.instance, candidate, member.history.default_s) is None

    default = measurer.program(member.instance, DEFAULT)
    winners = {(name, count): leader(trials[: 1 + count]) for name, trials in own.items() for count in budgets}
    programs = {
        key: measurer.program(member.instance, won.candidate) if won.ratio < 1 and is_right(won.candidate) else default
        for key, won in winners.items()
    }
    times = measurer.time_together(member.instance, [default, *programs.values()])
    return {name: [times[default.code] / times[programs[name, n].code] for n in budgets] for name in own}


def interval(values: list[float]) -> str:
    """The geometric mean, with its 95% bootstrap interval over the kernels."""
    means = np.exp(np.random.default_rng(0).choice(np.log(values), (5000, len(values))).mean(1))
    low, high = np.percentile(means, (2.5, 97.5))
    return f"{statistics.geometric_mean(values):.2f} ({low:.2f} to {high:.2f})"


def summarise(rows: list[dict[str, Any]], budgets: Sequence[int]) -> None:
    def column(name: str, at: int) -> list[float]:
        return [row["speedups"][name][at] for row in rows]

    best_tile = max((name for name in METHODS if "tile" in name), key=lambda n: statistics.geometric_mean(column(n, 0)))
    click.echo(f"{len(rows)} kernels, at {budgets} trials")
    for name in (name for name in METHODS if "tile" not in name or name == best_tile):
        click.echo(f"{name:28}{' | '.join(interval(column(name, at)) for at in range(len(budgets)))}")
        if name != "rl":
            gaps = [[a / b for a, b in zip(column("rl", at), column(name, at))] for at in range(len(budgets))]
            losses = [sum(gap < 0.95 for gap in each) for each in gaps]
            click.echo(f"{'  rl over it':28}{' | '.join(map(interval, gaps))}; rl is over 5% slower on {losses}")
    for model in dict.fromkeys(row["model"] for row in rows):
        ours = [row["speedups"]["rl"][-1] for row in rows if row["model"] == model]
        click.echo(
            f"rl on {model}'s {len(ours)} kernels: {interval(ours)}; under 0.97x on {sum(x < 0.97 for x in ours)}"
        )


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--output", type=Path, default=OUT / "policy.json")
@click.option("--trials", "budgets", multiple=True, default=(1, 4, 8), show_default=True)
def main(names: tuple[str, ...], budgets: tuple[int, ...], output: Path) -> None:
    rows: list[dict[str, Any]] = []
    output.parent.mkdir(exist_ok=True)
    with Measurer(CPU) as measurer:
        for model in names or USUAL:
            source = WORKLOADS[model].model or Command(WORKLOADS[model].program)
            workload, training_set = capture_for(measurer, source, CPU), TrainingSet(measurer, None)
            members = [member for member in training_set.enter_all(workload) if isinstance(member, TrainingKernel)]
            seconds = {member: member.entry.calls * member.history.default_s for member in members}
            for member in (member for member in members if seconds[member] >= LEAST_SHARE * sum(seconds.values())):
                assert not policy.load().origin.holds(member.entry.kernel)
                speedups = retime(measurer, member, play(training_set, member, budgets), budgets)
                rows.append(
                    {"model": model, "kernel": f"{member.entry.label} {member.entry.shape}", "speedups": speedups}
                )
                click.echo(
                    f"{rows[-1]['kernel']:36}{' '.join(f'{each[-1]:5.2f}' for each in speedups.values())}", err=True
                )
                output.write_text(json.dumps(rows))
    summarise(rows, budgets)


if __name__ == "__main__":
    main()
