"""A submission's report for a terminal. The HTML page shares its order and its words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from autotune.cli import output
from autotune.model.kernel import short_id
from autotune.model.target import Peaks
from autotune.model.text import show_seconds

if TYPE_CHECKING:
    from autotune.fleet.status import KernelReport, Report, TargetReport

_WORTH_A_HINT = 0.05
_OWN_ROW_SHARE, _TAIL_SHARE, _MOST_ROWS = 0.01, 0.05, 20
_MOST_REFUSALS = 10
_FIGURES = ">calls,>default,>tuned,>GFLOPS,>GB/s,>limit,>refused"
_TABLE_WIDTH = 160  # in a narrower terminal, each kernel gets two lines


def print_report(report: Report, every: bool = False, kernels: bool = True) -> None:
    click.echo(f"{report.id}  {report.workload}: {output.headline(report)}")
    for target in report.targets:
        click.echo(f"\n{target.target}")
        shown, tail = by_time_left(target, every) if kernels else ([], list(target.kernels))
        if kernels:
            _print_kernels(shown, tail)
        for kernel in (kernel for kernel in tail if kernel.reason):
            click.echo(f"skipped {kernel.label} {kernel.shape}: {kernel.reason}")
        for note in notes(target):
            click.echo(note)
        if kernels and target.peaks:
            click.echo(limits(target.peaks))
        times = "{} by default, {} tuned".format(*totals(target))
        effort = f"{target.trials} trials in {target.spent_s:.0f} s"
        click.echo(f"Total: {times}, a speed-up of {target.speedup:.2f}x ({effort})")
        missed = sum(kernel.share for kernel in target.kernels if kernel.state == "unsearched")
        if target.finished and missed > _WORTH_A_HINT:
            click.echo(f"{missed:.0%} of that time was not searched; a larger --budget would reach it")
        if target.finished and (heaviest := next((k for k in shown if k.share and not k.left_alone), None)):
            its = short_id(heaviest.kernel)
            click.echo(f"To look further: autotune store show {its} --src, or autotune tune --kernel {its}")
    for refusal in report.refused:
        click.echo(f"refused {refusal}")
    if report.caution:
        click.echo(f"Note: {report.caution}")


def by_time_left(target: TargetReport, every: bool = False) -> tuple[list[KernelReport], list[KernelReport]]:
    """The kernels that get a row each, and the tail that shares one."""
    kernels = sorted(target.kernels, key=lambda kernel: (kernel.startup, -kernel.left_s))
    count, rest = 0, 1.0
    for kernel in kernels:
        if kernel.share < _OWN_ROW_SHARE and (rest <= _TAIL_SHARE or count >= _MOST_ROWS):
            break
        count, rest = count + 1, rest - kernel.share
    return (kernels, []) if every or count + 1 >= len(kernels) else (kernels[:count], kernels[count:])


def limits(peaks: Peaks) -> str:
    where = f" of {peaks.cores} core{'s' * (peaks.cores > 1)}" if peaks.caches else ""
    caches = " and ".join(f"{rate / 1e9:.0f}" for _, rate in peaks.caches)
    rates = f"{peaks.flops / 1e9:.0f} GFLOPS in float32, {peaks.memory / 1e9:.0f} GB/s from memory"
    doubt = "" if peaks.quiet else " (the machine was busy, so they may be too low)"
    return f"Limits{where}: {rates}{caches and f', {caches} GB/s from caches'}{doubt}"


def line_of(kernel: KernelReport) -> str:
    return f"{kernel.line} {'backward' * kernel.backward}".strip()


def limit_of(kernel: KernelReport) -> str:
    return "-" if kernel.of_limit is None else f"{kernel.of_limit:.0%} {kernel.limit}"


def winner_of(kernel: KernelReport) -> str:
    if kernel.startup and kernel.state == "unsearched":
        return "(start-up only)"
    if kernel.state != "tuned":
        return f"({kernel.state}{', at its limit' * kernel.left_alone}) {kernel.reason}".strip()
    return f"{kernel.winner}{' (at its limit)' * kernel.left_alone}"


def times_of(kernel: KernelReport, calls: int = 1) -> tuple[str, str]:
    """Before and after tuning."""
    before, after = (show_seconds(each and calls * each) for each in (kernel.default_s, kernel.tuned_s))
    mark = "~" * kernel.estimated
    return mark + before, after if kernel.state == "tuned" else mark + after


def totals(target: TargetReport) -> tuple[str, str]:
    estimated = [kernel for kernel in target.kernels if kernel.estimated and not kernel.startup]
    marks = "~" * bool(estimated), "~" * any(kernel.state != "tuned" for kernel in estimated)
    return marks[0] + show_seconds(target.default_s), marks[1] + show_seconds(target.tuned_s)


def notes(target: TargetReport) -> list[str]:
    """What goes under the table."""
    refused = sorted((kernel for kernel in target.kernels if kernel.refused), key=lambda kernel: -kernel.left_s)
    found = [
        f"The check refused {kernel.refused} of {short_id(kernel.kernel)}'s candidates: {kernel.refused_why}"
        for kernel in refused[:_MOST_REFUSALS]
    ]
    if others := refused[_MOST_REFUSALS:]:
        count = sum(kernel.refused for kernel in others)
        found.append(f"It refused {count} more, of lighter kernels; --json has the reasons")
    if once := sum(kernel.startup for kernel in target.kernels):
        found.append(f"{_kernels(once)} ran only at start-up: not searched, and not in the total")
    untried = [kernel for kernel in target.kernels if kernel.guess_untried and target.finished]
    if sum(kernel.share for kernel in untried if kernel.state == "unsearched") > _WORTH_A_HINT:
        found.append("Unsearched kernels show their defaults' times; `autotune run` gives them instant recipes")
    if sum(kernel.share for kernel in untried if kernel.state in ("tuned", "default")) > _WORTH_A_HINT:
        found.append("These records replace instant recipes that they have not raced; the default search races those")
    if untimed := sum(k.state == "unsearched" and k.default_s is None and not k.startup for k in target.kernels):
        found.append(f"The budget ended with {_kernels(untimed)} not timed; the same command goes on from there")
    if any(kernel.estimated for kernel in target.kernels):
        found.append("~ marks a default that was too slow to wait for: its time is estimated from a part of its work")
    return found


def rate(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _kernels(count: int) -> str:
    return f"{count} kernel{'s' * (count > 1)}"


def _print_kernels(shown: Sequence[KernelReport], tail: Sequence[KernelReport]) -> None:
    figures: list[tuple[object, ...]] = [
        (
            *(short_id(kernel.kernel), f"{kernel.share:.1%}", kernel.calls),
            *times_of(kernel),
            *(rate(kernel.gflops), rate(kernel.gb_per_s), limit_of(kernel), kernel.refused),
        )
        for kernel in shown
    ]
    words = [(kernel.label, kernel.shape, line_of(kernel), winner_of(kernel)) for kernel in shown]
    if tail:
        share, calls, refused = (sum(each) for each in zip(*((k.share, k.calls, k.refused) for k in tail)))
        figures.append(("", f"{share:.1%}", calls, *[""] * 5, refused))
        words.append((f"{len(tail)} more", "", "", "--all lists them"))
    if output.console().width >= _TABLE_WIDTH:
        rows = ((*ours[:2], *its[:3], *ours[2:], its[3]) for ours, its in zip(figures, words))
        output.print_table(f">id,>share,label,shape,line,{_FIGURES},winner", rows)
        return
    head, *lines = output.aligned(f">id,>share,{_FIGURES}", figures)
    click.echo(head)
    for line, (label, shape, place, winner) in zip(lines, words):
        click.echo(f"{line}\n  {', '.join(filter(None, (f'{label} {shape}'.strip(), place)))}: {winner}")
