"""A kernel that is built as several, with scratch buffers between them.

It is a LINEAR of calls. Their arguments are PARAMs: the kernel's own, and those that are named as scratch. Every
function here also takes a kernel that is in one piece.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from tinygrad.engine.realize import get_call_arg_uops
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.buffer_numbers import far_number

SCRATCH = "scratch"
_in_use: weakref.WeakValueDictionary[tuple[object, ...], UOp] = weakref.WeakValueDictionary()


def each(built: UOp) -> list[UOp]:
    """Its ASTs or programs, in the order in which they run."""
    return [call.src[0] for call in built.src] if built.op is Ops.LINEAR else [built]


def changed(built: UOp, change: Callable[[UOp], UOp]) -> UOp:
    if built.op is not Ops.LINEAR:
        return change(built)
    return built.replace(src=tuple(call.replace(src=(change(call.src[0]), *call.src[1:])) for call in built.src))


def calls(built: UOp, call: UOp) -> list[UOp]:
    """What takes the place of one call of the kernel."""
    if built.op is not Ops.LINEAR:
        return [call.replace(src=(built, *call.src[1:]))]
    buffers, bound = get_call_arg_uops(call), [each for each in call.src[1:] if each.is_bound_var]

    def argument(param: UOp) -> UOp:
        return _scratch(call.device, param) if param.arg.name == SCRATCH else buffers[param.arg.slot]

    return [call.replace(src=(part.src[0], *map(argument, part.src[1:]), *bound)) for part in built.src]


def _scratch(device: str | tuple[str, ...], param: UOp) -> UOp:
    """Kernels run one after another, so they can share. A buffer lives for as long as a TinyJit or a step uses it."""
    size = 1 << (param.max_numel() - 1).bit_length()
    key = device, param.dtype, size, param.arg.slot
    if (buffer := _in_use.get(key)) is None:
        buffer = _in_use[key] = UOp.new_buffer(device, size, param.dtype, far_number())
    return buffer
