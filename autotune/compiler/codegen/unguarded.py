"""What a tuned kernel loses where autotune's hook is absent: in tinygrad's own cache, and in a saved JIT."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from tinygrad import Device
from tinygrad.dtype import AddrSpace
from tinygrad.engine.realize import get_call_arg_uops
from tinygrad.helpers import to_tuple
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import alignment, scratch
from autotune.compiler.codegen.build import build, build_and_render
from autotune.compiler.kernel import codec
from autotune.compiler.opts import from_native, room_for, with_opts
from autotune.model.candidate import DEFAULT, Candidate, Opts

EXTREMES = "would treat a NaN or an overflow differently from the default"
ALIGNMENT = "would need aligned buffers where the default does not"


def why_unsafe(kernel: UOp, opts: Opts, renderer: Renderer) -> str:
    """Why these opts would be less right than the default if stock tinygrad applied them, or ""."""
    with room_for(opts):
        if build(kernel, Candidate(opts), renderer) is not with_opts(kernel, opts):
            return EXTREMES
    if alignment.is_no_concern(renderer) and os.environ.get("ALIGNED") == "0":
        return ""
    ours, default = (_widths(build_and_render(kernel, each, renderer)) for each in (Candidate(opts), DEFAULT))
    return ALIGNMENT if _wider(ours, default) else ""


def default_opts(kernel: UOp, renderer: Renderer) -> Opts:
    return from_native(build_and_render(kernel, DEFAULT, renderer).src[0].arg.applied_opts)


def inputs_needing_alignment(calls: Iterable[UOp], safe_calls: Iterable[UOp]) -> set[int]:
    """The slots of a TinyJit's inputs that some compiled calls read or write in wider pieces than the safe ones do."""
    return _wider(_input_widths(calls), _input_widths(safe_calls))


def with_defaults(uncompiled: UOp) -> Iterator[UOp]:
    """Those of a TinyJit's calls that take an input, each with its default program. Nothing is compiled."""
    for call in uncompiled.src:
        if any(_is_a_buffer(node) for argument in call.src[1:] for node in argument.toposort()):
            kernel, renderer = call.src[0], Device[to_tuple(call.device)[0]].renderer
            program = (
                build_and_render(kernel, DEFAULT, renderer)
                if kernel.op is Ops.SINK and codec.is_tunable(kernel)
                else kernel
            )
            yield call.replace(src=(program, *call.src[1:]))


def _input_widths(calls: Iterable[UOp]) -> dict[int, int]:
    found: dict[int, int] = {}
    for call in calls:
        if call.src[0].op is Ops.CUSTOM_FUNCTION and call.src[0].arg == "graph":
            widths = list(_input_widths(call.src[0].src[0].src).items())
        elif call.src[0].op is Ops.PROGRAM:
            arguments = get_call_arg_uops(call)
            used = ((node, width) for at, width in _widths(call.src[0]).items() for node in arguments[at].toposort())
            widths = [(node.arg.slot, width) for node, width in used if _is_a_buffer(node)]
        else:
            continue
        for slot, width in widths:
            found[slot] = max(found.get(slot, 0), width)
    return found


def _widths(program: UOp) -> dict[int, int]:
    """By a buffer's slot, the most bytes of one load or store."""
    found: dict[int, int] = {}
    for access in (node for node in program.src[1].src if node.op in (Ops.LOAD, Ops.STORE)):
        place, value = access.src[0], access if access.op is Ops.LOAD else access.src[1]
        while place.src and place.op is not Ops.PARAM:
            place = place.src[0]
        if _is_a_buffer(place):
            found[place.arg.slot] = max(found.get(place.arg.slot, 0), value.max_numel() * value.dtype.itemsize)
    return found


def _wider(widths: dict[int, int], than: dict[int, int]) -> set[int]:
    return {slot for slot, width in widths.items() if width > than.get(slot, 1)}


def _is_a_buffer(node: UOp) -> bool:
    return node.op is Ops.PARAM and node.arg.addrspace is AddrSpace.GLOBAL and not scratch.is_wanted_by(node)
