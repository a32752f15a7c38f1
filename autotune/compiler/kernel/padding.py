"""Where tinygrad's padding of a reduced axis goes wrong. tests/fuzz/opts.py found these, and docs/checks.md lists them.

PADTO marks each load past the real end of an axis as invalid, and a reduction leaves out the invalid terms.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from tinygrad.codegen.opt import KernelOptError
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.dtype import Invalid
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import AxisType, UOp

from autotune.compiler.opts import apply, axis_of, from_native
from autotune.model.candidate import Opts

UNROLLED = "UNROLL of a padded reduced axis, which makes tinygrad drop its last iterations"
COUNTED = "padding of a reduced axis whose extra iterations tinygrad would count"
GROUPED = "GROUP of all that is left of a padded reduced axis, which makes tinygrad count the padding"
SHORT = "padding of a reduced loop of under four iterations, which an OpenCL compiler has got wrong"
_SPLITS = "UNROLL", "GROUP", "GROUPTOP"


def fault(bare: Scheduler, opts: Opts) -> str:
    """Why these opts miscompile the kernel, or "". Opts that are illegal are left for the compiler to refuse."""
    state = _Watched(bare)
    with contextlib.suppress(KernelOptError, LookupError):
        for opt in opts:
            apply(state, opt)
    return state.fault


def counts_padding(ast: UOp, axis: UOp) -> bool:
    """Whether a reduction along this axis has terms that would not become invalid past its end."""

    @functools.cache
    def becomes_invalid(node: UOp) -> bool:
        if node.op is Ops.CONST:
            return node.arg is Invalid  # from the padding of another axis
        if node.op is Ops.INDEX:
            return len(node.src) > 1 and axis in node.src[1].get_idx().backward_slice_with_self
        if node.op is Ops.WHERE:  # a mask, such as a convolution's border, picks a valid constant instead of the load
            return becomes_invalid(node.src[0]) or all(map(becomes_invalid, node.src[1:]))
        # An inner reduction never becomes invalid: it leaves out its own invalid terms, and gives a valid result.
        return (node.op in GroupOp.ALU or node.op in (Ops.CAST, Ops.BITCAST)) and any(map(becomes_invalid, node.src))

    reductions = (node for node in ast.toposort() if node.op is Ops.REDUCE)
    return any(axis in UOp.sink(*node.src[1:]).ranges and not becomes_invalid(node.src[0]) for node in reductions)


class _Watched(Scheduler):
    """A scheduler that notes the first fault as opts are applied, including in a tensor core's own padding."""

    def __init__(self, bare: Scheduler) -> None:
        super().__init__(bare.ast, bare.ren)
        self.fault = ""
        self._padded: set[tuple[int, ...]] = set()

    def apply_opt(self, native: Any, append_opt: bool = True) -> Any:
        [opt] = from_native([native])
        axis = axis_of(self, opt) if opt.op in ("PADTO", *_SPLITS) else None
        before = self.ast
        result = super().apply_opt(native, append_opt)
        if axis is None or axis.arg[-1] not in (AxisType.REDUCE, AxisType.GROUP_REDUCE):
            return result
        if opt.op == "PADTO" and isinstance(opt.arg, int) and (axis.vmax + 1) % opt.arg:
            if append_opt:  # a tensor core turns its own padding into zeros, which unrolling leaves alone
                self._padded.add(axis.arg[:-1])
            if counts_padding(before, axis):
                self.fault = self.fault or COUNTED
            elif append_opt and self.ren.has_local and axis.vmax < 3:
                self.fault = self.fault or SHORT
        elif opt.op in _SPLITS and axis.arg[:-1] in self._padded:
            if opt.op == "UNROLL":
                self.fault = self.fault or UNROLLED
            elif opt.arg in (0, axis.vmax + 1):
                self.fault = self.fault or GROUPED
        return result
