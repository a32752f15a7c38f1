"""`autotune status`, `cancel`, `report` and `workers`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from autotune.cli import options, output, page, report_text
from autotune.db.connection import Connection
from autotune.fleet import presence
from autotune.fleet import status as reports
from autotune.fleet.submissions import Submissions
from autotune.store import Store
from autotune.system import files

_DOING = {
    "baseline": "timing the default of",
    "search": "searching",
    "promote": "checking and racing a finalist of",
    "sick": "nothing: its device is sick",
}


@contextlib.contextmanager
def _fleet(url: str | None) -> Iterator[tuple[Store, Submissions]]:
    with Connection(url) as connection:
        store = Store(connection.redis)
        yield store, Submissions(store)


@click.command()
@click.argument("submission_id", metavar="[ID]", required=False)
@options.redis
@options.as_json
def status(submission_id: str | None, url: str | None, as_json: bool) -> None:
    """Say where one submission stands, or list them all."""
    with _fleet(url) as (store, submissions):
        ids = [each.id for each in submissions.all()] if submission_id is None else [submission_id]
        found = [reports.report(store, submissions, each) for each in ids]
    if as_json:
        output.print_json(found if submission_id is None else found[0])
    elif submission_id is not None:
        report_text.print_report(found[0], kernels=False)
    elif found:
        output.print_table(">id,workload,state", ((each.id, each.workload, output.headline(each)) for each in found))
    else:
        click.echo("no submissions")


@click.command()
@click.argument("submission_id", metavar="ID")
@options.redis
@options.as_json
def cancel(submission_id: str, url: str | None, as_json: bool) -> None:
    """Stop a submission. Its records and trials are kept."""
    with _fleet(url) as (store, submissions):
        stopped = submissions.cancel(submission_id)
        found = reports.report(store, submissions, submission_id)
    if as_json:
        output.print_json(found)
    else:
        click.echo(f"cancelled {submission_id}" if stopped else f"{submission_id} had already ended: {found.state}")


@click.command()
@click.argument("submission_id", metavar="ID")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Also write it as a page."
)
@options.every_kernel
@options.redis
@options.as_json
def report(submission_id: str, html: Path | None, every: bool, url: str | None, as_json: bool) -> None:
    """Print a submission's kernels, the one that still takes the most time first."""
    with _fleet(url) as (store, submissions):
        found = reports.report(store, submissions, submission_id)
        if html:
            files.write_atomically(html, page.render(store, submissions, submission_id, every).encode())
    if as_json:
        output.print_json(found)
    else:
        report_text.print_report(found, every)


@click.command()
@options.redis
@options.as_json
def workers(url: str | None, as_json: bool) -> None:
    """List the live workers, each with its target and what it is doing."""
    with _fleet(url) as (store, submissions):
        listed, now = presence.workers(store), store.now()
        if mixed := presence.of_another_release(store):
            click.echo(f"autotune: {mixed}", err=True)
        names = {each.id: each.name for each in submissions.all()}
    listed.sort(key=lambda each: (str(each.target), each.host, each.device, each.pid))
    found = [_worker_json(each, now, names) for each in listed]
    if as_json:
        output.print_json(found)
    elif found:
        rows = ((each["host"], each["pid"] or "-", each["device"], each["target"], _doing(each)) for each in found)
        output.print_table("host,>pid,device,target,doing", rows)
    else:
        click.echo("no workers; start one with: autotune worker")


def _worker_json(worker: presence.Presence, now: float, workload_names: dict[str, str]) -> dict[str, Any]:
    activity = worker.activity
    return {
        "host": worker.host,
        "pid": worker.pid or None,
        "device": worker.device,
        "target": str(worker.target),
        "state": "sick" if worker.sick else activity.phase or "idle",
        "submission": activity.submission,
        "workload": workload_names.get(activity.submission, ""),
        "kernels": activity.kernels,
        "for_s": max(0.0, now - activity.since) if activity.since else None,
    }


def _doing(worker: dict[str, Any]) -> str:
    doing = _DOING.get(worker["state"], worker["state"])
    if worker["state"] == "sick" or not (kernels := worker["kernels"]):
        return doing
    others = f" and {len(kernels) - 1} more" if kernels[1:] else ""
    whose = f"{worker['workload']} ({worker['submission']})"
    return f"{doing} {kernels[0]}{others}, of {whose}, for {worker['for_s'] or 0:.0f} s"
