"""What rewrites buy over the best plain opts, on kernels that they apply to.

Opts are searched first. The search then goes on for as long again, with rewrites allowed too. Both winners are
checked, and timed in turn.
"""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import click
from tinygrad import Tensor

from autotune.compiler.device.devices import DeviceName
from autotune.compiler.kernel import capture
from autotune.cost.history import History
from autotune.cost.scored_space import ScoredSpace
from autotune.measure.measurer import Measurer
from autotune.program import KernelInstance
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


CASES: dict[str, tuple[str, Callable[[], Tensor]]] = {  # each with its group
    "gated-decode": ("two sums", lambda: _gated(1, 1024, 2816)),
    "gated-prefill": ("two sums", lambda: _gated(32, 512, 1408)),
    "shortcut": ("two sums", lambda: _shortcut(256, 14)),
    "attention-128": ("attention", lambda: _attention(12, 128, 64)),
    "attention-197": ("attention", lambda: _attention(6, 197, 64)),
    "linear": ("one product", lambda: empty(128, 768) @ empty(768, 768).T),
}


def gain(measurer: Measurer, instance: KernelInstance, seconds: float) -> float:
    """The time of the best opts over that of the best rewrite."""
    structure, default, default_s = measurer.baseline(instance)
    history = History(ScoredSpace(structure), [default], default_s)
    for how in (Search(opts_only=True), Search()):
        search, end = KernelSearch(measurer, instance, history, Method(how, guided.propose)), time.monotonic() + seconds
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
            group, make = CASES[name]
            instance = KernelInstance(Kernel(capture.of_tensors([make()])[-1].data))
            gains[group].append(gain(measurer, instance, seconds))
            click.echo(f"{name}: the best rewrite is {gains[group][-1]:.2f}x as fast as the best opts")
    for group, values in gains.items():
        click.echo(f"{group}: {statistics.geometric_mean(values):.2f}x")


if __name__ == "__main__":
    main()
