"""What a kind of recipe says of itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from autotune.compiler import opts
from autotune.compiler.kernel import groups
from autotune.compiler.recipes.loops import KernelLoops
from autotune.model.candidate import Candidate
from autotune.model.numbers import Number

FirstTries = Iterator[tuple[dict[str, int], float]]  # numbers to start from, each with its chance of winning


@dataclass(frozen=True)
class Kind:
    # `source` is a VectorSource, and `parts` are kernels with no opts yet, which are then searched one by one.
    # A `kernel` is one AST that needs no opts.
    makes: Literal["source", "parts", "kernel"]
    suits: Callable[[Renderer], bool]  # whether it can make code for this device
    numbers: Mapping[str, Number]
    first_tries: Callable[[KernelLoops], FirstTries]
    build: Callable[..., Any]  # takes the loops, and the numbers by name. Raises Unfit
    # Takes the same. Says why values that are each in their list do not go together, on this kernel and device.
    why_illegal: Callable[..., str] = lambda loops, **numbers: ""
    # Whether its first tries were reasoned out, and not timed. A search then makes them all, and looks further.
    is_a_guess: bool = False
    # A part as it has to be for the candidate that builds it. Its axes stay the same.
    for_candidate: Callable[[UOp, Candidate], UOp] = lambda part, candidate: part
    fusion: str = ""  # that of the groups which it builds. With none, it builds single kernels

    def takes(self, kernel: UOp) -> bool:
        return self.fusion == (kernel.arg.name if groups.is_group(kernel) else "")

    def nearest_numbers(self, wanted: Mapping[str, int]) -> dict[str, int]:
        """All of its numbers, each at the allowed value that is nearest to the wanted one, or else at its default."""
        return {name: number.nearest(wanted.get(name)) for name, number in self.numbers.items()}


def every_device(renderer: Renderer) -> bool:
    return True


def has_workgroups(renderer: Renderer) -> bool:
    return renderer.has_local and renderer.has_shared and not opts.are_locals_barred()
