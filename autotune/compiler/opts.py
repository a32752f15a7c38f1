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


def with_opts(kernel: UOp, opts: Opts | None) -> UOp:
    """The AST that tinygrad compiles with these opts, or with None its own, and with BEAM off."""
    return kernel.replace(arg=replace(kernel.arg, beam=0, opts_to_apply=None if opts is None else to_native(opts)))
