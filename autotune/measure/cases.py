"""The inputs on which a kernel is run, and how far its output may be off."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Case(NamedTuple):
    fill: int = 0
    size: Literal["usual", "least", "most"] = "usual"  # the workload's own values of its variables, or their bounds


USUAL = Case()
MOST_ALLOWANCE = 20


def allowance(default_error: float) -> float:
    """In tolerances. A long sum drifts in the bare kernel itself, so a kernel may differ about as the default does."""
    return min(MOST_ALLOWANCE, max(1, 2 * default_error))
