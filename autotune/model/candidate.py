"""The ways to compile a kernel: tinygrad's opts, or a recipe."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

SORTS = OPTS, RECIPES = 0, 1  # of candidates. A record holds the best opts, and the best recipe if that beats them


class Opt(NamedTuple):
    """One of tinygrad's OptOps, by name, with its axis and argument."""

    op: str
    axis: int | None = None
    arg: int | tuple[int, ...] | None = None

    def __str__(self) -> str:
        return self.op if self.axis is None else f"{self.op}({self.axis},{self.arg})".replace(" ", "")


Opts = tuple[Opt, ...]
Numbers = tuple[tuple[str, int], ...]  # each with its name, sorted


@dataclass(frozen=True)
class Recipe:
    """A way to build a kernel that opts cannot say. It is only data: compiler/recipes checks it and makes the code."""

    kind: str
    numbers: Numbers = ()  # one that is left out has its kind's default
    parts: tuple[Candidate, ...] = ()  # for a kind that makes several kernels: opts, or a recipe with no parts itself

    def __post_init__(self) -> None:
        if any(part.recipe and part.recipe.parts for part in self.parts):
            raise ValueError("a recipe's part has parts of its own")

    @classmethod
    def of(cls, kind: str, parts: Iterable[Candidate] = (), **numbers: int) -> Recipe:
        return cls(kind, tuple(sorted(numbers.items())), tuple(parts))

    def with_numbers(self, **numbers: int) -> Recipe:
        return replace(self, numbers=tuple(sorted((dict(self.numbers) | numbers).items())))

    @property
    def has_tasks(self) -> bool:
        """Whether it, or one of its parts, runs on the CPU's threads."""
        return bool(dict(self.numbers).get("grain")) or any(each.recipe.has_tasks for each in self.parts if each.recipe)

    def is_of_a_kind_with(self, other: Recipe | None) -> bool:
        return other is not None and (self.kind, len(self.parts)) == (other.kind, len(other.parts))

    def __str__(self) -> str:
        numbers = ",".join(f"{name}={value}" for name, value in self.numbers)
        return f"{self.kind}({numbers})".removesuffix("()") + "".join(f" [{part}]" for part in self.parts)


@dataclass(frozen=True)
class Candidate:
    """One way to compile a kernel. compiler/codegen/build.py turns it into code."""

    opts: Opts | None  # None leaves the choice to tinygrad
    recipe: Recipe | None = None  # it takes the place of opts

    @classmethod
    def of(cls, recipe: Recipe) -> Candidate:
        return cls((), recipe)

    @property
    def kind(self) -> str:
        return self.recipe.kind if self.recipe else "opts"

    @property
    def sort(self) -> int:
        return RECIPES if self.recipe else OPTS

    def __str__(self) -> str:
        return "tinygrad's default" if self.opts is None else str(self.recipe or show_opts(self.opts))


DEFAULT = Candidate(None)
BARE = Candidate(())  # no opts at all: the reference for the output check


def show_opts(opts: Opts) -> str:
    return " ".join(map(str, opts)) or "none"
