"""`autotune worker` and `autotune exporter`."""

from __future__ import annotations

import os
import re
import signal
import socket
from dataclasses import dataclass, replace

import click

from autotune import settings
from autotune.cli import logs, options
from autotune.compiler.device.devices import DeviceName
from autotune.errors import AutotuneError
from autotune.system.cores import usable_cores
from autotune.system.processes import die_with_parent, one_math_thread, python_command

_PORT = click.IntRange(1, 65535)
_ALL_CARDS = re.compile(r"(?<=[A-Za-z]):all\b", re.IGNORECASE)


@dataclass(frozen=True)
class _Flags:
    """The flags that a supervisor hands to its workers.

    The Redis URL may hold a password, so it goes by the environment.
    """

    device: str | None
    burst: bool
    compile_processes: int | None
    metrics_port: int | None
    metrics_host: str
    metrics_advertise: str | None
    log_format: str
    verbose: bool
    supervisor: int | None

    def words(self) -> list[str]:
        given = {f"--{name.replace('_', '-')}": value for name, value in vars(self).items() if value}
        return [flag if value is True else f"{flag}={value}" for flag, value in given.items()]

    def metrics_address(self) -> str:
        everywhere = self.metrics_host in ("", "0.0.0.0", "::")
        host = self.metrics_advertise or (socket.gethostname() if everywhere else self.metrics_host)
        return f"{f'[{host}]' if ':' in host else host}:{self.metrics_port}" if self.metrics_port else ""


@click.command()
@click.option("--device", metavar="D", help="CPU, CL, AMD:1, ... or AMD:all for every GPU. Default: tinygrad's.")
@click.option("--burst", is_flag=True, help="Exit when this target's submissions are done.")
@click.option("--compile-processes", type=click.IntRange(1, 256), metavar="N", help="Default: one a core, up to 16.")
@click.option("--metrics-port", type=_PORT, metavar="P", help="Serve Prometheus metrics here; GPU N uses P + N.")
@click.option("--metrics-host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="And on this address.")
@click.option("--metrics-advertise", metavar="HOST", help="The name by which Prometheus reaches it, if another.")
@logs.option
@click.option("--verbose", "-v", is_flag=True, help="Log every trial.")
@click.option("--supervisor", type=int, hidden=True)
@options.redis
def worker(url: str | None, **given: object) -> None:
    """Serve one device: search the fleet's kernels on it and store the verified best."""
    flags = _Flags(**given)  # type: ignore[arg-type]
    if flags.supervisor:
        die_with_parent(flags.supervisor, signal.SIGTERM)
    with logs.logged(flags.log_format, flags.device or "worker", flags.verbose):
        one_math_thread()
        (_serve_all if _ALL_CARDS.search(flags.device or "") else _serve)(flags, settings.redis_url(url))


def _serve(flags: _Flags, url: str | None) -> None:
    name = DeviceName.chosen(flags.device)
    from autotune.db.connection import Connection
    from autotune.store import Store
    from autotune.tune.measure.measurer import Measurer
    from autotune.worker import REDIS_RETRY_S, Worker

    with Connection(url, REDIS_RETRY_S) as connection, Measurer(name, flags.compile_processes or 0) as measurer:
        measurer.open()
        serving = Worker(Store(connection.redis), measurer, flags.metrics_address())
        if flags.metrics_port:
            serving.metrics.serve(flags.metrics_host, flags.metrics_port)
        serving.serve(flags.burst)


def _serve_all(flags: _Flags, url: str | None) -> None:
    pattern = flags.device or ""
    first = DeviceName.parse(_ALL_CARDS.sub("", pattern))
    from autotune.db.connection import Connection
    from autotune.fleet import supervisor
    from autotune.tune.measure.pool import MOST_PROCESSES

    with Connection(url):  # a bad URL fails here, once
        cards, commands = supervisor.usable_cards(first), {}
        for index in cards:
            card = replace(
                flags,
                device=(name := _ALL_CARDS.sub(f":{index}", pattern)),
                compile_processes=flags.compile_processes or min(MOST_PROCESSES, max(1, usable_cores() // len(cards))),
                metrics_port=flags.metrics_port and flags.metrics_port + index,
                supervisor=os.getpid(),
            )
            commands[name] = python_command("autotune", "worker", *card.words())
        if not supervisor.supervise(commands, {**os.environ, "AUTOTUNE_REDIS_URL": url or ""}, flags.burst):
            raise AutotuneError("a GPU's worker failed; its own line above says why")


@click.command()
@click.option("--port", type=_PORT, default=9470, show_default=True, metavar="P")
@click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS")
@logs.option
@options.redis
def exporter(port: int, host: str, log_format: str, url: str | None) -> None:
    """Serve the fleet's metrics at /metrics, and its workers for Prometheus's service discovery at /discovery."""
    from autotune.db.connection import Connection
    from autotune.monitor import exporter as fleet

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with logs.logged(log_format, "exporter"), Connection(url) as connection:
        fleet.serve(connection, host, port)
