"""A built kernel's parts, and the calls that run them.

A kernel in several parts is a LINEAR of calls. Their arguments are PARAMs: the kernel's own, and scratch. A vector
kernel takes scratch of its own too, as its last buffer. Every function here also takes a kernel that is in one piece.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tinygrad.engine.realize import get_call_arg_uops
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import scratch

_OWN_SCRATCH_SLOT = -1  # all vector kernels ask for this one, so that they share it
REPAIR = "repair"  # the name of a part that a rewrite writes in full. It takes no opts, and a recipe does not list it


def each(built: UOp) -> list[UOp]:
    """Its ASTs or programs, in the order in which they run."""
    return [call.src[0] for call in built.src] if built.op is Ops.LINEAR else [built]


def is_repair(part: UOp) -> bool:
    return bool(part.arg.name == REPAIR)


def searched(built: UOp) -> list[UOp]:
    """The parts that a recipe lists."""
    return [part for part in each(built) if not is_repair(part)]


def changed(built: UOp, change: Callable[[UOp], UOp]) -> UOp:
    if built.op is not Ops.LINEAR:
        return change(built)
    return built.replace(src=tuple(call.replace(src=(change(call.src[0]), *call.src[1:])) for call in built.src))


def with_arguments(built: UOp, buffers: Sequence[UOp]) -> list[tuple[UOp, list[UOp]]]:
    """Each part with its buffers: some of the kernel's own, and PARAMs that stand for scratch."""
    if built.op is Ops.LINEAR:
        return [
            found
            for call in built.src
            for found in with_arguments(
                call.src[0], [each if scratch.is_wanted_by(each) else buffers[each.arg.slot] for each in call.src[1:]]
            )
        ]
    if built.op is Ops.PROGRAM and (own := next(filter(scratch.is_wanted_by, built.src[1].src), None)) is not None:
        return [(built, [*buffers[: own.arg.slot], own.replace(arg=replace(own.arg, slot=_OWN_SCRATCH_SLOT))])]
    return [(built, list(buffers))]


def calls(built: UOp, call: UOp) -> list[UOp]:
    """What takes the place of one call of the kernel. Pass all of a step's calls through `scratch.supplied`."""
    bound = [each for each in call.src[1:] if each.is_bound_var]

    def placed(each: UOp) -> UOp:
        return each.replace(arg=replace(each.arg, device=call.device)) if scratch.is_wanted_by(each) else each

    found = with_arguments(built, get_call_arg_uops(call))
    return [call.replace(src=(part, *map(placed, buffers), *bound)) for part, buffers in found]
