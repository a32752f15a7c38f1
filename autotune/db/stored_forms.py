"""How a type is stored, where that differs from how it is held in memory. A released field keeps its meaning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from autotune.types import POSITIONAL, Candidate, Opts, Recipe


@dataclass(frozen=True)
class StoredPart:
    opts: Opts = ()
    recipe: tuple[str, int, tuple[int, ...]] | None = None  # its kind, version and numbers, as in StoredRecipe
    named: dict[str, int] | None = None

    @classmethod
    def of(cls, part: Candidate) -> StoredPart:
        if (recipe := part.recipe) is None:
            return cls(part.opts or ())
        return cls((), (recipe.kind, recipe.version, recipe.positional), dict(recipe.numbers))

    def loaded(self) -> Candidate:
        if self.recipe is None:
            return Candidate(self.opts)
        return Candidate.of(StoredRecipe(*self.recipe, named=self.named).loaded())


@dataclass(frozen=True)
class StoredRecipe:
    kind: str
    version: int
    numbers: tuple[int, ...] = ()  # by position, which is all that release 0.1.0 reads and writes
    parts: tuple[StoredPart, ...] = ()
    named: dict[str, int] | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> StoredRecipe:
        parts = tuple(map(StoredPart.of, recipe.parts))
        return cls(recipe.kind, recipe.version, recipe.positional, parts, dict(recipe.numbers))

    def loaded(self) -> Recipe:
        named = dict(zip(POSITIONAL.get(self.kind, ()), self.numbers)) if self.named is None else self.named
        numbers = tuple(sorted((str(name), value) for name, value in named.items()))
        return Recipe(self.kind, self.version, numbers, tuple(part.loaded() for part in self.parts))


FORMS: dict[type, Any] = {Recipe: StoredRecipe}
