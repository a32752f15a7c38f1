"""The hardware and software that kernels are tuned for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

from autotune.model.kernel import Flags
from autotune.model.text import digest


@dataclass(frozen=True)
class Target:
    """The hardware and software that a timing holds for. It leaves out the device's index, the host and its cores."""

    FORMAT: ClassVar[int] = 1
    REPEATS: ClassVar[bool] = True  # many records hold the same one, so it is decoded once

    device: str
    model: str
    renderer: str
    arch: str
    compiler: str
    tinygrad: str
    flags: Flags = ()
    instructions: str = field(default="", compare=False, repr=False)  # a CPU's extensions, with spaces between them

    @cached_property
    def key(self) -> str:
        return digest(self.device, self.model, self.renderer, self.arch, self.compiler, self.tinygrad, self.flags)

    @cached_property
    def family(self) -> str:
        """A key that targets share if they differ in tinygrad's build alone."""
        return replace(self, tinygrad="").key

    def with_flags(self, flags: Flags) -> Target:
        return self if flags == self.flags else replace(self, flags=flags)

    def unlike(self, others: Iterable[Target]) -> str:
        """The first thing in which the most similar of some other targets differs from this one."""
        return min(map(self._difference, others), key=lambda found: (-found[0], found[1]))[1]

    def unlike_all(self, served: Iterable[Target]) -> str:
        """Why workers of this kind of device make no records for this target. It is "" if one does, or there is none.

        Workers adopt a workload's flags, and records outlive a tinygrad build, so neither counts.
        """
        alike = [
            replace(each, tinygrad=self.tinygrad, flags=self.flags) for each in served if each.device == self.device
        ]
        return self.unlike(alike) if alike and self not in alike else ""

    def _difference(self, theirs: Target) -> tuple[int, str]:
        """How much two targets have in common, and the first thing that they do not."""
        if (self.device, self.model) != (theirs.device, theirs.model):
            hardware = "device" if self.device != theirs.device else "CPU" if self.device == "CPU" else "GPU"
            return 0, f"another {hardware} ({theirs.device} {theirs.model})"
        if self.tinygrad != theirs.tinygrad:
            return 1, f"another tinygrad build ({theirs.tinygrad})"
        if self.compiler != theirs.compiler:
            return 2, f"another compiler ({theirs.compiler}, not {self.compiler})"
        if (self.renderer, self.arch) != (theirs.renderer, theirs.arch):
            return 3, f"another compiler set-up ({theirs.renderer} {theirs.arch})"
        flags = " ".join(f"{name}={value}" for name, value in theirs.flags)
        return 4, f"other codegen flags ({flags or 'the defaults'})"

    def __str__(self) -> str:
        flags = "".join(f", {name}={value}" for name, value in self.flags)
        return f"{self.device} ({self.model}, {self.compiler}, tinygrad {self.tinygrad}{flags})"


@dataclass(frozen=True)
class Peaks:
    """The most that a GPU, or all the cores that a worker uses, were seen to do in a second."""

    FORMAT: ClassVar[int] = 1

    flops: float  # in float32
    memory: float  # bytes read
    caches: tuple[tuple[int, float], ...] = ()  # each level's size and bytes read, smallest first
    cores: int = 1  # a GPU counts as one
    quiet: bool = True  # no other program was seen to take the cores, which would make the rates too low

    def raised_to(self, other: Peaks | None) -> Peaks:
        """A measurement can be too low and hardly too high, so the higher of two is the better."""
        if other is None:
            return self
        theirs = dict(other.caches)
        caches = tuple((size, max(rate, theirs.get(size, 0.0))) for size, rate in self.caches)
        flops, memory = max(self.flops, other.flops), max(self.memory, other.memory)
        return Peaks(flops, memory, caches, self.cores, self.quiet or other.quiet)
