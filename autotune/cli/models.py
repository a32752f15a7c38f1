"""`autotune models`."""

from __future__ import annotations

import dataclasses

import click

from autotune.cli import options, output
from autotune.workloads.models import DTYPES, MODELS, Sizes


@click.command()
@options.as_json
def models(as_json: bool) -> None:
    """List the built-in models, with their default sizes."""
    if as_json:
        listed = ({"name": name, **dataclasses.asdict(model), "dtypes": DTYPES} for name, model in MODELS.items())
        output.print_json([{key: value for key, value in each.items() if key != "builder"} for each in listed])
        return
    rows = (
        (name, model.description, _sizes(model.inference), _sizes(model.training), " or ".join(model.optimizers))
        for name, model in MODELS.items()
    )
    output.print_table(">model,what it is,inference,with --train,--optimizer", rows)
    click.echo(f"Each takes --dtype {'|'.join(DTYPES)}.")


def _sizes(sizes: Sizes | None) -> str:
    return f"batch {sizes.batch_size}{f', {sizes.seq_len} tokens' if sizes.seq_len else ''}" if sizes else "-"
