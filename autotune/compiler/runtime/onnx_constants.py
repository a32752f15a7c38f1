"""Read an ONNX model's small constants straight from its file.

tinygrad's loader makes and runs a schedule for each, which is most of a warm start. Only its own reads are served so:
a program may read a tensor in order to hold its value from then on, and that takes the schedule.
"""

from __future__ import annotations

import contextlib
import sys
from types import FrameType

from tinygrad import Tensor
from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import capture

_MOST_BYTES = 4096
_LOADER, _TENSOR_MODULES = "tinygrad.nn.onnx", ("tinygrad.tensor", "tinygrad.mixin.")


def read_directly(undo: contextlib.ExitStack) -> None:
    stock = Tensor.data

    def data(tensor: Tensor) -> memoryview:
        if _is_the_loader(sys._getframe(1)) and tensor.dtype.fmt not in (None, "e") and (raw := _in_file(tensor.uop)):
            return raw.cast(tensor.dtype.fmt, tensor.shape)  # type: ignore[arg-type,return-value]
        return stock(tensor)

    capture.patch(undo, Tensor, "data", data)


def _is_the_loader(caller: FrameType | None) -> bool:
    while caller and caller.f_globals.get("__name__", "").startswith(_TENSOR_MODULES):
        caller = caller.f_back
    return caller is not None and caller.f_globals.get("__name__") == _LOADER


def _in_file(node: UOp) -> memoryview | None:
    """Its bytes, if it is a small copy of one stretch of a file."""
    while node.op in (Ops.RESHAPE, Ops.COPY, Ops.BITCAST):
        node = node.src[0]
    if node.op is not Ops.SHRINK or (file := node.src[0]).op is not Ops.BUFFER or file.dtype != dtypes.uint8:
        return None
    [(start, length)] = node.marg
    if not (str(file.device).startswith("DISK:") and isinstance(length, int) and 0 < length <= _MOST_BYTES):
        return None
    return file.buffer.view(length, dtypes.uint8, start).ensure_allocated().as_memoryview()  # type: ignore[union-attr]
