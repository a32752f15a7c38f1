"""Choose a CPU kernel's recipe by rule, with no search and no timing.

This file decides whether a kernel is worth a recipe, and whether to cut it into parts. vector_rule.py chooses for each
piece. `python -m tests.fuzz.guesses` times the choices beside tinygrad's default.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tinygrad.renderer import Renderer
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import UOp

from autotune.compiler import recipes
from autotune.compiler.codegen import alignment, vector_rule
from autotune.compiler.kernel import groups, inspection
from autotune.compiler.opts import with_opts
from autotune.compiler.recipes.loops import KernelLoops, Unfit, loops_of, volume
from autotune.compiler.recipes.sparse import join, scan, scatter
from autotune.compiler.recipes.vector import threaded
from autotune.model.candidate import Candidate, Recipe

# Roughly what the default takes for an operation, where a plain one takes 1. A term of a reduction waits for the last.
_COSTS = {Ops.STORE: 4, Ops.REDUCE: 12, Ops.EXP2: 60, Ops.LOG2: 60, Ops.SIN: 100, Ops.POW: 120, Ops.THREEFRY: 60}
_LEAST_WORK = 500_000  # about 20 microseconds. Less does not repay a check at the first start
_LEAST_TO_SHARE_OUT = 2 * _LEAST_WORK  # where only the threads gain, of which one may have to be woken
_LEAST_SHARE = 1 / 50  # of a kernel's terms, for a reduction to have a say. The wrong kind can be 50 times slower
_SPARSE = {"scatter": scatter, "scan": scan, "join": join}  # where two fit, the earlier is faster


def guess(kernel: UOp, renderer: Renderer) -> Candidate | None:
    """A recipe that is faster than the default. None where the kernel is too small to gain, or the rule is unsure."""
    with contextlib.suppress(Exception):  # the default is always there
        return by_rule(kernel, renderer)
    return None


def by_rule(kernel: UOp, renderer: Renderer) -> Candidate | None:
    """The same, but a fault in the rule raises."""
    if groups.is_group(kernel):  # kernels are grouped only where that pays
        return next((Candidate.of(seed.recipe) for seed in recipes.seeds(kernel, renderer, ())), None)
    if not alignment.is_no_concern(renderer) or not (loops := _loops_worth_a_recipe(kernel, renderer)):
        return None
    recipe = _without_needless_terms(loops) or _over_windows(loops) or _in_parts(loops) or _in_one_piece(loops)
    return Candidate.of(recipe) if recipe else None


def _loops_worth_a_recipe(kernel: UOp, renderer: Renderer) -> KernelLoops | None:
    """Most kernels are small, and are turned away before the work of simplifying them."""
    if _work(kernel) >= _LEAST_WORK:
        with contextlib.suppress(Unfit):
            loops = loops_of(with_opts(kernel, None), renderer)
            return loops if _work(loops.ast) >= _LEAST_WORK else None
    return None


def _work(ast: UOp) -> int:
    nodes = ast.toposort(lambda node: node.op not in (Ops.INDEX, Ops.RANGE))
    return sum(
        _COSTS.get(node.op, 1) * volume((node.src[0] if node.op is Ops.REDUCE else node).ranges)
        for node in nodes
        if node.op in GroupOp.ALU or node.op in _COSTS
    )


def _in_one_piece(loops: KernelLoops) -> Recipe | None:
    """What is no faster on one thread still gains from the others."""
    if recipe := _sparse(loops) or vector_rule.choose(loops):
        return recipe
    if _work(loops.ast) < _LEAST_TO_SHARE_OUT or not threaded.can_share_out(loops):
        return None
    return Recipe.of("threaded", grain=16)


def _without_needless_terms(loops: KernelLoops) -> Recipe | None:
    """A scatter, a scan or a join that shares its kernel with other reductions gets a part of its own."""
    rewrites = vector_rule.first_tries("gather", loops)
    if not rewrites and (recipe := _sparse(loops)):
        return recipe
    if any(kind.pays(total) for kind in _SPARSE.values() for total in loops.reductions):
        rewrites.append(Recipe("split"))
    return next((recipe for recipe, _ in _with_parts(loops, rewrites)), None)


def _sparse(loops: KernelLoops) -> Recipe | None:
    for kind in (*_SPARSE, "overwrite", "copies"):
        with contextlib.suppress(Unfit):
            if tries := vector_rule.first_tries(kind, loops):
                return tries[0]
    return None


def _over_windows(loops: KernelLoops) -> Recipe | None:
    """It saves work by itself. Of its forms, one that is a tiled product is by far the best."""
    if vector_rule.suits_a_stencil(loops):  # such as a transposed convolution
        return None
    first = None
    for recipe, heaviest in _with_parts(loops, vector_rule.first_tries("windows", loops)):
        if heaviest.kind == "tiles":
            return recipe
        first = first or recipe
    return first


def _in_parts(loops: KernelLoops) -> Recipe | None:
    """These pay only through vector code for the heaviest part. `transpose` never does, since `tiles` packs."""
    terms = {total: volume(total.src[0].ranges) for total in loops.reductions}
    heavy = [total for total, count in terms.items() if count >= _LEAST_SHARE * max(terms.values())]
    ways, rewrites = {vector_rule.way_of(loops, total) for total in heavy}, []
    if len(ways) > 1 or (len(terms) > 1 and not set(heavy) <= set(loops.sums)):
        rewrites.append(Recipe("split"))
    if not any(way and way.packs for way in ways):
        rewrites += vector_rule.first_tries("hoist", loops)
    plain = ("opts", "threaded") if terms else ()  # with no reduction, `hoist` saves work by itself
    paying = (recipe for recipe, heaviest in _with_parts(loops, rewrites) if heaviest.kind not in plain)
    return next(paying, None)


def _with_parts(loops: KernelLoops, rewrites: Iterable[Recipe]) -> Iterator[tuple[Recipe, Candidate]]:
    """Each that can be built, with a guess for every part. Also gives the guess for its heaviest part."""
    for rewrite in rewrites:
        with contextlib.suppress(Unfit):
            asts = recipes.parts_of(loops.kernel, rewrite, loops.renderer)
            parts = {ast: _for_a_part(ast, loops.renderer) for ast in asts}
            yield replace(rewrite, parts=tuple(parts[ast] for ast in asts)), parts[max(asts, key=_work)]


def _for_a_part(ast: UOp, renderer: Renderer) -> Candidate:
    if (loops := _loops_worth_a_recipe(ast, renderer)) and (recipe := _in_one_piece(loops)):
        return Candidate.of(recipe)
    return Candidate(inspection.default_opts(ast, renderer))
