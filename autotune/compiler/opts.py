"""The only module that knows how tinygrad spells its opts, and that it has THREAD and NOLOCALS.

Stored opts are our own vocabulary, which is tinygrad 0.14's. A tinygrad that renames them is supported by translating
here.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tinygrad.codegen import opt as native
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.helpers import NOLOCALS, NUM_CPU_THREADS, Context
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from autotune.model.candidate import Opt, Opts

FLAG_DEFAULTS = {"NOLOCALS": 0}  # of the settings that decide which opts are legal
# The opts that split an axis, each with the largest amount that it takes.
SPLITS = {"UPCAST": 16, "UNROLL": 32, "LOCAL": 1024, "GROUP": 1024, "GROUPTOP": 1024, "THREAD": 1024}
WITHOUT_A_SIZE = "TC", "NOLOCALS"  # the opts that mean the same for a kernel of any size


def to_native(opts: Opts) -> tuple[native.Opt, ...]:
    """Raises KeyError for an unknown opt."""
    return tuple(native.Opt(native.OptOps[opt.op], opt.axis, opt.arg) for opt in opts)


def from_native(opts: Iterable[native.Opt]) -> Opts:
    return tuple(Opt(opt.op.name, opt.axis, opt.arg) for opt in opts)


def with_opts(kernel: UOp, opts: Opts | None) -> UOp:
    """The AST that tinygrad compiles with these opts, or with None its own, and with BEAM off."""
    return kernel.replace(arg=replace(kernel.arg, beam=0, opts_to_apply=None if opts is None else to_native(opts)))


def apply(state: Scheduler, opt: Opt) -> None:
    """Raises tinygrad's KernelOptError if it is illegal."""
    state.apply_opt(to_native((opt,))[0])


def axis_of(state: Scheduler, opt: Opt) -> UOp:
    """The axis that an opt would act on."""
    return state.rngs[state.real_axis(to_native((opt,))[0].op, opt.axis)]


def is_outer_loop(opt: Opt) -> bool:
    """tinygrad 0.14 runs a THREAD's iterations one after another, so leaving one off changes little."""
    return opt.op == "THREAD"


def room_for(opts: Iterable[Opt]) -> Context:
    """Make these opts legal on a host with fewer cores than their THREAD names."""
    amounts = (opt.arg for opt in opts if is_outer_loop(opt) and isinstance(opt.arg, int))
    return Context(NUM_CPU_THREADS=max(NUM_CPU_THREADS.value, 1, *amounts))


def room_for_any() -> Context:
    return Context(NUM_CPU_THREADS=SPLITS["THREAD"])


def longest_outer_loop(renderer: Renderer) -> int:
    return renderer.global_max[0] if renderer.has_threads and renderer.global_max else 0


def are_locals_barred() -> bool:
    return bool(NOLOCALS)
