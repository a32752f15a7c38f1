"""`autotune exporter`: the fleet's metrics, and its workers as targets for Prometheus's HTTP service discovery."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import json
import logging
import socket
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from autotune.db.connection import Connection
from autotune.errors import AutotuneError
from autotune.fleet import presence
from autotune.fleet.submissions import Submissions
from autotune.monitor import snapshot
from autotune.monitor.metrics import FleetMetrics
from autotune.store import Store

log = logging.getLogger("autotune")


def serve(connection: Connection, host: str, port: int) -> None:
    """Serve until interrupted. If Redis goes away it keeps running, and says so in `autotune_redis_up`."""
    store = Store(connection.redis)
    submissions = Submissions(store)

    def take_snapshot() -> snapshot.Snapshot | None:
        try:
            with connection.explained():
                return snapshot.take(store, submissions)
        except AutotuneError as error:
            log.warning("%s", error)
            return None

    class Handler(MetricsHandler):
        registry = CollectorRegistry()
        registry.register(FleetMetrics(take_snapshot))
        timeout = 30

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/metrics":
                    super().do_GET()
                case "/discovery":
                    self._discover()
                case _:
                    self.send_error(HTTPStatus.NOT_FOUND, "this exporter serves /metrics and /discovery")

        def _discover(self) -> None:
            try:
                with connection.explained():
                    body = json.dumps(_targets(store)).encode()
            except AutotuneError:
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)  # Prometheus then keeps the workers that it knows
                return
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, request: Any, client_address: Any) -> None:
            log.warning("a request failed", exc_info=True)

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise AutotuneError(f"cannot serve metrics on {host}:{port}: {error.strerror or error}") from None
    log.info("serving the metrics of %s on %s:%d", connection.name, host, port)
    with server, contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()


def _targets(store: Store) -> list[dict[str, Any]]:
    # By address, since a restarted worker is listed beside its old self until that one's heartbeat runs out.
    workers = {each.metrics: each for each in presence.workers(store) if each.metrics and _is_reachable(each)}
    return [
        {"targets": [address], "labels": {"host": each.host, "card": each.device, "kind": each.target.device}}
        for address, each in sorted(workers.items())
    ]


def _is_reachable(worker: presence.Presence) -> bool:
    """Another machine's loopback address would lead Prometheus to whatever listens there on its own."""
    if worker.host == socket.gethostname() or not _is_loopback(worker.metrics.rpartition(":")[0].strip("[]")):
        return True
    _warn_of_loopback(worker.host)
    return False


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().partition(".")[0] == "localhost"


@functools.lru_cache(maxsize=1024)  # so that it is said once
def _warn_of_loopback(host: str) -> None:
    log.warning(
        "/discovery leaves out the workers on %s, which serve their metrics on loopback; "
        "start them with --metrics-host set to an address that Prometheus can reach",
        host,
    )
