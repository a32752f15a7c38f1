"""A request to tune a workload."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from autotune.errors import UsageError
from autotune.model.target import Target
from autotune.model.text import digest
from autotune.model.workload import Entry

STRATEGIES = ("guided", "beam", "mcts", "rl", "random")  # each is a module of autotune.tune.search; the default first
MOST_PRIORITY = 1000


@dataclass(frozen=True)
class Search:
    """How a submission wants its kernels searched."""

    strategy: str = "guided"
    beam_width: int = 2
    rollouts: int = 200
    seed: int = 0
    policy: str = ""  # for rl, the digest of its checkpoint; empty for the shipped one
    opts_only: bool = False

    @property
    def tries_recipes(self) -> bool:
        return self.strategy == "guided" and not self.opts_only

    @property
    def key(self) -> str:
        """Searches with the same key try the same candidates, so the work of one counts for the other."""
        if self.tries_recipes:
            return "guided-recipes-2"  # the number goes up with new recipes, so that kernels are searched again
        setting = {"beam": self.beam_width, "mcts": self.rollouts, "rl": self.policy or None}.get(self.strategy)
        return self.strategy if setting is None else f"{self.strategy}-{setting}"


@dataclass(frozen=True)
class Terms:
    """How a workload is to be tuned. The constructor raises UsageError for a bad value."""

    search: Search
    budget_s: float | None = None
    force: bool = False
    priority: int = 1
    checkpoint: bytes = field(default=b"", repr=False)
    retune: bool = False
    insists: bool = False  # as in Submission

    def __post_init__(self) -> None:
        if self.search.strategy not in STRATEGIES:
            raise UsageError(f"unknown strategy {self.search.strategy!r}; choose from {', '.join(STRATEGIES)}")
        for name in ("beam_width", "rollouts"):
            if not isinstance(value := getattr(self.search, name), int) or value < 1:
                raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}")
        if not isinstance(self.search.seed, int) or abs(self.search.seed) >= 1 << 63:
            raise UsageError(f"the seed must be a whole number that fits 64 bits, not {self.search.seed!r}")
        if not isinstance(self.priority, int) or not 1 <= self.priority <= MOST_PRIORITY:
            raise UsageError(f"the priority must be a whole number from 1 to {MOST_PRIORITY}, not {self.priority!r}")
        if self.checkpoint and self.search.strategy != "rl":
            raise UsageError("a checkpoint goes with the strategy rl")


@dataclass(frozen=True)
class Submission:
    FORMAT: ClassVar[int] = 2

    id: str
    name: str
    entries: tuple[Entry, ...]
    device: str | None  # a device kind, or None for every target
    search: Search
    budget_s: float
    patient: bool  # the user chose the budget, so the search goes on after its gains have dried up
    force: bool
    created: float
    refused: tuple[str, ...] = ()
    target: str | None = None  # the key of the only target that may join
    priority: int = 1  # its weight in the fleet's time
    retune: bool = False  # only kernels that lack a record are wanted, and each starts from another target's winner
    origin: Target | None = None  # the target of the machine that submitted it, where that is known
    insists: bool = False  # its kernels are searched even if they are settled, or seem to be at the device's limit

    @cached_property
    def workload_key(self) -> str:
        """A key that is the same for every submission of these kernels."""
        return digest(*sorted(repr((entry.kernel, entry.flags)) for entry in self.entries))

    def selects(self, target: Target) -> bool:
        return self.device in (None, target.device) and self.target in (None, target.key)
