"""Carry a kernel's opts over to the same layer at another size, with no search."""

from __future__ import annotations

import math
from dataclasses import replace

from tinygrad.codegen.opt import KernelOptError
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import AxisType, UOp

from autotune.compiler.codegen import miscompiles
from autotune.compiler.kernel import inspection
from autotune.compiler.opts import SPLITS, WITHOUT_A_SIZE, apply, axis_of, is_outer_loop, room_for_any
from autotune.model.candidate import Opt, Opts, Recipe

_MOST_SHRINK, _MOST_GROWTH = 2, 1.75
_LEAST_TILE_LEFT = 8


def refit(opts: Opts, theirs: UOp, ours: UOp, renderer: Renderer) -> Opts | None:
    """`opts` are for the kernel `theirs`. Returns None where the same tile does not fit ours with no padding."""
    # Fuzzing has found faults only with padding, and every other opt right at every size: see docs/checks.md.
    unpadded = tuple(opt for opt in opts if opt.op != "PADTO")
    if miscompiles.suspect(unpadded) or any(opt.op not in (*SPLITS, *WITHOUT_A_SIZE, "SWAP") for opt in unpadded):
        return None
    source, fitted = inspection.scheduler(theirs, renderer), inspection.scheduler(ours, renderer)
    if _names(source) != _names(fitted):
        return None
    made: list[Opt] = []
    is_whole = True
    try:
        with room_for_any():
            for opt in opts:
                if opt.op != "PADTO" and (ours_opt := _fit(opt, source, fitted)) is not None:
                    apply(fitted, ours_opt)
                    made.append(ours_opt)
                elif opt.op != "PADTO" and not is_outer_loop(opt):
                    is_whole = False
                apply(source, opt)
    except (KernelOptError, ValueError):
        return None
    # On a CPU, a tile that has lost an axis to a prime size still pays if a vector's worth of it is left.
    return tuple(made) if is_whole or (not renderer.has_local and fitted.upcast_size() >= _LEAST_TILE_LEFT) else None


def refit_recipe(recipe: Recipe, theirs: UOp, ours: UOp, renderer: Renderer) -> Recipe | None:
    """A generator's numbers hold at any size, so only the opts of its parts need fitting. Raises as `build` does."""
    if not recipe.parts:
        return recipe
    from autotune.compiler import recipes

    their_parts, our_parts = (recipes.parts_of(each, recipe, renderer) for each in (theirs, ours))
    fitted = []
    for part, their_ast, our_ast in zip(recipe.parts, their_parts, our_parts, strict=True):
        if (opts := () if part.recipe else refit(part.opts or (), their_ast, our_ast, renderer)) is None:
            return None
        fitted.append(replace(part, opts=opts))
    return replace(recipe, parts=tuple(fitted))


def _fit(opt: Opt, source: Scheduler, fitted: Scheduler) -> Opt | None:
    """The opt that does to `fitted` what this one does to `source`. Positions shift as axes are used up."""
    if opt.op in WITHOUT_A_SIZE:
        return opt
    axis = axis_of(source, opt)
    if axis.arg not in (names := _names(fitted)) or not isinstance(opt.arg, int):
        return None
    position = names.index(axis.arg)
    if opt.op == "SWAP":
        return Opt("SWAP", position, names.index(source.rngs[opt.arg].arg))
    wanted, factor = opt.arg or int(axis.vmax) + 1, fitted.rngs[position].src[0].const_factor()
    # A GPU may refuse to launch a larger tile or workgroup than the one that was tried.
    most = min(SPLITS[opt.op], wanted if fitted.ren.has_local else int(wanted * _MOST_GROWTH))
    amounts = [each for each in range(max(2, wanted // _MOST_SHRINK), most + 1) if factor % each == 0]
    if opt.op == "UNROLL":
        position = fitted.unrollable_dims.index(position)
    elif opt.op in ("GROUP", "GROUPTOP"):
        position = fitted.axes_of(AxisType.REDUCE).index(position)
    return Opt(opt.op, position, min(amounts, key=lambda each: abs(math.log(each / wanted)))) if amounts else None


def _names(state: Scheduler) -> list[tuple]:
    return [axis.arg for axis in state.rngs]
