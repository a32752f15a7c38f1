"""How much of a tuning's gain `--nearby` keeps at other lengths, and how often a refitted kernel loses.

It tunes at one length. At each length it then times every kernel that depends on the length, in turn with its default.
A gain is the log of the ratio of the two sums, with calls counted.
"""

from __future__ import annotations

import asyncio
import math
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import click

from autotune.compiler.device.devices import DeviceName
from autotune.compiler.device.place import Place
from autotune.compiler.kernel import layers
from autotune.compiler.runtime.builder import Builder
from autotune.local.tune import tune
from autotune.model.candidate import DEFAULT
from autotune.model.program import KernelInstance
from autotune.model.submission import Search, Terms
from autotune.model.workload import Workload
from autotune.serve.checking import Checker
from autotune.serve.hook import choose
from autotune.serve.offers import Question
from autotune.serve.resolver import Resolver
from autotune.tune.measure.measurer import Measurer
from autotune.workloads.capture import Command, WorkloadSource, capture
from autotune.workloads.models import ModelSpec
from bench.timing.launch import ROOT

SOURCES: dict[str, Callable[[int], WorkloadSource]] = {
    "gpt2": lambda n: Command((sys.executable, str(ROOT / "examples" / "gpt2.py"), " the" * n, "--tokens", "1")),
    "bert": lambda n: ModelSpec("bert", 1, n),
    "dummy": lambda n: ModelSpec("dummy", n),
}
_CHECKER = Checker(say=lambda news: None)
_LOSS = 1.05


@dataclass
class Timed:
    default_s: float = 0.0
    ours_s: float = 0.0
    refitted: int = 0
    slower: int = 0

    @property
    def speedup(self) -> float:
        return self.default_s / self.ours_s


def timed(workload: Workload, left_out: set[str], measurer: Measurer, resolver: Resolver) -> Timed:
    total, target, kernels = Timed(), measurer.device.target, {each.key: each for each in workload.kernels}
    for entry in (each for each in workload.entries if each.kernel not in left_out):
        kernel = kernels[entry.kernel]
        [answer] = resolver.offers(Question(target, (kernel.key,), (layers.layer_of(kernel),), True))
        choice = choose(Builder.of(kernel, target, Place.of("CPU")), answer, _CHECKER)
        instance = KernelInstance(kernel, entry.flags, entry.bindings)
        default, ours = (measurer.program(instance, each) for each in (DEFAULT, choice.candidate))
        seconds = measurer.time_together(instance, [default, ours])
        total.default_s += entry.calls * seconds[default.code]
        total.ours_s += entry.calls * seconds[ours.code]
        if choice.offer and not choice.is_hit:
            total.refitted += 1
            total.slower += seconds[ours.code] > _LOSS * seconds[default.code]
    return total


@click.command(help=__doc__)
@click.argument("name", type=click.Choice(list(SOURCES)))
@click.argument("tuned_at", type=int)
@click.argument("lengths", type=int, nargs=-1, required=True)
@click.option("--budget", type=float, help="Seconds. Without it, the default command's own rule.")
def main(name: str, tuned_at: int, lengths: tuple[int, ...], budget: float | None) -> None:
    device = DeviceName.parse("CPU")
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"AUTOTUNE_HOME": home, "AUTOTUNE_REDIS_URL": ""}
        first, *others = (asyncio.run(capture(SOURCES[name](each), device)) for each in (tuned_at, *lengths))
        tune(first, device, Terms(Search(), budget), None, lambda report: None)
        shared = set.intersection(*({entry.kernel for entry in each.entries} for each in (first, *others)))
        resolver = Resolver(None)
        with Measurer(device) as measurer:
            measurer.open()
            own, *results = (timed(each, shared, measurer, resolver) for each in (first, *others))
        resolver.close()
    click.echo(f"tuned at {tuned_at}: {own.speedup:.2f}x")
    for length, each in zip(lengths, results):
        click.echo(f"at {length}: {each.speedup:.2f}x, {each.refitted} refitted, {each.slower} over 5% slower")
    kept = sum(math.log(each.speedup) for each in results) / len(results) / (math.log(own.speedup) or math.inf)
    slower, refitted = sum(each.slower for each in results), sum(each.refitted for each in results)
    click.echo(f"{kept:.0%} of the gain is kept; {slower} of {refitted} refitted kernels are over 5% slower")


if __name__ == "__main__":
    main()
