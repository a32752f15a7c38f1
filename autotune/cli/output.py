"""How reports look: tables, live progress and JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from autotune.cli import terminal
from autotune.types import show_seconds

if TYPE_CHECKING:
    from autotune.fleet.status import Report, TargetReport

_LINE_EVERY_S = 10.0
_WORTH_A_HINT = 0.05
_MOST_LAID_OUT = 1000  # rows or JSON elements. Wrapping and indenting more would take long, so each gets one line
_QUIET_S = 1.0


def console(stderr: bool = False) -> Console:
    """It draws with escape codes of its own, so whatever it is given must have been through `terminal.printable`.

    Markup is off, since labels and commands are users' text. Piped output is not squeezed into 80 columns.
    """
    stream = terminal.unescaped(sys.stderr if stderr else sys.stdout)
    result = Console(file=stream, stderr=stderr, markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = 240
    return result


def print_json(value: Any) -> None:
    if isinstance(value, list) and len(value) > _MOST_LAID_OUT:
        lines = ",\n".join(map(json.JSONEncoder(default=dataclasses.asdict).encode, value))
        click.echo(f"[\n{lines}\n]")
    else:
        click.echo(json.dumps(value, indent=2, default=dataclasses.asdict))


def print_table(columns: str, rows: Iterable[Iterable[object]]) -> None:
    """`columns` are separated by commas; those that start with `>` are aligned right."""
    cells = [[terminal.printable(str(cell)) for cell in row] for row in rows]
    if len(cells) > _MOST_LAID_OUT:
        _print_plain_table(columns.split(","), cells)
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns.split(","):
        right = name.startswith(">")
        table.add_column(name.lstrip(">"), justify="right" if right else "left", no_wrap=right, overflow="fold")
    for row in cells:
        table.add_row(*row)
    console().print(table)


def _print_plain_table(columns: list[str], cells: list[list[str]]) -> None:
    cells = [[name.lstrip(">") for name in columns], *cells]
    widths = (max(map(len, column)) for column in zip(*cells))
    line = "  ".join(f"{{:{'>' if name.startswith('>') else '<'}{width}}}" for name, width in zip(columns, widths))
    click.echo("\n".join(line.format(*row).rstrip() for row in cells))


def headline(report: Report) -> str:
    if report.detail:
        return report.detail
    where = " on other machines" if report.caution else ""
    return f"{report.state}, {report.trials} trials, {report.speedup:.2f}x{where}{'' if report.ended else ' so far'}"


def print_report(report: Report, kernels: bool = True) -> None:
    click.echo(f"{report.id}  {report.workload}: {headline(report)}")
    for target in report.targets:
        click.echo(f"\n{target.target}")
        if kernels:
            _print_kernels(target)
        else:
            for kernel in (kernel for kernel in target.kernels if kernel.reason):
                click.echo(f"skipped {kernel.label} {kernel.shape}: {kernel.reason}")
        times = f"{show_seconds(target.default_s)} by default, {show_seconds(target.tuned_s)} tuned"
        effort = f"{target.trials} trials in {target.spent_s:.0f} s"
        click.echo(f"Total: {times}, a speed-up of {target.speedup:.2f}x ({effort})")
        missed_s = sum(k.calls * (k.default_s or 0) for k in target.kernels if k.state == "unsearched")
        if target.finished and missed_s > _WORTH_A_HINT * target.tuned_s:
            click.echo(
                f"{missed_s / target.tuned_s:.0%} of that time was not searched; a larger --budget would reach it"
            )
    for refusal in report.refused:
        click.echo(f"refused {refusal}")
    if report.caution:
        click.echo(f"Note: {report.caution}")


def _print_kernels(target: TargetReport) -> None:
    rows = (
        (
            kernel.label,
            kernel.shape,
            kernel.calls,
            show_seconds(kernel.default_s),
            show_seconds(kernel.tuned_s),
            "-" if kernel.gflops is None else f"{kernel.gflops:.1f}",
            kernel.recipe or " ".join(kernel.opts) or "none"
            if kernel.state == "tuned"
            else f"({kernel.state}) {kernel.reason}",
        )
        for kernel in target.kernels
    )
    print_table("label,shape,>calls,>default,>tuned,>GFLOPS,opts", rows)


@contextlib.contextmanager
def live_line() -> Iterator[Callable[..., None]]:
    """Show progress on stderr: a bar in a terminal, and elsewhere a line at each new stage and every few seconds."""
    errors = console(stderr=True)
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=errors, transient=True, auto_refresh=False)
    task, last = bar.add_task("", total=1), ("none yet", 0.0)

    def show(text: str, done: float, stage: str = "") -> None:
        nonlocal last
        if errors.is_terminal:
            bar.start()  # not sooner, or it would draw over the output of a program that is being captured
            terminal.escape_all_output()  # the bar has put its own streams in place of ours
            bar.update(task, description=terminal.printable(text), completed=min(0.99, done), refresh=True)
        elif stage != last[0] or time.monotonic() - last[1] > _LINE_EVERY_S:
            click.echo(text, err=True)
            last = stage, time.monotonic()

    try:
        yield show
    finally:
        if errors.is_terminal:
            bar.stop()


@contextlib.contextmanager
def counting(verb: str) -> Iterator[Callable[[int, int], None]]:
    """Show how far a pass over the records has come, if it turns out to take a while."""
    start = time.monotonic()

    def count(done: int, total: int) -> None:
        if time.monotonic() - start > _QUIET_S:
            show(f"{verb}: {done} of {total}", done / total, f"{4 * done // total}")

    with live_line() as show:
        yield count


@contextlib.contextmanager
def live_progress() -> Iterator[Callable[[Report], None]]:
    def show_report(report: Report) -> None:
        spent_s = min((target.spent_s for target in report.targets), default=0)
        show(f"{report.workload}: {headline(report)}", spent_s / report.budget_s, report.state)

    with live_line() as show:
        yield show_report
