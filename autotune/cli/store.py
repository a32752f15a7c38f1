"""`autotune store`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from autotune.cli import options, output
from autotune.fleet.connection import Connection
from autotune.store import Store
from autotune.types import Record, show_opts


@click.group()
def store() -> None:
    """Look at the stored records."""


@store.command()
@options.redis
@options.as_json
def ls(url: str | None, as_json: bool) -> None:
    """List every record."""
    with Connection(url) as connection:
        found = list(Store(connection.redis).all_records())
    records = sorted((each for each in found if isinstance(each, Record)), key=lambda r: (r.target.key, -r.default_s))
    if unreadable := [each for each in found if not isinstance(each, Record)]:
        click.echo(f"autotune: left out {len(unreadable)} records; {unreadable[0]}", err=True)
    if as_json:
        output.print_json([_as_json(record) for record in records])
    elif not records:
        click.echo("no records")
    for target in () if as_json else dict.fromkeys(record.target for record in records):
        click.echo(target)
        rows = (_as_row(record) for record in records if record.target == target)
        output.print_table(">kernel,label,shape,>default,>tuned,verdict,opts", rows)


def _as_json(record: Record) -> dict[str, Any]:
    return dataclasses.asdict(record) | {"target": str(record.target), "opts": list(map(str, record.opts))}


def _as_row(record: Record) -> tuple[str, ...]:
    times = map(output.duration, (record.default_s, record.tuned_s))
    return record.kernel[:12], record.label, record.shape, *times, record.verdict.value, show_opts(record.opts)
