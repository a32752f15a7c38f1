"""`autotune worker`."""

from __future__ import annotations

import logging

import click

from autotune.cli import options
from autotune.compiler.devices import DeviceName
from autotune.processes import one_math_thread


@click.command()
@options.local_device
@click.option("--burst", is_flag=True, help="Exit when this target's submissions are done.")
@click.option("--metrics-port", type=click.IntRange(1, 65535), metavar="P", help="Serve Prometheus metrics here.")
@click.option("--metrics-host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="And on this address.")
@click.option("--verbose", "-v", is_flag=True, help="Log every trial.")
@options.redis
def worker(
    device: str | None, burst: bool, metrics_port: int | None, metrics_host: str, verbose: bool, url: str | None
) -> None:
    """Serve one device: search the fleet's kernels on it and store the verified best."""
    name = DeviceName.chosen(device)
    one_math_thread()
    from autotune.fleet.connection import Connection
    from autotune.measure.lab import Lab
    from autotune.store import Store
    from autotune.worker import REDIS_RETRY_S, Worker

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("autotune").setLevel(logging.DEBUG if verbose else logging.INFO)
    with Connection(url, REDIS_RETRY_S) as connection, Lab(name) as lab:
        lab.open()
        serving = Worker(Store(connection.redis), lab)
        if metrics_port:
            serving.metrics.serve(metrics_host, metrics_port)
        serving.serve(burst)
