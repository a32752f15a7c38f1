"""`autotune doctor`."""

from __future__ import annotations

import click

from autotune.cli import options, output
from autotune.compiler.device.devices import DeviceName
from autotune.monitor import doctor as checks


@click.command()
@options.local_device
@options.redis
@options.as_json
def doctor(device: str | None, url: str | None, as_json: bool) -> int:
    """Check the versions, Redis, the compiler and the device."""
    results = checks.run(url, None if device is None else DeviceName.parse(device))
    if as_json:
        output.print_json(results)
    else:
        for result in results:
            click.echo(f"{result.status:8}{result.name:10}{result.detail}")
    return int(any(result.status == "failed" for result in results))
