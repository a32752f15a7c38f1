"""Whether a win under one clang is a win under another, and how long the check before a kernel's first use takes.

Each candidate and its default are compiled by both compilers, and the four binaries are timed in turn in one process.
So each candidate counts twice, with either compiler as the one that tuned it. The candidates are those that a search
starts with: recipes' first tries, and the opts that the ranker likes best.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import click
from tinygrad import Tensor, dtypes

from autotune.compiler.codegen.build import build_and_compile
from autotune.compiler.device.devices import DeviceName
from autotune.compiler.device.place import Place
from autotune.compiler.kernel import capture
from autotune.compiler.runtime.builder import Builder
from autotune.model.candidate import DEFAULT, Candidate
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance, Program
from autotune.serve.checking import Checker
from autotune.serve.picking import SIMILAR_MARGIN
from autotune.system.child import ChildError
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.measure.measurer import Measurer
from autotune.tune.measure.pool import Task
from autotune.tune.space.moves import Variant

_EDGES = 1.02, 1.25, 1.5, 2.0, float("inf")
_LOSS = 1.05
_ROUNDS, _RUN_LIMIT_S = 7, 10.0
_DRAWN, _BEST_OPTS = 150, 12


class Trip(NamedTuple):
    """One candidate's speed-up over the default, under the compiler that tuned it and under the other."""

    at_home: float
    away: float
    what: str


def kernels() -> list[KernelInstance]:
    new = Tensor.empty
    tensors: tuple[Any, ...] = (
        (new(64, 256) @ new(384, 256).T).relu(),
        new(128, 768).square().sum(1),
        new(1, 16, 28, 28).conv2d(new(32, 16, 3, 3), padding=1).relu(),
        new(1, 768) @ new(1536, 768).T,
        new(128, 1024).gelu(),
        new(8, 64, 32) @ new(8, 32, 64),
        new(4, 32, 28, 28).max_pool2d(),
        (new(12, 96, 96) - new(12, 96, 1)).exp().sum(2),
        new(1, 48, 28, 28).conv2d(new(48, 1, 3, 3), groups=48, padding=1),
        new(512, 384).sum(0),
        new(1, 64, 14, 14).conv2d(new(128, 64, 1, 1)),
        new(1, 512, dtype=dtypes.half) @ new(512, 512, dtype=dtypes.half).T,
        new(8, 96, 64).permute(0, 2, 1) + 1,
        new(96, 512).max(1),
    )
    return [KernelInstance(Kernel(capture.of_tensors([each])[-1].data)) for each in tensors]


def candidates(measurer: Measurer, instance: KernelInstance) -> list[Candidate]:
    """Recipes and opts by turns, the likeliest winners first."""
    scored, rng = ScoredSpace(measurer.pool.result(Task("structure", instance))), random.Random(0)
    drawn: dict[Variant, None] = {}
    for _ in range(_DRAWN):
        variant: Variant = ()
        while len(variant) < 3 and (moves := scored.space.moves(variant)):
            drawn[variant := (*variant, rng.choice(moves))] = None
    ranked = sorted(zip(scored.describe(list(drawn))[0][:, 0].tolist(), drawn), key=lambda pair: pair[0])
    opts = [scored.space.candidate(variant) for _, variant in ranked[:_BEST_OPTS]]
    recipes = [Candidate.of(seed.recipe) for seed in measurer.seeds(instance) if not seed.parts]
    return [each for pair in itertools.zip_longest(recipes, opts) for each in pair if each]


def in_turn(measurer: Measurer, instances: Sequence[KernelInstance]) -> Iterator[tuple[KernelInstance, Candidate]]:
    """Every kernel's first candidate, then every kernel's second, and so on."""
    listed = []
    for instance in instances:
        listed.append([(instance, each) for each in candidates(measurer, instance)])
        yield listed[-1][0]
    yield from (each for turn in itertools.zip_longest(*(each[1:] for each in listed)) for each in turn if each)


def speedups(measurers: Sequence[Measurer], instance: KernelInstance, candidate: Candidate) -> list[float]:
    """Under each compiler: the default's fastest run over the candidate's."""
    wanted = list(itertools.product(measurers, (DEFAULT, candidate)))
    for measurer, each in wanted:
        measurer.pool.request(Task("lower", instance, each))
    programs: list[Program] = [measurer.program(instance, each) for measurer, each in wanted]
    # The sandbox tells programs apart by their source's hash, which is the same under both compilers.
    programs = [replace(each, code=f"{each.code}-{at}") for at, each in enumerate(programs)]
    sandbox = measurers[0].sandbox
    rounds = [[sandbox.time(instance, each, _RUN_LIMIT_S) for each in programs] for _ in range(_ROUNDS)]
    least = [min(times) for times in zip(*rounds)]
    return [least[0] / least[1], least[2] / least[3]]


def check_seconds(measurer: Measurer, instances: Sequence[KernelInstance]) -> list[float]:
    """How long a program waits for the check of each kernel's first candidate. The first also starts the child."""
    checker, target, found = Checker(lambda news: None), measurer.device.target, []
    with contextlib.closing(checker):
        for instance in instances:
            candidate, builder = candidates(measurer, instance)[0], Builder.of(instance.kernel, target, Place.of("CPU"))
            program, start = build_and_compile(builder.ast, candidate, builder.renderer), time.perf_counter()
            checker.why_wrong(checker.start(builder, candidate, program))
            found.append(time.perf_counter() - start)
    return found


def report(trips: Sequence[Trip]) -> None:
    click.echo("speed-up where tuned  candidates  over 5% slower than the default elsewhere  the least speed-up there")
    for low, high in itertools.pairwise(_EDGES):
        if away := [each.away for each in trips if low <= each.at_home < high]:
            losses = sum(each * _LOSS < 1 for each in away)
            click.echo(f"{f'{low:g}x to {high:g}x':20}  {len(away):10}  {losses:41}  {min(away):23.2f}x")
    for each in sorted(each for each in trips if each.at_home >= _EDGES[0] and each.away * _LOSS < 1):
        click.echo(f"{each.at_home:.2f}x became {each.away:.2f}x: {each.what}")
    wide = [each.away for each in trips if each.at_home >= SIMILAR_MARGIN]
    click.echo(f"with a margin of {SIMILAR_MARGIN:g}x, {sum(each * _LOSS < 1 for each in wide)} of {len(wide)} lose")


@click.command(help=__doc__)
@click.argument("compilers", nargs=2)
@click.option("--seconds", default=200.0, help="No candidate is started after this long.")
@click.option("--kernels", "count", type=click.IntRange(1), help="Only the first few.")
@click.option("--threads", default=1, help="On one, no win comes from threads, which is the hardest case.")
def main(compilers: tuple[str, str], seconds: float, count: int | None, threads: int) -> None:
    end, trips = time.monotonic() + seconds, []
    with contextlib.ExitStack() as stack:
        os.environ |= {"AUTOTUNE_HOME": stack.enter_context(tempfile.TemporaryDirectory())}
        instances, measurers = kernels()[:count], []
        for compiler in compilers:
            environment = {"CC": compiler, "AUTOTUNE_THREADS": str(threads)}
            measurers.append(stack.enter_context(Measurer(DeviceName.parse("CPU"), 1, environment)))
        click.echo(" and ".join(each.open().target.compiler for each in measurers))
        first, *later = check_seconds(measurers[0], instances)
        for instance, candidate in in_turn(measurers[0], instances):
            with contextlib.suppress(ChildError):  # illegal opts
                one, other = speedups(measurers, instance, candidate)
                what = f"{candidate} on kernel {instances.index(instance)}"
                trips += [Trip(one, other, what), Trip(other, one, what)]
            if time.monotonic() > end:
                break
    report(trips)
    click.echo(f"the first check takes {first:.2f} s, with the start of its process")
    if later:
        click.echo(f"later ones take {statistics.median(later):.2f} s at the median, and at most {max(later):.2f} s")


if __name__ == "__main__":
    main()
