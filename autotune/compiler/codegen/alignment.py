"""Views that start at any byte. A slice or `from_blob` has the same kernel as an aligned buffer, and the same record.

Opts load whole vectors where the default may load single numbers. In tinygrad's C for the CPU, those loads are compiled
to work at any address, which costs nothing. Everywhere else, a call with such a view runs the default.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from tinygrad import Device
from tinygrad.codegen import do_to_program
from tinygrad.device import MultiBuffer
from tinygrad.engine.realize import get_call_arg_uops
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

ANY_ADDRESS = "#define aligned(bytes) aligned(1)\n"  # goes before tinygrad's source, whose vector types say `aligned`
_ASSUMED_BYTES = 32  # by tinygrad's LLVM code for the CPU
_ASSUMED_BYTES_ON_A_CARD = 16


def is_no_concern(renderer: Renderer) -> bool:
    return type(renderer) is ClangRenderer


@functools.cache
def matters_on(device: str) -> bool:
    return not is_no_concern(Device[device].renderer)


def for_any_address(program: UOp, renderer: Renderer) -> UOp:
    """Compile a lowered program again, if it needs that."""
    sink, linear, source = program.src[:3]
    if is_no_concern(renderer) and source.arg.startswith("typedef") and "aligned(" in source.arg:
        return do_to_program(
            program.replace(src=(sink, linear, source.replace(arg=ANY_ADDRESS + source.arg))), renderer
        )
    return program


def misaligned_inputs(inputs: Iterable[UOp]) -> dict[int, int]:
    """By slot, how far each of a TinyJit's inputs is off, if it is."""
    return {slot: off for slot, each in enumerate(inputs) if (off := _offset(each, {}) % _assumed(each))}


def has_misaligned_view(call: UOp, inputs: Mapping[int, int]) -> bool:
    """`inputs` is from `misaligned_inputs`."""
    return any(_offset(each, inputs) % _assumed(each) for each in get_call_arg_uops(call))


def _assumed(argument: UOp) -> int:
    return _ASSUMED_BYTES if str(argument.device).startswith("CPU") else _ASSUMED_BYTES_ON_A_CARD


def _offset(argument: UOp, inputs: Mapping[int, int]) -> int:
    """Its address, less that of an aligned buffer. For one on several devices, a misaligned one's if there is any."""
    if argument.op is Ops.PARAM:
        return inputs.get(argument.arg.slot, 0)
    if argument.op is Ops.BUFFER:
        buffer = argument.buffer
        each = buffer.bufs if isinstance(buffer, MultiBuffer) else [buffer]
        offsets = [one.offset + (getattr(one.base.options, "external_ptr", None) or 0) for one in each]
    elif argument.op is Ops.MSTACK:
        offsets = [_offset(source, inputs) for source in argument.src]
    else:
        start = int(argument.marg[0][0]) * argument.dtype.itemsize if argument.op is Ops.SHRINK else 0
        return start + _offset(argument.src[0], inputs)
    return max(offsets, key=lambda offset: offset % _ASSUMED_BYTES)
