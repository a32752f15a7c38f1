"""Turn a kernel and a candidate into code. The compile pool, the lookup's hook and `replay` all come through here."""

from __future__ import annotations

import hashlib

from tinygrad.codegen import do_to_program
from tinygrad.helpers import NUM_CPU_THREADS, Context
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler import parts
from autotune.compiler.opts import with_opts
from autotune.types import Candidate, digest


def build(kernel: UOp, candidate: Candidate, renderer: Renderer) -> UOp:
    """What tinygrad compiles to this candidate: an AST, a program's source, or several parts.

    Raises KeyError for an unknown opt, and ValueError for a recipe that does not fit.
    """
    if candidate.recipe is None:
        return with_opts(kernel, candidate.opts)
    from autotune.compiler import recipes

    return recipes.build(kernel, candidate.recipe, renderer)


def build_and_compile(kernel: UOp, candidate: Candidate, renderer: Renderer) -> UOp:
    """The compiled program. It bypasses tinygrad's cache of programs, which would keep every candidate for ever."""
    # A THREAD opt is only an outer loop, so a host with fewer cores than it names can run it too.
    opts = [opt for part in (candidate.recipe.parts if candidate.recipe else [candidate]) for opt in part.opts or ()]
    threads = [opt.arg for opt in opts if opt.op == "THREAD" and isinstance(opt.arg, int)]
    with Context(NUM_CPU_THREADS=max([NUM_CPU_THREADS.value, *threads])):
        return parts.changed(build(kernel, candidate, renderer), lambda ast: do_to_program(ast, renderer))


def code_hash(program: UOp) -> str:
    """A hash of a program's source and launch sizes. Records store it, so the way it is made must not change."""
    if program.op is Ops.LINEAR:
        return digest(*((code_hash(call.src[0]), [each.arg.slot for each in call.src[1:]]) for call in program.src))
    info = program.arg
    # The name spells out the axes, so equal code under two names must hash the same.
    code = program.src[2].arg.replace(info.function_name, "")
    return hashlib.sha256(f"{code}{info.global_size}{info.local_size}".encode()).hexdigest()[:16]


def launchable(program: UOp) -> UOp:
    """The program without the thousands of nodes that it was rendered from, so that its pickle is small."""
    if program.op is Ops.LINEAR:
        return parts.changed(program, launchable)
    sink, linear, source, binary = program.src
    params = tuple(node for node in linear.src if node.op is Ops.PARAM)
    return program.replace(src=(sink.replace(src=params), linear.replace(src=params), source, binary))
