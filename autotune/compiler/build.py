"""Turn a kernel and a candidate into code. The compile pool, the lookup's hook and `replay` all come through here."""

from __future__ import annotations

import hashlib
from dataclasses import replace

from tinygrad.codegen import do_to_program
from tinygrad.helpers import NUM_CPU_THREADS, Context
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.opts import to_native
from autotune.types import Candidate


def build(kernel: UOp, candidate: Candidate) -> UOp:
    """The AST that tinygrad compiles to this candidate, with BEAM off. Raises KeyError for an unknown opt."""
    opts = None if candidate.opts is None else to_native(candidate.opts)
    return kernel.replace(arg=replace(kernel.arg, beam=0, opts_to_apply=opts))


def build_and_compile(kernel: UOp, candidate: Candidate, renderer: Renderer) -> UOp:
    """The compiled program. It bypasses tinygrad's cache of programs, which would keep every candidate for ever."""
    # A THREAD opt is only an outer loop, so a host with fewer cores than it names can run it too.
    threads = [opt.arg for opt in candidate.opts or () if opt.op == "THREAD" and isinstance(opt.arg, int)]
    with Context(NUM_CPU_THREADS=max([NUM_CPU_THREADS.value, *threads])):
        return do_to_program(build(kernel, candidate), renderer)


def code_hash(program: UOp) -> str:
    """A hash of a program's source and launch sizes. Records store it, so its recipe must not change."""
    info = program.arg
    # The name spells out the axes, so equal code under two names must hash the same.
    code = program.src[2].arg.replace(info.function_name, "")
    return hashlib.sha256(f"{code}{info.global_size}{info.local_size}".encode()).hexdigest()[:16]


def launchable(program: UOp) -> UOp:
    """The program without the thousands of nodes that it was rendered from, so that its pickle is small."""
    sink, linear, source, binary = program.src
    params = tuple(node for node in linear.src if node.op is Ops.PARAM)
    return program.replace(src=(sink.replace(src=params), linear.replace(src=params), source, binary))
