"""What a reduction starts from."""

from __future__ import annotations

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp


def identity(reduction: UOp) -> float:
    return {Ops.ADD: 0, Ops.MUL: 1, Ops.MAX: reduction.dtype.min}[reduction.arg[0]]
