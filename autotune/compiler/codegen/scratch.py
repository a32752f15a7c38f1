"""Scratch memory for recipes. It is owned as an intermediate tensor is: by one eager step, or by one TinyJit."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import Any

from tinygrad import Device
from tinygrad.device import Buffer, BufferSpec
from tinygrad.dtype import DType
from tinygrad.helpers import mv_address
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp, buffers

from autotune.compiler.codegen.buffer_numbers import far_number

NAME = "scratch"  # of a PARAM that stands for scratch
_KEPT_APART = BufferSpec(cpu_access=True)  # tinygrad reuses a freed buffer only for one with the same options


def is_wanted_by(node: UOp) -> bool:
    return node.op is Ops.PARAM and node.arg.name == NAME


def supplied(calls: Sequence[UOp]) -> tuple[UOp, ...]:
    """The calls, with new buffers for the scratch that they want. They run one after another, so they can share."""
    sizes: dict[tuple[Any, DType, int], int] = {}
    for call in calls:
        for each in filter(is_wanted_by, call.src[1:]):
            sizes[_use(each)] = max(sizes.get(_use(each), 0), each.max_numel())
    if not sizes:
        return tuple(calls)
    # Rounded up, so that eager steps of many sizes find a freed buffer to reuse.
    made = {use: _new_buffer(use[0], 1 << (size - 1).bit_length(), use[1]) for use, size in sizes.items()}
    return tuple(
        call.replace(src=tuple(made[_use(each)] if is_wanted_by(each) else each for each in call.src)) for call in calls
    )


def allocate(device: str, size: int, dtype: DType) -> Buffer:
    """tinygrad's own CPU buffers stay shared after a fork, even freed ones. Scratch never is."""
    opened: Any = Device[device]
    if type(opened).__name__ != "CPUDevice":
        return Buffer(device, size, dtype)
    from tinygrad.runtime.support.hcq import HCQBuffer, MMIOInterface

    buffer = Buffer(device, size, dtype, options=_KEPT_APART)
    try:
        return buffer.allocate(opened.allocator.cache[buffer.nbytes, _KEPT_APART].pop())
    except IndexError:
        address = mv_address(memory := mmap.mmap(-1, buffer.nbytes, mmap.MAP_ANON | mmap.MAP_PRIVATE))
        view = MMIOInterface(address, buffer.nbytes, fmt="B")
        return buffer.allocate(HCQBuffer(address, buffer.nbytes, meta=memory, view=view, owner=opened))


def _use(param: UOp) -> tuple[Any, DType, int]:
    return param.arg.device, param.dtype, param.arg.slot


def _new_buffer(device: str | tuple[str, ...], size: int, dtype: DType) -> UOp:
    node = UOp.new_buffer(device, size, dtype, far_number())
    if isinstance(device, str):
        buffers[node] = allocate(device, size, dtype).ref(1)
    return node
