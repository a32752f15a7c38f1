"""Ways to build a kernel that tinygrad's opts cannot say. docs/recipes.md describes each kind.

A kind is a module with a `KIND`, and a line in KINDS.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import halves, miscompiles, nans, parts
from autotune.compiler.kernel import inspection
from autotune.compiler.opts import with_opts
from autotune.compiler.recipes.gpu import workgroups
from autotune.compiler.recipes.kind import Kind
from autotune.compiler.recipes.loops import Unfit, loops_of
from autotune.compiler.recipes.rewrites import hoist, split, transpose, unpack, windows
from autotune.compiler.recipes.sparse import copies, gather, join, overwrite, scan, scatter
from autotune.compiler.recipes.vector import attention, columns, experts, packed, rows, stencil, threaded, tiles, turned
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.model.candidate import Candidate, Recipe
from autotune.model.kernel import Bindings
from autotune.model.program import Seed

KINDS: dict[str, Kind] = {
    "windows": windows.KIND,
    "gather": gather.KIND,
    "overwrite": overwrite.KIND,
    "scatter": scatter.KIND,
    "scan": scan.KIND,
    "join": join.KIND,
    "copies": copies.KIND,
    "tiles": tiles.KIND,
    "rows": rows.KIND,
    "columns": columns.KIND,
    "stencil": stencil.KIND,
    "turned": turned.KIND,
    "packed": packed.KIND,
    "experts": experts.KIND,
    "threaded": threaded.KIND,
    "attention": attention.KIND,
    "workgroups": workgroups.KIND,
    "split": split.KIND,
    "hoist": hoist.KIND,
    "transpose": transpose.KIND,
    "unpack": unpack.KIND,
}


def build(kernel: UOp, recipe: Recipe, renderer: Renderer, keeps_nans: bool = False) -> UOp:
    """What tinygrad has to compile for this recipe. It may be anyone's data. Raises Unfit, or KeyError for an opt."""
    built = written(kernel, recipe, renderer, keeps_nans)
    kind = kind_of(recipe)
    asts = parts.searched(built) if isinstance(built, UOp) and kind.makes == "parts" else []
    if len(recipe.parts) != len(asts):
        raise Unfit(f"it names {len(recipe.parts)} parts, and makes {len(asts)}")
    if isinstance(built, VectorSource):
        return built.program(kernel, renderer)
    if kind.makes == "kernel":
        return built
    in_turn = (_build_part(kind.for_candidate(a, p), p, renderer, keeps_nans) for a, p in zip(asts, recipe.parts))
    return parts.changed(built, lambda part: part if parts.is_repair(part) else next(in_turn))


def written(kernel: UOp, recipe: Recipe, renderer: Renderer, keeps_nans: bool = False) -> VectorSource | UOp:
    """What the generator gives: a vector kernel's source, a GPU's kernel, or parts with no opts yet."""
    if not (kind := kind_of(recipe)).suits(renderer):
        raise Unfit(f"{recipe.kind} is not for this device or renderer")
    if not kind.takes(kernel):
        raise Unfit(f"{recipe.kind} is for {'groups of ' + kind.fusion if kind.fusion else 'single kernels'}")
    numbers = kind.nearest_numbers(dict(recipe.numbers))
    loops = loops_of(with_opts(kernel, None), renderer, keeps_nans and kind.makes != "parts")
    if fault := kind.why_illegal(loops, **numbers):
        raise Unfit(fault)
    return kind.build(loops, **numbers)


def parts_of(kernel: UOp, recipe: Recipe, renderer: Renderer) -> list[UOp]:
    """The kernels that a rewrite makes. A vector kernel has none."""
    built = written(kernel, recipe, renderer) if kind_of(recipe).makes == "parts" else None
    return parts.searched(built) if isinstance(built, UOp) else []


def kind_of(recipe: Recipe) -> Kind:
    if (kind := KINDS.get(recipe.kind)) is None:
        raise Unfit(f"this autotune has no recipe called {recipe.kind[:40]!r}")
    return kind


def seeds(kernel: UOp, renderer: Renderer, bindings: Bindings, is_part: bool = False) -> tuple[Seed, ...]:
    """Where a search of this kernel's recipes starts, the likeliest first. Parts start with tinygrad's own opts."""
    found = []
    for name, kind in KINDS.items():
        if kind.suits(renderer) and kind.takes(kernel) and not (is_part and kind.makes == "parts"):
            with contextlib.suppress(Unfit):
                for numbers, chance in kind.first_tries(loops_of(with_opts(kernel, None), renderer)):
                    found.append(_seed(kernel, Recipe(name).with_numbers(**numbers), chance, renderer, bindings))
    return tuple(sorted(found, key=lambda seed: -seed.chance))


def _seed(kernel: UOp, recipe: Recipe, chance: float, renderer: Renderer, bindings: Bindings) -> Seed:
    kind, asts = kind_of(recipe), parts_of(kernel, recipe, renderer)
    recipe = replace(recipe, parts=tuple(Candidate(inspection.default_opts(ast, renderer)) for ast in asts))
    starts = tuple((inspection.read(ast, renderer, bindings), seeds(ast, renderer, bindings, True)) for ast in asts)
    return Seed(recipe, chance, tuple(kind.numbers.items()), starts, kind.makes == "source", kind.is_a_guess)


def _build_part(ast: UOp, part: Candidate, renderer: Renderer, keeps_nans: bool) -> UOp:
    if part.recipe:
        return build(ast, part.recipe, renderer, keeps_nans)
    opts = part.opts or ()
    if miscompile := miscompiles.of_ast(ast, opts, renderer):
        raise Unfit(f"a part has {miscompile}")
    ast = halves.like_the_default(ast, opts, renderer)
    return nans.with_opts_keeping_them(ast, opts, renderer) if keeps_nans else with_opts(ast, opts)
