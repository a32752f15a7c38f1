"""Ways to build a kernel that tinygrad's opts cannot say. docs/recipes.md describes each kind.

A kind is a module here, and a line in KINDS.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Protocol

from tinygrad.codegen.opt.postrange import apply_opts
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from autotune.compiler import inspection, miscompiles, nans, parts
from autotune.compiler.opts import from_native, with_opts
from autotune.compiler.program import Seed
from autotune.compiler.recipes import columns, hoist, rows, split, tiles, transpose
from autotune.compiler.recipes.loops import KernelLoops, Unfit, loops_of
from autotune.compiler.recipes.source import VectorSource
from autotune.types import Bindings, Candidate, Opts, Recipe


class Kind(Protocol):
    @property
    def VERSION(self) -> int:
        """A record whose version differs falls back to its opts. CONTRIBUTING.md says how to avoid raising it."""

    @property
    def HAS_PARTS(self) -> bool: ...

    @property
    def NUMBERS(self) -> Mapping[str, tuple[int, ...]]:
        """Each number's name, and the only values that it may have. The first is its default."""

    @property
    def build(self) -> Callable[..., VectorSource | UOp]:
        """Takes the loops, and the numbers by name. Gives a source, or parts with no opts yet. Raises Unfit."""

    def first_tries(self, loops: KernelLoops) -> Iterator[tuple[dict[str, int], float]]:
        """Numbers to start from, each with its chance of winning."""


KINDS: dict[str, Kind] = {
    "tiles": tiles,
    "rows": rows,
    "columns": columns,
    "split": split,
    "hoist": hoist,
    "transpose": transpose,
}


def build(kernel: UOp, recipe: Recipe, renderer: Renderer, keeps_nans: bool = False) -> UOp:
    """What tinygrad has to compile for this recipe. It may be anyone's data. Raises Unfit, or KeyError for an opt."""
    built = written(kernel, recipe, renderer, keeps_nans)
    asts = [] if isinstance(built, VectorSource) else parts.each(built)
    if len(recipe.parts) != len(asts):
        raise Unfit(f"it names {len(recipe.parts)} parts, and makes {len(asts)}")
    if isinstance(built, VectorSource):
        return built.program(kernel, renderer)
    in_turn = iter(recipe.parts)
    return parts.changed(built, lambda ast: _build_part(ast, next(in_turn), renderer, keeps_nans))


def written(kernel: UOp, recipe: Recipe, renderer: Renderer, keeps_nans: bool = False) -> VectorSource | UOp:
    """What the generator gives: a vector kernel's source, or parts with no opts yet."""
    kind = kind_of(recipe)
    loops = loops_of(with_opts(kernel, None), renderer, keeps_nans and not kind.HAS_PARTS)
    return kind.build(loops, **{name: allowed[0] for name, allowed in kind.NUMBERS.items()} | dict(recipe.numbers))


def parts_of(kernel: UOp, recipe: Recipe, renderer: Renderer) -> list[UOp]:
    """The kernels that a rewrite makes. A vector kernel has none."""
    built = written(kernel, recipe, renderer) if kind_of(recipe).HAS_PARTS else None
    return parts.each(built) if isinstance(built, UOp) else []


def kind_of(recipe: Recipe) -> Kind:
    """Raises Unfit unless this release has the recipe's generator and numbers, and each is in its range."""
    if (kind := KINDS.get(recipe.kind)) is None or recipe.version != kind.VERSION:
        raise Unfit(f"this autotune does not have version {recipe.version} of {recipe.kind[:40]!r}")
    for name, number in recipe.numbers:
        if name not in kind.NUMBERS:
            raise Unfit(f"this autotune's {recipe.kind} has no number {name[:40]!r}")
        if type(number) is not int or number not in kind.NUMBERS[name]:
            raise Unfit(f"its {name} is not one of {kind.NUMBERS[name]}")
    return kind


def seeds(kernel: UOp, renderer: Renderer, bindings: Bindings, is_part: bool = False) -> tuple[Seed, ...]:
    """Where a search of this kernel's recipes starts, the likeliest first. Parts start with tinygrad's own opts."""
    found = []
    for name, kind in KINDS.items():
        if is_part and kind.HAS_PARTS:
            continue
        with contextlib.suppress(Unfit):
            for numbers, chance in kind.first_tries(loops_of(with_opts(kernel, None), renderer, False)):
                recipe = Recipe(name, kind.VERSION).with_numbers(**numbers)
                asts = parts_of(kernel, recipe, renderer)
                recipe = replace(recipe, parts=tuple(Candidate(_default_opts(ast, renderer)) for ast in asts))
                starts = ((inspection.read(a, renderer, bindings), seeds(a, renderer, bindings, True)) for a in asts)
                found.append(Seed(recipe, chance, tuple(kind.NUMBERS.items()), tuple(starts)))
    return tuple(sorted(found, key=lambda seed: -seed.chance))


def _build_part(ast: UOp, part: Candidate, renderer: Renderer, keeps_nans: bool) -> UOp:
    if part.recipe:
        return build(ast, replace(part.recipe, parts=()), renderer, keeps_nans)
    opts = part.opts or ()
    if miscompile := miscompiles.of_ast(ast, opts, renderer):
        raise Unfit(f"a part has {miscompile}")
    return nans.with_opts_keeping_them(ast, opts, renderer) if keeps_nans else with_opts(ast, opts)


def _default_opts(ast: UOp, renderer: Renderer) -> Opts:
    return from_native(apply_opts(inspection.simplified(ast), renderer).arg.applied_opts)
