"""Look for instant kernels that are wrong, or slower than tinygrad's default: random layers, forward and backward.

Each guess is compared with the default, and timed beside it in the CPU time of one thread. So a busy machine disturbs
the figures little, and what the other threads would add is left out.
"""

from __future__ import annotations

import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import click
from tinygrad import Device

from autotune.compiler.codegen import guess
from autotune.compiler.codegen.lowering import Lowerer
from autotune.compiler.device import launch
from autotune.compiler.device.thread_pool import POOL
from autotune.compiler.kernel import capture, codec
from autotune.compiler.recipes.loops import Unfit
from autotune.errors import one_line
from autotune.model.candidate import DEFAULT, Candidate
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance, Program
from autotune.tune.measure.cases import MOST_ALLOWANCE, Case, Fill
from autotune.tune.measure.loaded import LoadedKernel
from tests.fuzz import layers

_CASES = Case(Fill.SIGNED), Case(Fill.POSITIVE, "most"), Case(Fill.POSITIVE)  # the last is also timed
_MOST_ROUNDS, _LEAST_ROUNDS, _ENOUGH_S = 30, 3, 0.03
_SLOWER = 0.9  # timings of the same code differ by less than this


@dataclass(frozen=True)
class Result:
    title: str
    shape: str
    candidate: Candidate | None
    rule_s: float
    error: float = 0.0  # in tolerances
    default_s: float = 0.0
    guess_s: float = 0.0
    failure: str = ""  # why the guess did not build

    @property
    def is_wrong(self) -> bool:
        """The default's long sums drift too."""
        return bool(self.failure) or not self.error <= MOST_ALLOWANCE

    @property
    def speedup(self) -> float:
        return self.default_s / self.guess_s

    def __str__(self) -> str:
        figures = f"{self.speedup:6.2f}x of {self.default_s * 1e6:6.0f} us" if self.guess_s else self.failure
        return f"{figures} {'WRONG ' * self.is_wrong}{self.title}: {self.shape}: {self.candidate or 'left alone'}"


class GuessFuzzer:
    def __init__(self, is_timed: bool) -> None:
        self._is_timed, self._lowerer = is_timed, Lowerer()
        self._lowerer.use("CPU", launch.open_device("CPU").renderer)
        if is_timed:
            POOL.use(1)

    def try_layer(self, name: str, seed: int) -> Iterator[Result]:
        title, tensor = layers.random_layer(name, seed)
        for each in (each for each in capture.of_tensors([tensor]) if each.data):
            instance = KernelInstance(Kernel(each.data), each.flags, tuple(sorted(each.values.items())))
            ast, start = codec.decode(instance.kernel, "CPU"), time.thread_time()
            candidate = guess.by_rule(ast, Device["CPU"].renderer)
            rule_s = time.thread_time() - start
            result = Result(f"{title} (seed {seed})", each.shape, candidate, rule_s)
            try:
                yield self._compared(result, instance, candidate) if candidate else result
            except (Unfit, subprocess.CalledProcessError) as error:
                yield replace(result, failure=one_line(error))

    def _compared(self, result: Result, instance: KernelInstance, candidate: Candidate) -> Result:
        default, ours = (self._lowerer.lower_as_served(instance, each) for each in (DEFAULT, candidate))
        kernel = LoadedKernel(launch.KernelBuffers("CPU", instance))
        error = max(kernel.error(kernel.run(ours, case)[0], kernel.run(default, case)[0], case) for case in _CASES)
        default_s, guess_s = _least_seconds(kernel, [default, ours]) if self._is_timed else (0.0, 0.0)
        launch.release_memory("CPU")
        return replace(result, error=error, default_s=default_s, guess_s=guess_s)


def _least_seconds(kernel: LoadedKernel, programs: Sequence[Program]) -> list[float]:
    """They take turns, and a slow one runs only a few times."""
    times: list[list[float]] = [[] for _ in programs]
    for _ in range(_MOST_ROUNDS):
        for program, its in zip(programs, times):
            if len(its) < _LEAST_ROUNDS or sum(its) < _ENOUGH_S:
                launches = [each(kernel.values("usual")) for each in kernel.buffers.load(program)]
                start = time.thread_time()
                for each in launches:
                    each(False)
                its.append(time.thread_time() - start)
    return list(map(min, times))


def _summarise(results: Sequence[Result]) -> None:
    guessed = sorted((each for each in results if each.guess_s), key=lambda each: each.speedup)
    alone = [each for each in results if not each.candidate]
    click.echo("\nThe worst:\n" + "\n".join(map(str, guessed[:10])))
    for what, some in (("left alone", alone), ("guessed", guessed)):
        rule_ms = [1e3 * each.rule_s for each in some] or [0]
        times = f"{statistics.median(rule_ms):.1f} ms (median), and at most {max(rule_ms):.0f} ms"
        click.echo(f"{len(some)} kernels {what}; the rule took {times}")
    if guessed:
        click.echo(
            f"{statistics.geometric_mean(each.speedup for each in guessed):.2f}x the default's speed (geometric mean); "
            f"{sum(each.speedup < _SLOWER for each in guessed)} below {_SLOWER}x; "
            f"{sum(each.is_wrong for each in results)} wrong"
        )


@click.command(help=__doc__)
@click.option("--layer", "names", multiple=True, default=list(layers.LAYERS), type=click.Choice(list(layers.LAYERS)))
@click.option("--count", default=20, show_default=True, help="Of each kind of layer.")
@click.option("--seed", default=0, show_default=True, help="Of the first. The others count on from it.")
def main(names: tuple[str, ...], count: int, seed: int) -> None:
    fuzzer, results = GuessFuzzer(is_timed=True), []
    for number in range(seed, seed + count):
        for result in (result for name in names for result in fuzzer.try_layer(name, number)):
            results.append(result)
            if result.candidate:
                click.echo(result)
    _summarise(results)
    if wrong := [str(each) for each in results if each.is_wrong]:
        raise SystemExit("\n".join(wrong))


if __name__ == "__main__":
    main()
