"""`autotune compare`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from autotune import settings
from autotune.cli import options, output
from autotune.compiler.device.devices import DeviceName
from autotune.errors import UsageError
from autotune.system.processes import one_math_thread
from autotune.types import Search, show_seconds

if TYPE_CHECKING:
    from autotune.local.compare import KernelComparison, MethodResult
    from autotune.workloads.capture import WorkloadSource


@click.command()
@options.workload
@options.local_device
@click.option(
    "--methods",
    default="raw,heuristic,tc,beam,mcts,guided",
    show_default=True,
    metavar="LIST",
    help="Also: rl, random.",
)
@click.option("--budget", default="30s", show_default=True, metavar="TIME", help="For each method that searches.")
@options.search_settings
@click.option("--kernel", type=click.IntRange(0), metavar="N", help="Only this kernel, counted from 0 as first run.")
@click.option("--src", is_flag=True, help="Also print each kernel's AST, and each method's opts and source.")
@options.as_json
def compare(
    source: WorkloadSource,
    device: str | None,
    methods: str,
    budget: str,
    beam_width: int,
    rollouts: int,
    seed: int,
    opts_only: bool,
    checkpoint: bytes,
    kernel: int | None,
    src: bool,
    as_json: bool,
) -> None:
    """Set methods side by side, kernel by kernel. It needs no Redis and stores nothing."""
    name = DeviceName.chosen(device)
    budget_s = settings.seconds(budget)
    one_math_thread()
    from autotune import search
    from autotune.local.compare import METHODS, Comparer
    from autotune.local.tune import capture_for
    from autotune.measure.measurer import Measurer

    chosen = list(dict.fromkeys(method.strip() for method in methods.split(",")))
    if unknown := [method for method in chosen if method not in METHODS]:
        raise UsageError(f"unknown method {unknown[0]!r}; choose from {', '.join(METHODS)}")
    if checkpoint and "rl" not in chosen:
        raise UsageError("--checkpoint goes with the method rl")
    with Measurer(name) as measurer:
        workload = capture_for(measurer, source, name)
        indices = range(len(workload.entries))
        if kernel is not None and kernel not in indices:
            raise UsageError(f"there is no kernel {kernel}: {workload.name} has kernels 0 to {indices[-1]}")
        for caution in filter(
            None, (search.caution(each, checkpoint, measurer.device.target.device) for each in chosen)
        ):
            click.echo(f"autotune: {caution}", err=True)
        comparer = Comparer(
            measurer,
            chosen,
            Search(beam_width=beam_width, rollouts=rollouts, seed=seed, opts_only=opts_only),
            checkpoint,
            src,
        )
        wanted = indices if kernel is None else [kernel]
        result = comparer.compare(workload, wanted, budget_s, (lambda _: None) if as_json else _print_kernel)
    if as_json:
        output.print_json(result)
        return
    click.echo(f"Total for {result.workload} on {result.target}")
    _print_methods(result.totals, result.winner)
    rows = ((each.label, show_seconds(each.seconds), f"{each.share:.1%}") for each in result.labels)
    output.print_table("label,>best time,>share", rows)


def _print_kernel(row: KernelComparison) -> None:
    click.echo(f"Kernel {row.index}: {row.label} {row.shape}, {row.calls} calls")
    if row.ast:
        click.echo(f"{row.ast}\n")
    for result in (result for result in row.methods if result.source):
        click.echo(f"// {result.method}: {result.recipe or ' '.join(result.opts) or 'no opts'}\n{result.source}")
    _print_methods(row.methods, row.winner)


def _print_methods(results: Sequence[MethodResult], winner: str | None) -> None:
    rows = (
        (
            result.method,
            show_seconds(result.seconds),
            "-" if result.gflops is None else f"{result.gflops:.1f}",
            result.trials,
            f"{result.search_s:.1f} s",
            "winner" if result.method == winner else "",
            result.note or result.recipe or " ".join(result.opts),
        )
        for result in results
    )
    output.print_table("method,>time,>GFLOPS,>trials,>search,>,opts", rows)
    click.echo()
