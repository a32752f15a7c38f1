"""Choose a CPU kernel's recipe by rule, with no search and no timing."""

from __future__ import annotations

from dataclasses import replace

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from autotune.compiler import recipes
from autotune.compiler.codegen import alignment
from autotune.compiler.kernel import inspection
from autotune.model.candidate import Candidate

_LEAST_FLOPS = 200_000


def guess(kernel: UOp, renderer: Renderer) -> Candidate | None:
    """A recipe that is faster than the default. None where the kernel is too small to gain, or the rule is unsure."""
    if not alignment.is_no_concern(renderer) or inspection.read(kernel, renderer, ()).flops < _LEAST_FLOPS:
        return None
    if not (seeds := recipes.seeds(kernel, renderer, ())):
        return None
    starts = zip(seeds[0].recipe.parts, seeds[0].parts)
    parts = (Candidate.of(its[0].recipe) if its else part for part, (_, its) in starts)
    return Candidate.of(replace(seeds[0].recipe, parts=tuple(parts)))
