"""Opts that tinygrad accepts and compiles to wrong code. Importing this loads no tinygrad."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autotune.compiler import version
from autotune.errors import FormatError
from autotune.model.candidate import Candidate, Opts
from autotune.model.kernel import Kernel
from autotune.model.target import Target
from autotune.model.trial import Outcome, Trial

if TYPE_CHECKING:
    from tinygrad.renderer import Renderer
    from tinygrad.uop.ops import UOp


def suspect(opts: Opts) -> bool:
    """Whether these opts pad an axis. Only such opts can miscompile, so for the rest `find` need not load tinygrad."""
    return any(
        opt.op == "PADTO" or (opt.op == "TC" and isinstance(opt.arg, tuple) and 2 in opt.arg[1:2]) for opt in opts
    )


def find(kernel: Kernel, opts: Opts, target: Target) -> str:
    """Why these opts are known to miscompile this kernel, or "". It opens no device. Raises FormatError."""
    if not suspect(opts):
        return ""
    version.require_supported()
    from autotune.compiler.kernel import codec, flags

    with flags.applied(target.flags):
        return of_ast(codec.decode(kernel, target.device), opts, _stand_in(target))


def of_ast(ast: UOp, opts: Opts, renderer: Renderer) -> str:
    if not suspect(opts):
        return ""
    from autotune.compiler.kernel import inspection, padding

    return padding.fault(inspection.scheduler(ast, renderer), opts)


def _stand_in(target: Target) -> Renderer:
    """Enough of the target's renderer to apply opts as it would. A real one needs the target's compiler."""
    from tinygrad.codegen.opt import tc
    from tinygrad.helpers import Target as NativeTarget
    from tinygrad.renderer import Renderer

    renderer = Renderer(NativeTarget(target.device))
    renderer.has_local = target.device not in ("CPU", "DSP")
    renderer.has_threads = not renderer.has_local
    renderer.shared_max, renderer.global_max = 1 << 30, (1 << 30,) * 3
    if target.arch.startswith("sm_"):
        renderer.tensor_cores = tc.get_cuda(target.arch)
    elif target.arch.startswith("gfx"):
        renderer.tensor_cores = tc.get_amd(target.arch)
    elif "METAL" in (target.device, target.arch):
        renderer.tensor_cores = tc.metal
    return renderer


def known_failure(kernel: Kernel, candidate: Candidate, target: Target) -> Trial | None:
    """A known miscompile as a failed trial, which is how the store and the search take it. It opens no device."""
    try:
        reason = find(kernel, candidate.opts or (), target)
    except FormatError:
        return None  # nothing is known of an unreadable kernel. The lookup asks again, with the program's own
    return Trial.of(candidate, Outcome.WRONG, detail=reason) if reason else None
