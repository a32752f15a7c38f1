"""What `autotune run` adds to a program's start with a warm store. Run bench/speed.py first: this uses its stores.

The baseline compiles the same tuned kernels from a table that it is handed, with no lookup of any kind.
"""

from __future__ import annotations

import pickle
import runpy
import statistics
import sys
from pathlib import Path
from typing import Any

import click

from bench.workloads import AUTOTUNE, OUT, WORKLOADS, environment, wall_time

# As short as it can be, since its own cost is part of the baseline.
_PINNED = """
import dataclasses, pickle, runpy, sys
from tinygrad.engine import realize
with open(sys.argv[1], "rb") as file: table, stock = pickle.load(file), realize.lower_and_compile
def pin(ast):
    return ast.replace(arg=dataclasses.replace(ast.arg, opts_to_apply=table[ast.key])) if ast.key in table else ast
realize.lower_and_compile = lambda linear: stock(
    linear.replace(src=tuple(call.replace(src=(pin(call.src[0]), *call.src[1:])) for call in linear.src)))
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@click.group(help=__doc__, invoke_without_command=True)
@click.option("--rounds", default=8, show_default=True)
@click.pass_context
def main(context: click.Context, rounds: int) -> None:
    for name, workload in () if context.invoked_subcommand else WORKLOADS.items():
        folder = OUT / f"{name}-CPU" / "cold-default"
        env, table = environment("CPU", folder), str(folder / "opts.pickle")
        wall_time([sys.executable, "-m", "bench.startup", "record", name, table], env)
        commands = [[sys.executable, "-c", _PINNED, table, *workload.program[1:]], [AUTOTUNE, "run", *workload.program]]
        pairs = []
        for number in range(rounds):
            times = {index: wall_time(commands[index], env)[0] for index in ((0, 1) if number % 2 else (1, 0))}
            pairs.append((times[0], times[1]))
        added = sorted(ours / pinned - 1 for pinned, ours in pairs)
        click.echo(
            f"{name:9} {statistics.median(pinned for pinned, _ in pairs):.2f} s pinned; run adds "
            f"{statistics.median(added):+.1%} (from {added[0]:+.1%} to {added[-1]:+.1%})"
        )


@main.command(hidden=True)
@click.argument("name")
@click.argument("table", type=Path)
def record(name: str, table: Path) -> None:
    """Run the program once with the lookup on, and keep what it chose."""
    from tinygrad.engine import realize

    import autotune

    autotune.enable()
    sys.argv = list(WORKLOADS[name].program[1:])
    runpy.run_path(sys.argv[0], run_name="__main__")
    hook: Any = realize.lower_and_compile
    table.write_bytes(pickle.dumps({use[0].key: ast.arg.opts_to_apply for use, ast in hook._chosen.items()}))


if __name__ == "__main__":
    main()
