"""What `autotune run` adds to a program's start with a warm store. It first tunes each workload.

The baseline compiles the same tuned kernels from a table of opts and recipes' source that it is handed, with no lookup
of any kind. Two whole starts differ by more than the cost, so its parts are also timed alone: what `run` adds to a
program that only imports tinygrad, and the time inside the lookup, which reads that source from the local cache.
"""

from __future__ import annotations

import pickle
import runpy
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from bench.timing.launch import AUTOTUNE, OUT, environment, wall_time
from bench.timing.runs import Comparison
from bench.workloads import USUAL, WORKLOADS

# As short as it can be, since its own cost is part of the baseline.
_PINNED = """
import dataclasses, pickle, runpy, sys
from tinygrad.engine import realize
from autotune.compiler.codegen import parts, scratch
with open(sys.argv[1], "rb") as file: table, stock = pickle.load(file), realize.lower_and_compile
def pin(call):
    if (built := table.get((ast := call.src[0]).key, ast)) is None or isinstance(built, tuple):
        built = ast.replace(arg=dataclasses.replace(ast.arg, opts_to_apply=built))
    return [call] if built is ast else parts.calls(built, call)
def pinned(linear):
    return stock(linear.replace(src=scratch.supplied([each for call in linear.src for each in pin(call)])))
realize.lower_and_compile = pinned
sys.argv = sys.argv[2:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def _pairs(plain: Sequence[str], ours: Sequence[str], env: Mapping[str, str], rounds: int) -> list[tuple[float, float]]:
    pairs = []
    for number in range(rounds):
        times = {at: wall_time((plain, ours)[at], env)[0] for at in ((0, 1) if number % 2 else (1, 0))}
        pairs.append((times[0], times[1]))
    return pairs


@click.group(help=__doc__, invoke_without_command=True)
@click.option("--workload", "names", multiple=True, default=USUAL, type=click.Choice(list(WORKLOADS)))
@click.option("--rounds", default=8, show_default=True)
@click.option("--budget", type=float, help="Seconds of tuning. With too few, untuned kernels lower the share.")
@click.option("--out", type=Path, default=OUT)
@click.pass_context
def main(context: click.Context, names: tuple[str, ...], rounds: int, budget: float | None, out: Path) -> None:
    for name in () if context.invoked_subcommand else names:
        Comparison(name, "CPU", out).tune("default", "startup", budget)
        workload, folder = WORKLOADS[name], out / f"{name}-CPU" / "startup"
        env, table, run = environment("CPU", folder), str(folder / "opts.pickle"), (*AUTOTUNE, "run", "--")
        empty = (sys.executable, "-c", "import tinygrad")
        fixed_s = statistics.median(ours - plain for plain, ours in _pairs(empty, (*run, *empty), env, 2 * rounds))
        recording = (*run, sys.executable, "-m", "bench.startup", "record", name, table)
        shutil.rmtree(folder / "home" / "sources", ignore_errors=True)
        first_lookup_s, lookup_s = (float(wall_time(recording, env)[1].split()[-1]) for _ in range(2))
        pinned = (sys.executable, "-c", _PINNED, table, *workload.module)
        pairs = _pairs(pinned, (*run, *workload.program), env, rounds)
        untuned = statistics.median(b / a for a, b in _pairs(workload.program, (*run, *workload.program), env, rounds))
        start_s, added = statistics.median(plain for plain, _ in pairs), sorted(b / a - 1 for a, b in pairs)
        click.echo(
            f"{name:9} {start_s:.2f} s pinned; run adds {fixed_s:.3f} s and the lookup {lookup_s:.3f} s, or "
            f"{(fixed_s + lookup_s) / start_s:.1%}; whole starts differ by {statistics.median(added):+.1%} "
            f"(from {added[0]:+.1%} to {added[-1]:+.1%}); the first lookup took {first_lookup_s:.3f} s; "
            f"a start takes {untuned:.2f} of the untuned program's"
        )


def _uncompiled(choice: Any) -> Any:
    """A recipe's source, or the opts for tinygrad to lower."""
    from autotune.compiler.codegen import parts
    from autotune.compiler.opts import to_native

    if choice.candidate.recipe:
        return parts.changed(choice.code, lambda program: program.replace(src=program.src[:3]))
    return None if choice.candidate.opts is None else to_native(choice.candidate.opts)


@main.command(hidden=True)
@click.argument("name")
@click.argument("table", type=Path)
def record(name: str, table: Path) -> None:
    """Under `autotune run`: run the program, keep what the lookup chose, and print the time that it took."""
    from tinygrad import Device
    from tinygrad.engine import realize

    from autotune.compiler.codegen.builder import Builder

    Device["CPU"]  # every start opens it, so that time is not the lookup's even where the lookup asks first
    wrapper: Any = realize.lower_and_compile
    kernels, source = wrapper.__self__._server._kernels, wrapper.__self__._server._source
    seconds = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start, result = time.perf_counter(), method(*args)
            seconds.append(time.perf_counter() - start)
            return result

        return call

    kernels.find, source.offers, source.report = map(timed, (kernels.find, source.offers, source.report))
    builder: Any = Builder
    builder.build = timed(builder.build)
    sys.argv = list(WORKLOADS[name].module)
    runpy.run_module(sys.argv[0], run_name="__main__")
    made = {each.builder.ast.key: each.choice for each in kernels.all()}
    chosen = {key: _uncompiled(each) for key, each in made.items()}
    table.write_bytes(pickle.dumps(chosen))
    click.echo(sum(seconds))


if __name__ == "__main__":
    main()
