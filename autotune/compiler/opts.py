"""Our opts to and from tinygrad's."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tinygrad.codegen import opt as native
from tinygrad.uop.ops import UOp

from autotune.types import Opt, Opts


def to_native(opts: Opts) -> tuple[native.Opt, ...]:
    return tuple(native.Opt(native.OptOps[opt.op], opt.axis, opt.arg) for opt in opts)


def from_native(opts: Iterable[native.Opt]) -> Opts:
    return tuple(Opt(opt.op.name, opt.axis, opt.arg) for opt in opts)


def with_opts(ast: UOp, opts: Opts | None) -> UOp:
    """The kernel pinned to these opts, with BEAM off. None is tinygrad's heuristic; `()` is no opts at all."""
    return ast.replace(arg=replace(ast.arg, beam=0, opts_to_apply=None if opts is None else to_native(opts)))


def threads_needed(opts: Opts | None) -> int:
    """The NUM_CPU_THREADS under which these opts are legal. THREAD is only an outer loop, so any host can run it."""
    return max((opt.arg for opt in opts or () if opt.op == "THREAD" and isinstance(opt.arg, int)), default=1)
