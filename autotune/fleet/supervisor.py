"""`--device AMD:all`: one worker process for each GPU, started again if it fails."""

from __future__ import annotations

import itertools
import logging
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from autotune.compiler.device.devices import DeviceName
from autotune.system.processes import describe_exit
from autotune.tune.measure.sandbox import DeviceSick, Sandbox

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
_LEAVING_S = 9.5
_UNSUPPORTED = "Unsupported arch"  # tinygrad's words
log = logging.getLogger("autotune")


@dataclass
class _Card:
    name: str
    command: Sequence[str]
    process: subprocess.Popen[bytes] | None = None
    due: float = 0.0  # when its process starts, or last started
    pause_s: float = _FIRST_PAUSE_S


def usable_cards(first: DeviceName) -> list[int]:
    """The indices of the GPUs that tinygrad supports. A driver also lists integrated GPUs, even as its first GPU.

    A GPU that fails for any other reason stays on the list, since it may recover.
    """
    found, count = [], None
    for index in itertools.count():
        if index == count:
            break
        sandbox = Sandbox(replace(first, index=index))
        try:
            count = sandbox.open().cards
        except DeviceSick as error:
            if _UNSUPPORTED in str(error):
                log.warning("left out a GPU: %s", error)
                continue
            if count is None:
                raise
        finally:
            sandbox.close()  # some drivers let only one process open a GPU
        found.append(index)
    return found


def supervise(commands: Mapping[str, Sequence[str]], environment: Mapping[str, str], burst: bool) -> bool:
    """Until signalled. With `burst`, until each has ended once. Returns whether all went well."""
    cards, signals, failed = [_Card(*each) for each in commands.items()], [], False
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        while cards and not signals:
            for card in list(cards):
                if card.process is None and time.monotonic() >= card.due:
                    # In its own group, or Ctrl-C would reach it twice and cut its grace short.
                    card.process = subprocess.Popen(card.command, env=environment, process_group=0)
                elif card.process is not None and (code := card.process.poll()) is not None:
                    if burst:
                        cards.remove(card)
                        failed |= code != 0
                    else:
                        _start_later(card, code)
            time.sleep(0.1)
    finally:
        _stop([card.process for card in cards if card.process])
    return not failed


def _start_later(card: _Card, code: int) -> None:
    if time.monotonic() - card.due > _LONGEST_PAUSE_S:
        card.pause_s = _FIRST_PAUSE_S
    log.error("the worker on %s ended with %s; it starts again in %.0f s", card.name, describe_exit(code), card.pause_s)
    card.process, card.due = None, time.monotonic() + card.pause_s
    card.pause_s = min(2 * card.pause_s, _LONGEST_PAUSE_S)


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    end = time.monotonic() + _LEAVING_S
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(max(0, end - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
