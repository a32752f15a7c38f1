"""`autotune ranker fit`."""

from __future__ import annotations

import click

from autotune.cli import options, output
from autotune.compiler.device.devices import DeviceName
from autotune.system.processes import one_math_thread


@click.group()
def ranker() -> None:
    """Teach `guided` what is fast on your own hardware."""


@ranker.command()
@click.option("--device", metavar="D", help="Only the targets of this kind: CPU, CL, AMD, ... Default: all.")
@options.redis
@options.as_json
def fit(device: str | None, url: str | None, as_json: bool) -> None:
    """Learn each target's ranker from its trials, and store it if it does better on held-out workloads."""
    kind = DeviceName.parse(device).kind if device is not None else None
    one_math_thread()
    from autotune.db.connection import Connection
    from autotune.maintenance import rankers
    from autotune.store import Store
    from autotune.tune.cost import fitting

    fitting.require_lightgbm()  # before a large store is read for nothing
    with Connection(url) as connection:
        fits = list(rankers.fit_all(Store(connection.redis), kind))
    if as_json:
        return output.print_json(fits)
    console = output.console()
    for each in fits:
        console.print(f"{each.target}: {each.trials} trials of {each.kernels} kernels")
        if each.fitted:
            picks = f"{each.fitted:.2f}x the best trial's time, and the current ranker's {each.current:.2f}x"
            console.print(f"  on held-out {each.held_out} its first picks take {picks}")
        console.print(f"  {each.detail}")
