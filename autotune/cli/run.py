"""`autotune run`."""

from __future__ import annotations

import json
from typing import TextIO

import click

from autotune.cli import options
from autotune.lookup import run as job


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--stats", type=click.File("w", lazy=False), metavar="FILE", help="Write hits, misses and errors here, as JSON."
)
@click.option("--store", metavar="FILE", help="Read records from an exported file, with no Redis.")
@click.option("--submit-misses", is_flag=True, help="Send the kernels that have no record to the fleet.")
@options.redis
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND ...")
def run(stats: TextIO | None, store: str | None, submit_misses: bool, url: str | None, command: tuple[str, ...]) -> int:
    """Run any program with its tuned kernels, and pass on its exit code."""
    try:
        ending = job.run(command, url, store, submit_misses)
    except (FileNotFoundError, PermissionError) as error:
        click.echo(f"autotune: cannot run {command[0]}: {error.strerror}", err=True)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
    if stats:
        print(json.dumps(ending.stats), file=stats)
    click.echo(f"autotune: {ending.summary}", err=True)
    return ending.code
