"""Time single operations under `autotune run` with an empty store, in turn with PyTorch, and compare their outputs.

With no NAMES it surveys tinygrad's Tensor methods and ONNX operators. It fails if an output differs.
"""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import click
import numpy as np

from autotune.system.cores import usable_cores
from bench.cliffs.cases import CASES, QUICK
from bench.timing.launch import AUTOTUNE, ROOT, environment

_CLIFF = 3  # times PyTorch's time
_TOLERANCE = 1e-3  # of the output's root mean square


class _Side:
    def __init__(self, process: subprocess.Popen[str], output: Path) -> None:
        self._process, self._output = process, output

    def result_of(self, name: str) -> np.ndarray:
        self._ask(name)
        return np.asarray(np.load(self._output), np.float64)

    def seconds(self) -> float:
        return float(self._ask(""))

    def _ask(self, line: str) -> str:
        assert self._process.stdin and self._process.stdout
        print(line, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise click.ClickException(f"the process that writes {self._output.name} has ended")
        return str(answer)


@contextlib.contextmanager
def _started(
    python: Sequence[str], framework: str, clock: str, folder: Path, env: Mapping[str, str]
) -> Iterator[_Side]:
    output, pipe = folder / f"{framework}.npy", subprocess.PIPE
    command = [*python, "-m", "bench.cliffs.side", framework, str(output), clock]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=env) as process:
        yield _Side(process, output)


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    limit = _TOLERANCE * np.sqrt(np.mean(theirs**2))
    return ours.shape == theirs.shape and bool(np.all(np.abs(ours - theirs) <= limit))


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)), metavar="[NAMES]...")
@click.option(
    "--quick", is_flag=True, help="Only a few cases: one of each kind that tinygrad writes with needless work."
)
@click.option("--pytorch", "python", default=sys.executable, metavar="PYTHON", help="An interpreter that has PyTorch.")
@click.option("--threads", default=usable_cores(), type=click.IntRange(1), help="On one, processor time is measured.")
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True)
def main(names: tuple[str, ...], quick: bool, python: str, threads: int, rounds: int) -> None:
    clock, ratios, wrong = "cpu" if threads == 1 else "wall", {}, []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = environment("CPU", folder, AUTOTUNE_THREADS=str(threads), OMP_NUM_THREADS=str(threads))
        ours = stack.enter_context(_started([*AUTOTUNE, "run", "--", sys.executable], "tinygrad", clock, folder, env))
        theirs = stack.enter_context(_started([python], "torch", clock, folder, env))
        click.echo(f"{'':28}{'autotune, ms':>14}{'PyTorch, ms':>14}{'ratio':>9}")
        for name in names or (QUICK if quick else CASES):
            if not _agree(theirs=theirs.result_of(name), ours=ours.result_of(name)):
                wrong.append(name)
            times = zip(*((ours.seconds(), theirs.seconds()) for _ in range(rounds)))
            our_s, their_s = map(statistics.median, times)
            ratios[name], note = our_s / their_s, "  the outputs differ" * (name in wrong)
            click.echo(f"{name:28}{our_s * 1e3:14.3f}{their_s * 1e3:14.3f}{ratios[name]:8.2f}x{note}")
    click.echo(f"Over {_CLIFF}x: {', '.join(name for name in ratios if ratios[name] > _CLIFF) or 'none'}")
    if wrong:
        raise click.ClickException(f"the outputs differ: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
