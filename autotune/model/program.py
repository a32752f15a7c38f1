"""What passes between a worker and its child processes. Plain data, so the worker never loads tinygrad."""

from __future__ import annotations

from dataclasses import dataclass, field

from autotune.model.candidate import Candidate, Opts, Recipe
from autotune.model.kernel import NO_WEIGHTS, Bindings, Flags, Kernel, WeightBuffers
from autotune.model.numbers import Number
from autotune.model.structure import KernelStructure
from autotune.model.target import Target
from autotune.model.workload import Entry


@dataclass(frozen=True)
class KernelInstance:
    """A kernel, set up as its workload runs it."""

    kernel: Kernel
    flags: Flags = ()
    bindings: Bindings = ()
    weights: WeightBuffers = NO_WEIGHTS

    @classmethod
    def of(cls, kernel: Kernel, entry: Entry) -> KernelInstance:
        return cls(kernel, entry.flags, entry.bindings, entry.weights)


@dataclass(frozen=True)
class Program:
    """A compiled candidate, ready for the sandbox to launch."""

    opts: Opts
    code: str  # a hash of its source and launch sizes
    name: str
    compile_s: float
    source: str = field(repr=False)
    payload: bytes = field(repr=False)
    miscompile: str = ""  # why these opts are known to give wrong code, if they are
    recipe: Recipe | None = None
    is_as_served: bool = True  # False for a cubin, where users' programs load PTX
    binary: str = ""  # a hash of that code, and of what the compiler made of it

    @property
    def has_tasks(self) -> bool:
        return self.recipe is not None and self.recipe.has_tasks

    @property
    def key(self) -> tuple[str, bool]:
        """Tells apart programs that may run differently."""
        return self.code, self.is_as_served

    @property
    def candidate(self) -> Candidate:
        """The candidate that gives this program. For the default, it spells out the opts that tinygrad chose."""
        return Candidate(self.opts, self.recipe)


@dataclass(frozen=True)
class Seed:
    """A recipe for a search to start from."""

    recipe: Recipe
    chance: float  # of winning, roughly
    numbers: tuple[tuple[str, Number], ...]  # all that its kind has, by name
    parts: tuple[tuple[KernelStructure, tuple[Seed, ...]], ...] = ()  # what the search of each part starts from
    packs: bool = False  # whether it lays its operands out by itself, which leaves a rewrite little to gain
    is_a_guess: bool = False  # whether other numbers may well be much faster

    def values_of(self, recipe: Recipe) -> tuple[int, ...]:
        """What each of the numbers is in a recipe of this kind."""
        given = dict(recipe.numbers)
        return tuple(number.nearest(given.get(name)) for name, number in self.numbers)

    def leads_to(self, recipe: Recipe) -> bool:
        """Whether the recipe is this one, or differs only in numbers that a search may change."""
        if self.parts or not self.recipe.is_of_a_kind_with(recipe):
            return recipe == self.recipe
        pairs = zip(self.numbers, self.values_of(self.recipe), self.values_of(recipe))
        return all(ours == theirs for (_, number), ours, theirs in pairs if number.settled)


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    target: Target
    driver: str
    on_host_cores: bool
    renderer: bytes = field(repr=False)
    cards: int = 1  # how many of its kind this machine has
    card: str = ""  # its name with every GPU visible, as in `AMD:2` for `KFD:2+AMD`
    threads: int = 1  # that a kernel with tasks runs on
