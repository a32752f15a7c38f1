"""Turn a kernel and a candidate into code. The compile pool, the lookup's hook and `replay` all come through here."""

from __future__ import annotations

import copy
import functools

from tinygrad.codegen import do_to_program
from tinygrad.device import Compiler
from tinygrad.helpers import Context
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import alignment, halves, members, nans, parts
from autotune.compiler.kernel import groups
from autotune.compiler.opts import room_for, with_opts
from autotune.model.candidate import DEFAULT, Candidate


def build(kernel: UOp, candidate: Candidate, renderer: Renderer) -> UOp:
    """What tinygrad compiles to this candidate: an AST, a program's source, or several parts.

    Raises KeyError for an unknown opt, and ValueError for a recipe that does not fit.
    """
    keeps_nans = candidate != DEFAULT and nans.default_keeps_them(kernel, renderer)
    if candidate.recipe:
        from autotune.compiler import recipes

        return recipes.build(kernel, candidate.recipe, renderer, keeps_nans)
    if groups.is_group(kernel):
        if candidate.opts:
            raise ValueError("a group takes no opts")
        return members.one_by_one(kernel)
    kernel = halves.like_the_default(kernel, candidate.opts, renderer)
    if keeps_nans:
        return nans.with_opts_keeping_them(kernel, candidate.opts or (), renderer)
    return with_opts(kernel, candidate.opts)


def build_and_compile(kernel: UOp, candidate: Candidate, renderer: Renderer) -> UOp:
    """The compiled program. It bypasses tinygrad's cache of programs, which would keep every candidate for ever."""
    with room_for_candidate(candidate):
        return parts.changed(build(kernel, candidate, renderer), lambda part: compile_part(part, candidate, renderer))


def compile_part(part: UOp, candidate: Candidate, renderer: Renderer) -> UOp:
    """One part of what `build` made of this candidate."""
    with room_for_candidate(candidate):
        if candidate != DEFAULT and alignment.is_no_concern(renderer):
            part = alignment.for_any_address(_rendered(part, renderer), renderer)
        return do_to_program(part, renderer)


def build_and_render(kernel: UOp, candidate: Candidate, renderer: Renderer) -> UOp:
    """The program with its source. Nothing is compiled."""
    with room_for_candidate(candidate):
        return parts.changed(build(kernel, candidate, renderer), lambda ast: _rendered(ast, renderer))


def room_for_candidate(candidate: Candidate) -> Context:
    return room_for(
        opt for part in (candidate.recipe.parts if candidate.recipe else [candidate]) for opt in part.opts or ()
    )


def _rendered(ast: UOp, renderer: Renderer) -> UOp:
    """A program with its source, and no binary yet."""
    program = do_to_program(ast, _without_a_compiler(renderer))
    return program.replace(src=program.src[:3])


@functools.lru_cache(maxsize=8)
def _without_a_compiler(renderer: Renderer) -> Renderer:
    ours = copy.copy(renderer)
    ours.compiler = Compiler()
    return ours


def launchable(program: UOp) -> UOp:
    """The program without the thousands of nodes that it was rendered from, so that its pickle is small."""
    if program.op is Ops.LINEAR:
        return parts.changed(program, launchable)
    sink, linear, source, binary = program.src
    params = tuple(node for node in linear.src if node.op is Ops.PARAM)
    return program.replace(src=(sink.replace(src=params), linear.replace(src=params), source, binary))


def compiles_to_ptx(renderer: Renderer) -> bool:
    """Whether NVRTC stops at PTX, and leaves the rest to the driver."""
    return type(renderer.compiler).__name__ == "NVRTCCompiler" and getattr(renderer.compiler, "ptx", False)
