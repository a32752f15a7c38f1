"""A program's kernels, and how it uses them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import ClassVar

from autotune.model.kernel import NO_WEIGHTS, Bindings, Flags, Kernel, WeightBuffers
from autotune.model.target import Target


@dataclass(frozen=True)
class MemberSighting:
    """What a group's sighting does not already say of one of its members."""

    data: bytes
    label: str
    shape: str
    variables: tuple[str, ...]
    weight_slots: tuple[int, ...]
    line: str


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
    members: tuple[MemberSighting, ...] = ()  # of a group

    def ungrouped(self) -> list[Sighting]:
        """A group's members, or else the kernel itself."""

        def of(member: MemberSighting) -> Sighting:
            values = {name: value for name, value in self.values.items() if name in member.variables}
            named = replace(self, data=member.data, label=member.label, shape=member.shape, line=member.line)
            return replace(named, values=values, weights=self.weights._replace(slots=member.weight_slots), members=())

        return list(map(of, self.members)) or [self]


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
    grouped: tuple[Entry, ...] = ()  # the entries with each group in the place of its members. Empty if it has no group

    def for_tuning(self, takes_groups: bool) -> Workload:
        """With its groups, or with their members, and only the kernels that those entries name."""
        if not self.grouped:
            return self
        entries = self.grouped if takes_groups else self.entries
        named = {entry.kernel for entry in entries}
        kernels = tuple(kernel for kernel in self.kernels if kernel.key in named)
        return replace(self, entries=entries, kernels=kernels, grouped=())
