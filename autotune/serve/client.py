"""The hook inside a program under `autotune run`. Its parent talks to Redis, so this process never loads redis-py."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

from autotune.db import wire
from autotune.errors import FormatError
from autotune.model.target import Target
from autotune.model.workload import Workload
from autotune.serve.offers import Answer, Question, Reply, Runs
from autotune.system import relay

# The parent keeps its own limits, the longest for an embedded Redis that is loading. This is for a frozen parent.
_FIRST_REPLY_S, _REPLY_S = 70.0, 5.0
_LONGEST_PAUSE_S = 600.0


class Client:
    def __init__(self, address: str) -> None:
        self.address, self._limit_s = address, _FIRST_REPLY_S
        self._silent_until, self._pause_s = 0.0, _REPLY_S

    def offers(self, question: Question) -> Sequence[Answer]:
        """There are none if the parent does not answer, so the kernels keep what they have."""
        reply = self._ask("offers", wire.pack(question))
        self._limit_s = _REPLY_S
        return wire.unpack(Reply, reply).answers if reply else ()

    def report(self, runs: Sequence[Runs], wait: bool) -> None:
        self._ask("report", runs, wait=wait)

    def failed(self, problem: str, kernel: str = "") -> None:
        self._ask("problem", problem, kernel, wait=False)

    def say(self, news: str) -> None:
        self._ask("say", news, wait=False)

    def add_file(self, path: str) -> bool:
        """Have the parent read it. Returns False if it cannot, and raises FormatError for a bad file."""
        if os.path.exists(path) and not os.path.isfile(path):
            return False  # a pipe may be open in this process alone
        if problem := self._ask("add_file", os.path.realpath(path).encode(errors="surrogateescape")):
            raise FormatError(problem.decode())
        return problem is not None

    def close(self) -> None:
        """No connection stays open."""

    def submit(self, target: Target, workload: Workload) -> bool:
        return bool(self._ask("submit", wire.pack(target), wire.pack(workload)))

    def stats(self) -> dict[str, Any] | None:
        return self._ask("stats")

    def _ask(self, *request: object, wait: bool = True) -> Any:
        if time.monotonic() < self._silent_until:
            return None
        try:
            return relay.ask(self.address, request, self._limit_s, wait)
        except (OSError, ValueError):  # `autotune run` is frozen, or has ended and this process outlives it
            self._pause_s = min(4 * self._pause_s, _LONGEST_PAUSE_S)
            self._silent_until = time.monotonic() + self._pause_s
            return None
