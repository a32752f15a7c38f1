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
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler import inspection, miscompiles, parts
from autotune.compiler.opts import from_native, with_opts
from autotune.compiler.program import Seed
from autotune.compiler.recipes import columns, hoist, rows, split, tiles, transpose
from autotune.compiler.recipes.loops import KernelLoops, Unfit, loops_of
from autotune.types import Bindings, Opts, Part, Recipe


class Kind(Protocol):
    @property
    def VERSION(self) -> int:
        """It goes up whenever the same numbers come to mean other code."""

    @property
    def HAS_PARTS(self) -> bool: ...

    @property
    def NUMBERS(self) -> Mapping[str, tuple[int, ...]]:
        """Each number's name, and the only values that it may have."""

    @property
    def build(self) -> Callable[..., UOp]:
        """Takes the loops, then the numbers. Gives a program's source, or parts with no opts yet. Raises Unfit."""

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


def build(kernel: UOp, recipe: Recipe, renderer: Renderer) -> UOp:
    """What tinygrad has to compile for this recipe. It may be anyone's data. Raises Unfit, or KeyError for an opt."""
    built = without_opts(kernel, recipe, renderer)
    asts = parts.each(built) if built.op is Ops.LINEAR else []
    if len(recipe.parts) != len(asts):
        raise Unfit(f"it names {len(recipe.parts)} parts, and makes {len(asts)}")
    in_turn = iter(recipe.parts)
    return parts.changed(built, lambda ast: _build_part(ast, next(in_turn), renderer)) if asts else built


def without_opts(kernel: UOp, recipe: Recipe, renderer: Renderer) -> UOp:
    return kind_of(recipe).build(loops_of(with_opts(kernel, None), renderer), *recipe.numbers)


def kind_of(recipe: Recipe) -> Kind:
    """Raises Unfit unless this release has the recipe's generator, and each number is in its range."""
    if (kind := KINDS.get(recipe.kind)) is None or recipe.version != kind.VERSION:
        raise Unfit(f"this autotune does not have version {recipe.version} of {recipe.kind[:40]!r}")
    if len(recipe.numbers) != len(kind.NUMBERS):
        raise Unfit(f"{recipe.kind} takes {len(kind.NUMBERS)} numbers")
    for number, (name, allowed) in zip(recipe.numbers, kind.NUMBERS.items()):
        if type(number) is not int or number not in allowed:
            raise Unfit(f"its {name} is not one of {allowed}")
    return kind


def seeds(kernel: UOp, renderer: Renderer, bindings: Bindings, is_part: bool = False) -> tuple[Seed, ...]:
    """Where a search of this kernel's recipes starts, the likeliest first. Parts start with tinygrad's own opts."""
    found = []
    for name, kind in KINDS.items():
        if is_part and kind.HAS_PARTS:
            continue
        with contextlib.suppress(Unfit):
            for numbers, chance in kind.first_tries(loops_of(with_opts(kernel, None), renderer)):
                recipe = Recipe(name, kind.VERSION, tuple(numbers[each] for each in kind.NUMBERS))
                asts = parts.each(without_opts(kernel, recipe, renderer)) if kind.HAS_PARTS else []
                recipe = replace(recipe, parts=tuple(Part(_default_opts(ast, renderer)) for ast in asts))
                starts = ((inspection.read(a, renderer, bindings), seeds(a, renderer, bindings, True)) for a in asts)
                found.append(Seed(recipe, chance, tuple(kind.NUMBERS.values()), tuple(starts)))
    return tuple(sorted(found, key=lambda seed: -seed.chance))


def _build_part(ast: UOp, part: Part, renderer: Renderer) -> UOp:
    if recipe := part.candidate.recipe:
        return build(ast, recipe, renderer)
    if miscompile := miscompiles.of_ast(ast, part.opts, renderer):
        raise Unfit(f"a part has {miscompile}")
    return with_opts(ast, part.opts)


def _default_opts(ast: UOp, renderer: Renderer) -> Opts:
    return from_native(apply_opts(inspection.simplified(ast), renderer).arg.applied_opts)
