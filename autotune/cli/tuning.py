"""`autotune tune`, `submit` and `retune`."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from autotune import settings
from autotune.cli import INTERRUPTED, options
from autotune.compiler.device.devices import DeviceName
from autotune.errors import AutotuneError, UsageError
from autotune.model.submission import Search, Terms
from autotune.system.processes import one_math_thread

if TYPE_CHECKING:
    from autotune.fleet.status import Report
    from autotune.producer import Ticket
    from autotune.workloads.capture import WorkloadSource

_ONE_KERNEL_BUDGET_S = 30.0


@click.command()
@options.optional_workload
@click.option(
    "--kernel", metavar="ID", help="In place of a workload: search one stored kernel more. Default budget: 30s."
)
@options.local_device
@options.terms
@options.every_kernel
@options.redis
@options.as_json
def tune(
    source: WorkloadSource | None,
    kernel: str | None,
    device: str | None,
    terms: Terms,
    every: bool,
    url: str | None,
    as_json: bool,
) -> int:
    """Tune a workload on this machine and print the report.

    Ctrl-C keeps what was found, and running it again resumes.
    """
    options.require_a_workload(source, kernel)
    if source is not None and kernel is not None:
        raise UsageError("--kernel takes the place of a workload; give only one of them")
    name = DeviceName.chosen(device)
    url = settings.redis_url(url)
    one_math_thread()
    from autotune.cli import output
    from autotune.local import tune as job

    logging.getLogger("autotune").addHandler(logging.NullHandler())  # the report says what was skipped
    cautions = logging.StreamHandler()
    cautions.setFormatter(logging.Formatter("autotune: %(message)s"))
    logging.getLogger("autotune.cautions").addHandler(cautions)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with output.live_progress() as show:
        if source is None:
            terms = replace(terms, budget_s=terms.budget_s or _ONE_KERNEL_BUDGET_S, insists=True)
            report = job.tune(job.stored_kernel(kernel or "", url), name, terms, url, show)
        else:
            with _on_stored_records(source, url) as source:
                report = job.tune(source, name, terms, url, show)
    _print(report, every, as_json)
    if terms.insists and report.state == "done" and not report.trials:
        why = f"{report.strategy} has no candidate left for it, or it takes no longer than the smallest kernel"
        click.echo(f"autotune: nothing was tried: {why}; try another --strategy, or --force", err=True)
    if report.state == "cancelled":
        click.echo("autotune: stopped early; what was found is kept, and the same command resumes", err=True)
        return INTERRUPTED
    return 0


@click.command()
@options.workload
@click.option("--device", metavar="D", help="The kind of device to tune for. Default: every target with a worker.")
@options.terms
@click.option("--wait", is_flag=True, help="Show progress until it ends, then print the report.")
@options.every_kernel
@options.redis
@options.as_json
def submit(
    source: WorkloadSource, device: str | None, terms: Terms, wait: bool, every: bool, url: str | None, as_json: bool
) -> None:
    """Queue a workload for the fleet and print the submission's id."""
    if device is not None:
        DeviceName.parse(device)
    from autotune.producer import Producer

    async def work() -> Report:
        async with Producer(url) as producer:
            ticket = await producer._submit(source, device, terms)
            if not as_json:
                click.echo(ticket.id)
            if ticket.caution:
                click.echo(f"autotune: {ticket.caution}", err=True)
            return await (_follow(ticket) if wait else ticket.report())

    with _on_stored_records(source, url) as source:
        report = asyncio.run(work())
    if wait or as_json:
        _print(report, every, as_json)
    else:
        for note in (report.detail, *(f"refused {refusal}" for refusal in report.refused)):
            if note:
                click.echo(f"autotune: {note}", err=True)
    if wait and report.state == "cancelled":
        raise AutotuneError(f"submission {report.id} was cancelled")


@click.command()
@options.stored_workload
@click.option("--target", metavar="TEXT", help="Only kernels that have a record on such a target.")
@click.option("--device", metavar="D", help="The kind of device to tune for. Default: every target with a worker.")
@click.option("--budget", metavar="TIME", help="For each workload's kernels whose old winner fails. Default: 2m.")
@click.option("--wait", is_flag=True, help="Show progress until it ends, then print the reports.")
@options.every_kernel
@options.redis
@options.as_json
def retune(
    workload: str | None,
    target: str | None,
    device: str | None,
    budget: str | None,
    wait: bool,
    every: bool,
    url: str | None,
    as_json: bool,
) -> None:
    """Queue the stored kernels for the targets that lack them, each starting from its old winner."""
    kind = None if device is None else DeviceName.parse(device).kind
    terms = Terms(Search(), None if budget is None else settings.seconds(budget), retune=True)
    from autotune.cli import output, report_text
    from autotune.maintenance import catalog
    from autotune.maintenance.retune import queue
    from autotune.producer import Producer

    async def work() -> list[Report]:
        async with Producer(url) as producer:
            records, _ = await producer._call(lambda: catalog.select(producer._store, catalog.Filter(target, workload)))
            if not records:
                raise AutotuneError("no record matches, so there is nothing to retune; `autotune store ls` lists them")
            ids = await producer._call(lambda: queue(producer._store, records, kind, terms, workload))
            if ids and not as_json:
                click.echo("\n".join(ids))
            tickets = [await producer.follow(each) for each in ids]
            return [await (_follow(ticket) if wait else ticket.report()) for ticket in tickets]

    reports = asyncio.run(work())
    if as_json:
        output.print_json(reports)
    elif wait:
        for report in reports:
            report_text.print_report(report, every)
    if not reports:
        click.echo("autotune: every target that has a worker already has these kernels", err=True)
    elif reports[0].state == "waiting":
        click.echo(f"autotune: {reports[0].detail}", err=True)
    if failed := next((report for report in reports if wait and report.state != "done"), None):
        raise AutotuneError(failed.detail or f"submission {failed.id} was cancelled")


@contextlib.contextmanager
def _on_stored_records(source: WorkloadSource, url: str | None) -> Iterator[WorkloadSource]:
    """A program is captured while it runs on what has been tuned so far, and on instant kernels."""
    from autotune.serve.run import serving
    from autotune.workloads.capture import Command
    from autotune.workloads.onnx import OnnxFile

    if not isinstance(source, Command | OnnxFile):
        yield source
        return
    with serving(settings.redis_url(url)) as environment:
        yield replace(source, environment=environment)


async def _follow(ticket: Ticket) -> Report:
    from autotune.cli import output

    ending = asyncio.ensure_future(ticket.wait())
    try:
        with output.live_progress() as show:
            while not ending.done():
                show(await ticket.report())
                await asyncio.wait([ending], timeout=0.5)
    except asyncio.CancelledError:
        click.echo(f"autotune: the fleet goes on; to stop it, run: autotune cancel {ticket.id}", err=True)
        raise
    finally:
        ending.cancel()
    return ending.result()


def _print(report: Report, every: bool, as_json: bool) -> None:
    from autotune.cli import output, report_text

    if as_json:
        output.print_json(report)
    else:
        report_text.print_report(report, every)
    if report.state == "failed":
        raise AutotuneError(report.detail)
