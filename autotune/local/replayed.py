"""What the process that loads a saved JIT tells `autotune replay` of each program."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.model.candidate import Opts, Recipe
from autotune.model.workload import Sighting


@dataclass(frozen=True)
class Listed:
    name: str
    calls: int
    origin: Sighting | None


@dataclass(frozen=True)
class Replayed:
    state: str
    opts: Opts
    recipe: Recipe | None
    before_s: float
    after_s: float
    valid: bool | None
