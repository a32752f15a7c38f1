"""What all commands' output shares: tables, live progress and JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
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

if TYPE_CHECKING:
    from autotune.fleet.status import Report

_LINE_EVERY_S = 10.0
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
        click.echo("\n".join(aligned(columns, cells)))
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns.split(","):
        right = name.startswith(">")
        table.add_column(name.lstrip(">"), justify="right" if right else "left", no_wrap=right, overflow="fold")
    for row in cells:
        table.add_row(*row)
    console().print(table)


def aligned(columns: str, rows: Iterable[Iterable[object]]) -> list[str]:
    """A table as plain lines, its head first."""
    names = columns.split(",")
    cells = [[name.lstrip(">") for name in names], *([str(cell) for cell in row] for row in rows)]
    widths = (max(map(len, column)) for column in zip(*cells))
    line = "  ".join(f"{{:{'>' if name.startswith('>') else '<'}{width}}}" for name, width in zip(names, widths))
    return [line.format(*row).rstrip() for row in cells]


def headline(report: Report) -> str:
    if report.detail:
        return report.detail
    where = " on other machines" if report.caution else ""
    return f"{report.state}, {report.trials} trials, {report.speedup:.2f}x{where}{'' if report.ended else ' so far'}"


def _time_left(report: Report) -> str:
    """Until the last target has spent its budget. A target's workers spend it together."""
    if report.state != "running":
        return ""
    working = (target for target in report.targets if not target.finished)
    left_s = max(((report.budget_s - each.spent_s) / max(1, each.workers) for each in working), default=report.budget_s)
    return f", up to {math.ceil(left_s)} s left" if left_s > 0 else ", finishing"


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
        show(f"{report.workload}: {headline(report)}{_time_left(report)}", spent_s / report.budget_s, report.state)

    with live_line() as show:
        yield show_report
