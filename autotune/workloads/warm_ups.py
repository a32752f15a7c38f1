"""Follow a program's TinyJits. A first call often runs other kernels than the later ones, so a capture waits."""

from __future__ import annotations

import time

LONGEST_WAIT_S = 300.0  # past the time that the user asked for
_LONGEST_REST_S = 10.0  # a JIT that has not been called again by then may never be


class WarmUps:
    def __init__(self) -> None:
        self._last_active: dict[str, float] = {}  # of each that has begun, and has not captured. Infinite in a call

    def note(self, jit: str, state: str) -> None:
        if state == "done":
            self._last_active.pop(jit, None)
        else:
            self._last_active[jit] = time.monotonic() if state == "resting" else float("inf")

    @property
    def unfinished(self) -> int:
        return len(self._last_active)

    @property
    def is_worth_a_wait(self) -> bool:
        return any(time.monotonic() - each < _LONGEST_REST_S for each in list(self._last_active.values()))
