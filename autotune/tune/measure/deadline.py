"""The moment at which a budget ends. No compile is waited for after it, and no kernel is started."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator

from autotune.errors import AutotuneError


class OutOfTime(AutotuneError):
    """The budget ended in the middle of a step. That says nothing about the kernel or the candidate."""


class Deadline:
    def __init__(self) -> None:
        self._at = math.inf

    @property
    def left_s(self) -> float:
        return self._at - time.monotonic()

    def enforce(self) -> None:
        if self.left_s < 0:
            raise OutOfTime("the budget has ended")

    @contextlib.contextmanager
    def after(self, seconds: float) -> Iterator[None]:
        self._at = time.monotonic() + seconds
        try:
            yield
        finally:
            self._at = math.inf
