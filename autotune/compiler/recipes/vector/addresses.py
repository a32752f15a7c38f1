"""Loads whose address is a constant plus a fixed stride along each axis, so that a pointer can walk through them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.vector.values import LONG, Index, Pointer, Scalar
from autotune.compiler.recipes.vector.writer import Span, Writer


@dataclass(frozen=True)
class Strided:
    buffer: UOp
    start: int
    strides: Mapping[UOp, int]  # in elements, by axis

    @classmethod
    def of(cls, load: UOp) -> Strided | None:
        """Any mask on the load is ignored."""
        if load.op is not Ops.INDEX or len(load.src) != 2 or load.src[0].op is not Ops.PARAM:
            return None
        start, strides, pending = 0, Counter[UOp](), [(load.src[1].get_idx(), 1)]
        for node, factor in pending:
            if node.op is Ops.CONST and isinstance(node.arg, int):
                start += factor * node.arg
            elif node.op is Ops.RANGE:
                strides[node] += factor
            elif node.op is Ops.ADD:
                pending += [(each, factor) for each in node.src]
            elif node.op is Ops.MUL and node.src[1].op is Ops.CONST:
                pending.append((node.src[0], factor * node.src[1].arg))
            else:
                return None
        return cls(load.src[0], start, strides)

    def step(self, spans: Sequence[Span]) -> int | None:
        """From each position of a block to the next, if that is always the same."""
        step, reach = 0, None
        for at, span in enumerate(span for span in reversed(spans) if span.most > 1):
            if not at:
                step = self.strides[span.axis]
            elif self.strides[span.axis] != reach:
                return None
            reach = self.strides[span.axis] * span.count if isinstance(span.count, int) else None
        return step

    def address(self, code: Writer, instead: Mapping[UOp, Index]) -> Pointer[Scalar]:
        """At the present position, but with some axes at other values."""
        offset: Index = self.start
        for axis, stride in self.strides.items():
            at = instead[axis] if axis in instead else code.index(axis)
            offset = offset + (at if isinstance(at, int) else LONG.cast(at)) * stride
        return code.buffer(self.buffer) + offset


def firsts(spans: Sequence[Span]) -> dict[UOp, Index]:
    return {span.axis: span.first for span in spans}
