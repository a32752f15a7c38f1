"""A program's kernels, and how it uses them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import ClassVar

from autotune.model.kernel import NO_WEIGHTS, Bindings, Flags, Kernel, WeightBuffers
from autotune.model.target import Target


@dataclass(frozen=True)
class Sighting:
    """One kernel as capture saw it: it ran `calls` times with these variable values."""

    FORMAT: ClassVar[int] = 1

    data: bytes  # empty if the codec refused it
    label: str
    shape: str
    flags: Flags
    calls: int
    values: dict[str, int]
    refusal: str = ""
    weights: WeightBuffers = NO_WEIGHTS
    line: str = ""  # these three are as in Entry
    backward: bool = False
    startup: bool = False


@dataclass(frozen=True)
class Entry:
    """A kernel as one workload uses it: how often, and under which flags and variable values."""

    kernel: str
    calls: int
    label: str
    shape: str
    flags: Flags = ()
    bindings: Bindings = ()
    weights: WeightBuffers = NO_WEIGHTS
    line: str = ""  # where in the user's program it comes from, as in `train.py:31`; empty if that is not known
    backward: bool = False  # whether it computes a gradient of that line
    startup: bool = False  # whether it runs only once, before the program's loop. It is then not searched

    @property
    def iterations(self) -> int:
        """Of its loops, over all its calls: a rough idea of its weight, for as long as it has not been timed."""
        return self.calls * math.prod(int(size) for size in re.findall(r"\d{1,18}", self.shape))

    @property
    def has_reduction(self) -> bool:
        return "/" in self.shape


@dataclass(frozen=True)
class Workload:
    FORMAT: ClassVar[int] = 1

    name: str
    entries: tuple[Entry, ...]
    kernels: tuple[Kernel, ...]
    refused: tuple[str, ...] = ()  # why each kernel that the codec would not take was left out
    tinygrad: tuple[str, ...] = ()  # the folder and the build of the copy that it was captured with
    origin: Target | None = None  # the target that it ran on, if it ran on a real device
