"""What each rewrite buys over the best plain opts, on kernels that it applies to.

Opts are searched first. The search then goes on for as long again, with that one rewrite allowed too. Both winners are
checked, and timed in turn.
"""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from unittest.mock import patch

import click
from tinygrad import Tensor

from autotune.compiler import capture
from autotune.compiler.devices import DeviceName
from autotune.compiler.program import KernelInstance
from autotune.cost.history import History
from autotune.cost.scored_space import ScoredSpace
from autotune.measure.measurer import Measurer
from autotune.search import guided
from autotune.search.joint import JointSearch
from autotune.search.kernel_search import KernelSearch, Method
from autotune.search.trials import leader
from autotune.types import Kernel, Search

_ROUNDS = 5
empty = Tensor.empty


def _gated(rows: int, width: int, hidden: int) -> Tensor:
    x = empty(rows, width)
    return (x @ empty(hidden, width).T).silu() * (x @ empty(hidden, width).T)


def _shortcut(channels: int, side: int) -> Tensor:
    main = empty(1, channels, side, side).conv2d(empty(4 * channels, channels, 1, 1))
    return (
        main + empty(1, 2 * channels, 2 * side, 2 * side).conv2d(empty(4 * channels, 2 * channels, 1, 1), stride=2)
    ).relu()


def _attention(heads: int, length: int, width: int) -> Tensor:
    weights = (empty(heads, length, length) - empty(heads, length, 1)).exp() / empty(heads, length, 1)
    return weights @ empty(heads, length, width)


CASES: dict[str, tuple[str, Callable[[], Tensor]]] = {
    "gated-decode": ("split", lambda: _gated(1, 1024, 2816)),
    "gated-prefill": ("split", lambda: _gated(32, 512, 1408)),
    "shortcut": ("split", lambda: _shortcut(256, 14)),
    "attention-128": ("hoist", lambda: _attention(12, 128, 64)),
    "attention-197": ("hoist", lambda: _attention(6, 197, 64)),
    "weight-gradient": ("chunks", lambda: empty(16384, 16).T @ empty(16384, 32)),
    "narrow-head": ("chunks", lambda: empty(4, 16384) @ empty(10, 16384).T),
    "linear": ("transpose", lambda: empty(128, 768) @ empty(768, 768).T),
    "scores": ("transpose", lambda: empty(12, 128, 64) @ empty(12, 128, 64).transpose(1, 2)),
}


def gain(measurer: Measurer, instance: KernelInstance, kind: str, seconds: float) -> float:
    """The time of the best opts over that of the best rewrite."""
    structure, default, default_s = measurer.baseline(instance)
    history = History(ScoredSpace(structure), [default], default_s)
    seeds = [seed for seed in measurer.seeds(instance) if seed.recipe.kind == kind]
    for how in (Search(opts_only=True), Search()):
        search, end = KernelSearch(measurer, instance, history, Method(how, guided.propose)), time.monotonic() + seconds
        with patch.object(measurer, "seeds", return_value=seeds):
            JointSearch(measurer, [search]).measure_all(lambda end=end: time.monotonic() < end)  # type: ignore[misc]
        history = search.history
    winners = [leader(search.trials, of_recipes).candidate for of_recipes in (False, True)]
    if failure := next(filter(None, (measurer.verify(instance, each, default_s) for each in winners)), None):
        raise SystemExit(f"{failure.candidate} failed its check: {failure.detail}")
    opts, rewrite = programs = [measurer.program(instance, each) for each in winners]
    rounds = [measurer.time_together(instance, programs) for _ in range(_ROUNDS)]
    click.echo(f"  {len(history.trials)} trials of opts: {winners[0]}\n  {len(history.recipe_trials)} of {winners[1]}")
    return statistics.median(times[opts.binary] / times[rewrite.binary] for times in rounds)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--device", default="CL", show_default=True)
@click.option("--seconds", default=30.0, show_default=True, help="For each of the two searches of a kernel.")
def main(names: tuple[str, ...], device: str, seconds: float) -> None:
    gains = defaultdict(list)
    with Measurer(DeviceName.parse(device)) as measurer:
        measurer.open()
        for name in names or CASES:
            kind, make = CASES[name]
            instance = KernelInstance(Kernel(capture.of_tensors([make()])[-1].data))
            gains[kind].append(gain(measurer, instance, kind, seconds))
            click.echo(f"{name}: {kind} is {gains[kind][-1]:.2f}x as fast as the best opts")
    for kind, values in gains.items():
        click.echo(f"{kind}: {statistics.geometric_mean(values):.2f}x")


if __name__ == "__main__":
    main()
