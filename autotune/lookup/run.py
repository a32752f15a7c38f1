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
from autotune.lookup import RELAY_VARIABLE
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


def run(command: Sequence[str], url: str | None) -> Ending:
    """Raises OSError if the command cannot be started."""
    url = settings.redis_url(url)
    ready = threading.Event()

    def answer(request: list[Any]) -> Any:
        ready.wait()
        return _answer(resolver, *request)

    with Relay(RELAY_VARIABLE, answer) as relay:
        process = subprocess.Popen(command, env=relay.environment(), close_fds=False)
        for number in (*_FORWARDED, *_FROM_THE_TERMINAL):
            signal.signal(number, lambda number, _: _pass_on(process, number))
        # The rest loads while the command starts, so that it costs the command no time.
        from autotune.lookup.resolver import Resolver

        resolver = Resolver(url)
        ready.set()
        code = process.wait()
    resolver.close()
    misses = resolver.misses
    stats = {"hits": resolver.hits, "misses": misses.total(), "errors": len(resolver.problems), "causes": dict(misses)}
    return Ending(code if code >= 0 else 128 - code, resolver.summary(), stats)


def _answer(resolver: Resolver, method: str, packed: bytes | None, *args: Any) -> Any:
    from autotune import wire
    from autotune.types import Target

    target = wire.unpack(Target, packed) if packed else None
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
