"""`autotune run`: start a command, answer its lookups, and pass on its signals and its exit code."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autotune import settings
from autotune.lookup import MISSES_VARIABLE, RELAY_VARIABLE
from autotune.relay import Relay

if TYPE_CHECKING:
    from autotune.lookup.resolver import Resolver

_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT)


@dataclass(frozen=True)
class Ending:
    code: int
    summary: str
    stats: dict[str, Any]


def run(command: Sequence[str], url: str | None, file: str | None = None, submit_misses: bool = False) -> Ending:
    """Raises OSError if the command cannot be started."""
    # A file that was named and is bad must stop it before the command starts. A Redis that is away must not.
    resolver = _resolver(url, file, submit_misses) if file is not None else None
    url = None if resolver else settings.redis_url(url)
    ready = threading.Event()

    def answer(request: list[Any]) -> Any:
        ready.wait()
        return resolver and _answer(resolver, *request)

    with Relay(RELAY_VARIABLE, answer) as relay:
        environment = relay.environment() | ({MISSES_VARIABLE: "1"} if submit_misses else {})
        process = subprocess.Popen(command, env=environment, close_fds=False)
        for number in (*_FORWARDED, *_FROM_THE_TERMINAL):
            signal.signal(number, lambda number, _: _pass_on(process, number))
        # The rest loads while the command starts, so that it costs the command no time.
        resolver = resolver or _resolver(url, None, submit_misses)
        ready.set()
        code = process.wait()
    resolver.close()
    misses = resolver.misses
    stats = {"hits": resolver.hits, "misses": misses.total(), "errors": len(resolver.problems), "causes": dict(misses)}
    return Ending(code if code >= 0 else 128 - code, resolver.summary(), stats)


def _resolver(url: str | None, file: str | None, submit_misses: bool) -> Resolver:
    from autotune.lookup.resolver import Resolver

    return Resolver(url, file, submit_misses)


def _answer(resolver: Resolver, method: str, packed: bytes | None, *args: Any) -> Any:
    from autotune import wire
    from autotune.types import Target, Workload

    target = wire.unpack(Target, packed) if packed else None
    if method == "submit" and target:
        return resolver.submit(target, wire.unpack(Workload, *args))
    return resolver.find(target, *args) if method == "find" and target else resolver.failed(target, *args)


def _pass_on(process: subprocess.Popen[bytes], number: int) -> None:
    """The terminal sends Ctrl-C to the command itself, and a second one would cut its clean-up short."""
    if number not in _FROM_THE_TERMINAL or not _in_foreground():
        process.send_signal(number)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
