"""`autotune compare`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from autotune import settings
from autotune.cli import options, output
from autotune.compiler.device.devices import DeviceName
from autotune.errors import UsageError
from autotune.fleet.stored_kernel import as_key_start, only_one
from autotune.model.kernel import short_id
from autotune.model.submission import Search
from autotune.model.text import show_seconds
from autotune.model.workload import Workload
from autotune.system.processes import one_math_thread

if TYPE_CHECKING:
    from autotune.local.compare import KernelComparison, MethodResult
    from autotune.workloads.capture import WorkloadSource

_LEAST_ID_DIGITS = 4


@click.command()
@options.optional_workload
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
@click.option(
    "--kernel",
    metavar="N|ID",
    help="Only this kernel: counted from 0 as first run, or by its id. With no workload, a stored kernel.",
)
@click.option("--src", is_flag=True, help="Also print each kernel's AST, and each method's opts and source.")
@options.redis
@options.as_json
def compare(
    source: WorkloadSource | None,
    device: str | None,
    methods: str,
    budget: str,
    beam_width: int,
    rollouts: int,
    seed: int,
    opts_only: bool,
    checkpoint: bytes,
    kernel: str | None,
    src: bool,
    url: str | None,
    as_json: bool,
) -> None:
    """Set methods side by side, kernel by kernel. It stores nothing, and a workload needs no Redis."""
    options.require_a_workload(source, kernel)
    name = DeviceName.chosen(device)
    budget_s = settings.seconds(budget)
    one_math_thread()
    from autotune.local.compare import METHODS, Comparer
    from autotune.local.tune import capture_for, stored_kernel
    from autotune.tune.measure.measurer import Measurer
    from autotune.tune.search import strategies

    chosen = list(dict.fromkeys(method.strip() for method in methods.split(",")))
    if unknown := [method for method in chosen if method not in METHODS]:
        raise UsageError(f"unknown method {unknown[0]!r}; choose from {', '.join(METHODS)}")
    if checkpoint and "rl" not in chosen:
        raise UsageError("--checkpoint goes with the method rl")
    if source is not None and kernel is not None and _number(kernel) is None:
        as_key_start(kernel)  # before the capture, which may take long
    found = source or stored_kernel(kernel or "", settings.redis_url(url))
    with Measurer(name) as measurer:
        workload = capture_for(measurer, found, name)
        wanted = range(len(workload.entries)) if source is None or kernel is None else _indices(workload, kernel)
        for caution in filter(
            None, (strategies.caution(each, checkpoint, measurer.device.target.device) for each in chosen)
        ):
            click.echo(f"autotune: {caution}", err=True)
        comparer = Comparer(
            measurer,
            chosen,
            Search(beam_width=beam_width, rollouts=rollouts, seed=seed, opts_only=opts_only),
            checkpoint,
            src,
        )
        result = comparer.compare(workload, wanted, budget_s, (lambda _: None) if as_json else _print_kernel)
    if as_json:
        output.print_json(result)
        return
    click.echo(f"Total for {result.workload} on {result.target}")
    _print_methods(result.totals, result.winner)
    rows = ((each.label, show_seconds(each.seconds), f"{each.share:.1%}") for each in result.labels)
    output.print_table("label,>best time,>share", rows)


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\+?[0-9]{1,64}", text.strip()) else None


def _indices(workload: Workload, kernel: str) -> Sequence[int]:
    """An id may be all digits, so a number that no kernel has is tried as one."""
    number, every = _number(kernel), range(len(workload.entries))
    if number is not None and number < len(every):
        return [number]
    may_be_an_id = number is None or len(kernel.strip()) >= _LEAST_ID_DIGITS
    if not (found := only_one(as_key_start(kernel), workload.entries) if may_be_an_id else []):
        ids = "; `autotune tune` shows their ids" if may_be_an_id else ""
        raise UsageError(f"there is no kernel {kernel}: {workload.name} has kernels 0 to {every[-1]}{ids}")
    return [index for index in every if workload.entries[index] in found]


def _print_kernel(row: KernelComparison) -> None:
    click.echo(f"Kernel {row.index}: {row.label} {row.shape}, {row.calls} calls, id {short_id(row.kernel)}")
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
