"""How a type is stored, where that differs from how it is held in memory. A released field keeps its meaning."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from autotune.types import (
    NO_WEIGHTS,
    POSITIONAL,
    Bindings,
    Candidate,
    Opts,
    Progress,
    Recipe,
    Record,
    Standing,
    Target,
    Verdict,
    Verified,
    WeightBuffers,
    Work,
)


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


@dataclass(frozen=True)
class StoredRecord:
    kernel: str  # db/export_index.py relies on this coming first
    target: Target
    verdict: Verdict
    opts: Opts
    default_s: float
    tuned_s: float
    spread: float = 0.0
    flops: float = 0.0
    label: str = ""
    shape: str = ""
    strategy: str = ""
    host: str = ""
    driver: str = ""
    created: float = 0.0
    check: int = 1
    code: str = ""
    layer: str = ""
    sizes: tuple[int, ...] = ()
    calls: int = 1
    bindings: Bindings = ()
    recipe: Recipe | None = None  # with one, `tuned_s` is its time, and `code` stays that of the opts
    recipe_code: str = ""
    opts_s: float = 0.0  # with a recipe, the time of the opts
    binaries: tuple[str, str] = ("", "")  # the hashes of the verified binaries of the opts and of the recipe
    weights: WeightBuffers = NO_WEIGHTS
    line: str = ""
    backward: bool = False
    work: Work | None = None
    shares: tuple[float, ...] = ()
    threads: int = 1
    generators: str = ""

    @classmethod
    def of(cls, record: Record) -> StoredRecord:
        best, plain = record.candidates[0], record.plain
        twin: dict[str, Any] = (
            {"recipe": record.best.recipe, "recipe_code": best.code, "opts_s": plain.seconds} if best != plain else {}
        )
        twin["binaries"] = plain.binary, best.binary if best != plain else ""
        return cls(opts=record.opts, tuned_s=best.seconds, code=plain.code, **twin, **_shared(record, cls))

    def loaded(self) -> Record:
        candidates = [Verified(Candidate(self.opts), self.opts_s or self.tuned_s, self.code, self.binaries[0])]
        if self.recipe and self.verdict is Verdict.TUNED:
            candidates.insert(0, Verified(Candidate.of(self.recipe), self.tuned_s, self.recipe_code, self.binaries[1]))
        return Record(candidates=tuple(candidates), **_shared(self, Record))


@dataclass(frozen=True)
class StoredProgress:
    started: float
    default: Record | None = None
    failure: str = ""
    trials: int = 0
    leader: float = 1.0
    judged: float = 1.0
    promise: dict[str, float] = field(default_factory=dict)
    searched_s: dict[str, float] = field(default_factory=dict)
    races_lost: int = 0
    holder_checked: float = 0.0
    floor_s: float = 0.0
    carried: bool = False
    recipe_leader: float = 1.0
    recipe_judged: float = 1.0
    at_limit: float = 0.0
    cores: int = 1

    @classmethod
    def of(cls, progress: Progress) -> StoredProgress:
        opts, recipes = progress.standings
        return cls(
            **opts._asdict(), recipe_leader=recipes.leader, recipe_judged=recipes.judged, **_shared(progress, cls)
        )

    def loaded(self) -> Progress:
        standings = Standing(self.leader, self.judged), Standing(self.recipe_leader, self.recipe_judged)
        return Progress(standings=standings, **_shared(self, Progress))


def _shared(value: Any, other: Any) -> dict[str, Any]:
    """The fields that both forms have."""
    return {name: each for name, each in vars(value).items() if name in other.__dataclass_fields__}


FORMS: dict[type, Any] = {Recipe: StoredRecipe, Record: StoredRecord, Progress: StoredProgress}
