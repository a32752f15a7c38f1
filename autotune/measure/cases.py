"""The inputs on which a kernel is run."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Case(NamedTuple):
    fill: int = 0
    size: Literal["usual", "least", "most"] = "usual"  # the workload's own values of its variables, or their bounds


USUAL = Case()
