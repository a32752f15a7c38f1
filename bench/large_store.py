"""The commands on a store with many records. Each has a kernel of its own, and one real program's are among them."""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
from pathlib import Path

import click

from autotune.db import exports
from autotune.db.connection import Connection
from autotune.model.candidate import Candidate, Opt
from autotune.model.kernel import Kernel
from autotune.model.record import Record, Verdict, Verified
from autotune.model.text import digest
from bench.simulated.device import TARGET
from bench.timing.launch import AUTOTUNE, environment, wall_time

_KERNEL_BYTES = 800
_PROGRAM = sys.executable, "-m", "bench.workloads.tiny_step"


def _made_up(count: int) -> exports.Export:
    kernels = tuple(Kernel(os.urandom(_KERNEL_BYTES)) for _ in range(count))
    opts = (Opt("UPCAST", 0, 4), Opt("UPCAST", 1, 8))
    records = (
        Record(
            each.key,
            TARGET,
            Verdict.TUNED,
            (Verified(Candidate(opts), 1e-3, digest(at)),),
            2e-3,
            label="matmul",
            layer=digest(at % 999),
        )
        for at, each in enumerate(kernels)
    )
    return exports.Export(tuple(exports.Item(each, {"guided": 1.0}) for each in records), kernels, {})


@click.command(help=__doc__)
@click.option("--records", default=100_000, show_default=True)
@click.option("--rounds", default=5, show_default=True)
def main(records: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        env, file = environment("CPU", Path(name)), f"{name}/store"

        def seconds(*arguments: str) -> float:
            return wall_time([*AUTOTUNE, *arguments], env)[0]

        exports.write(Path(file), export := _made_up(records))
        seconds("tune", "--budget", "0.1s", "--", *_PROGRAM)
        click.echo(f"import: {seconds('store', 'import', file):.1f} s")
        click.echo(f"ls: {seconds('store', 'ls'):.1f} s")
        click.echo(f"export: {seconds('store', 'export', file):.1f} s")
        added = (seconds("run", "--store", file, "--", *_PROGRAM) - wall_time(_PROGRAM, env)[0] for _ in range(rounds))
        click.echo(f"run --store adds {statistics.median(added):.2f} s")
        show = "store", "show", export.kernels[0].key[:12]
        click.echo(f"show, with the embedded Redis to start: {seconds(*show):.2f} s")
        os.environ["AUTOTUNE_HOME"] = env["AUTOTUNE_HOME"]
        with Connection():
            click.echo(f"show, with it running: {statistics.median(seconds(*show) for _ in range(rounds)):.2f} s")


if __name__ == "__main__":
    main()
