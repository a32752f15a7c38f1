"""What a kernel does with its inputs, as far as the output check must know to choose them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import formula, index_arrays, inspection, packed_bytes, sparse_reductions
from autotune.compiler.kernel.compared import Compared

_NEED_SMALL_POSITIVE = (
    Ops.CDIV,
    Ops.CMOD,
    Ops.FLOORDIV,
    Ops.FLOORMOD,
    Ops.SHL,
    Ops.SHR,
)  # their second operand must be
_LONGEST_PLAIN_SUM, _LEAST_PLAIN_ROWS = 1 << 15, 64
_MEET_THRESHOLDS = (*GroupOp.Comparison, Ops.MAX, Ops.ADD)
_BEND = (*GroupOp.Comparison, Ops.MAX, Ops.EXP2, Ops.LOG2, Ops.SIN, Ops.TRUNC)
UseOfHalves = Literal["read", "rounded", "computed"]  # the most that a kernel does with float16


class ReducedLoad:
    """One load inside a sum, maximum or product. A row is one position along its axes that are not reduced."""

    def __init__(self, load: UOp, reduction: UOp, reduced: tuple[UOp, ...]) -> None:
        self.reduction = reduction
        self.slot: int = load.src[0].arg.slot
        self._index, self._reduced = load.src[1], reduced
        self._kept = sorted((axis for axis in load.ranges if axis not in reduced), key=lambda axis: axis.arg[:-1])

    def rows(self, values: Mapping[str, int]) -> int:
        return math.prod(_size(axis, values) for axis in self._kept)

    def length(self, values: Mapping[str, int]) -> int:
        """How many iterations the reduction makes for each row."""
        return math.prod(_size(axis, values) for axis in self._reduced)

    def elements(self, rows: np.ndarray, iterations: np.ndarray, values: Mapping[str, int]) -> np.ndarray:
        """The element that each row reads in its iteration, or -1 where a mask leaves the load out."""
        position: dict[UOp, np.ndarray] = {}
        for axes, flat in ((self._kept, rows), (self._reduced, iterations)):
            if axes:
                position.update(zip(axes, np.unravel_index(flat, [_size(axis, values) for axis in axes])))
        return np.broadcast_to(index_arrays.evaluate(self._index, position, values), rows.shape)


class Operands:
    def __init__(self, ast: UOp, renderer: Renderer) -> None:
        nodes = (ast := formula.with_plain_terms(inspection.scheduler(ast, renderer).ast)).toposort()
        reductions = [node for node in nodes if node.op is Ops.REDUCE]
        self.store = formula.only_store(ast)
        self.read = {slot for node in nodes if node.op is Ops.STORE for slot in _slots(node.src[1])}
        # Zero would kill the process as a divisor, and a shift by a large amount is undefined.
        self.restricted = {slot for node in nodes if node.op in _NEED_SMALL_POSITIVE for slot in _slots(node.src[1])}
        self.packed = packed_bytes.packed_buffers(ast)
        self.index_bounds = sparse_reductions.index_bounds(ast)
        self.use_of_halves: UseOfHalves = _use_of_halves(nodes) if self.packed else "computed"
        self.compared = Compared(ast)
        self.has_integer_sum = any(node.arg[0] is Ops.ADD and dtypes.is_int(node.dtype) for node in reductions)
        # C works on these in `int`, so whether one wraps around depends on how tinygrad happens to print it.
        self.has_narrow_arithmetic = any(
            node.op in (Ops.ADD, Ops.MUL, Ops.SHL) and node.dtype in dtypes.ints and node.dtype.itemsize < 4
            for node in nodes
        )
        self.has_product = any(node.arg[0] is Ops.MUL for node in reductions)
        self.has_maximum = any(node.arg[0] is Ops.MAX for node in reductions)
        sums = [node for node in reductions if node.arg[0] is Ops.ADD and dtypes.is_float(node.dtype)]
        values = (node for store in nodes if store.op is Ops.STORE for node in store.src[1].toposort())
        self.is_polynomial = not any(node.op in _BEND and _slots(node) for node in values)
        self.summed = {slot for node in sums for slot in _slots(node.src[0])}  # the buffers that feed a sum of floats
        self.activations = next((slot for node in sums if (slot := _activations(node)) is not None), None)
        self._axes = [node for node in nodes if node.op is Ops.RANGE]
        self._outputs = [list(node.src[0].ranges) for node in nodes if node.op is Ops.STORE]

        # The constants that an input meets: before any reduction, by slot, and anywhere in the kernel.
        self.thresholds: defaultdict[int, list[float]] = defaultdict(list)
        self.all_thresholds: list[float] = []
        for node in (node for node in nodes if node.op in _MEET_THRESHOLDS):
            for constant, other in (node.src, node.src[::-1]):
                if _is_threshold(constant) and _slots(other):
                    value = -constant.arg if node.op is Ops.ADD else +constant.arg
                    self.all_thresholds.append(value)
                    for slot in _slots(other, through_reductions=False):
                        self.thresholds[slot].append(value)

        hiding = [node for node in reductions if not self._shows_every_term(node)]
        self.is_layer = bool(reductions) and not hiding  # of packed weights, whose signs already vary
        self.reduced_loads = [load for node in hiding if (load := self._widest_load(node))]

    def iterations(self) -> int:
        """At most how often the innermost loop runs."""
        return math.prod(int(axis.vmax) + 1 for axis in self._axes)

    def outputs(self, values: Mapping[str, int]) -> int:
        return sum(math.prod(_size(axis, values) for axis in axes) for axes in self._outputs)

    def _shows_every_term(self, reduction: UOp) -> bool:
        """Whether random inputs show a dropped term. They do in a layer's signed sums, given a tight tolerance."""
        term, length = reduction.src[0], math.prod(int(axis.vmax) + 1 for axis in reduction.src[1:])
        rows = math.prod(
            int(axis.vmin if axis.src[0].op is not Ops.CONST else axis.vmax) + 1 for axis in reduction.ranges
        )
        is_layer = reduction.arg[0] is Ops.ADD and term.op is Ops.MUL and bool(_slots(term) & self.packed.keys())
        is_tight = self.use_of_halves != "computed" and reduction.dtype == dtypes.float32
        return is_layer and is_tight and length <= _LONGEST_PLAIN_SUM and rows >= _LEAST_PLAIN_ROWS

    def _widest_load(self, reduction: UOp) -> ReducedLoad | None:
        """Of the loads that move with the reduction, the one that varies the most from one iteration to another."""
        reduced = tuple(axis for axis in reduction.src[1:] if axis.op is Ops.RANGE)
        loads = [
            load
            for load in _loads(reduction.src[0])
            if any(axis in load.ranges for axis in reduced)
            and load.src[0].arg.slot not in self.restricted
            and index_arrays.can_evaluate(load.src[1])
        ]

        def reach(load: UOp) -> tuple[int, int]:
            return sum(axis in load.ranges for axis in reduced), math.prod(int(axis.vmax) + 1 for axis in load.ranges)

        return ReducedLoad(max(loads, key=reach), reduction, reduced) if loads else None


def _activations(total: UOp) -> int | None:
    """In a sum over integer weights, the buffer of float32 that changes the most from term to term."""

    def terms(load: UOp) -> int:
        return math.prod(int(axis.vmax) + 1 for axis in total.src[1:] if axis in load.ranges)

    loads = [load for load in _loads(total.src[0]) if terms(load) > 1]
    floats = [load for load in loads if load.dtype == dtypes.float32]
    if not floats or not any(dtypes.is_int(load.dtype) for load in loads):
        return None
    return int(max(floats, key=lambda load: (terms(load), -load.src[0].max_numel())).src[0].arg.slot)


def _use_of_halves(nodes: Iterable[UOp]) -> UseOfHalves:
    uses = [(node, source) for node in nodes for source in node.src if source.dtype == dtypes.float16]
    if any(source.op in {*GroupOp.ALU, Ops.REDUCE} - {Ops.WHERE} for _, source in uses):
        return "computed"
    is_rounded = any(source.op is Ops.CAST and not packed_bytes.is_round_trip(node) for node, source in uses)
    return "rounded" if is_rounded else "read"


def _loads(value: UOp, through_reductions: bool = True) -> list[UOp]:
    nodes = value.toposort(gate=lambda node: through_reductions or node.op is not Ops.REDUCE)
    loads = (node for node in nodes if node.op is Ops.INDEX and len(node.src) == 2 and node.src[0].op is Ops.PARAM)
    return [load for load in loads if load.src[0].arg.addrspace is not AddrSpace.ALU]


def _slots(value: UOp, through_reductions: bool = True) -> set[int]:
    nodes = value.toposort(gate=lambda node: through_reductions or node.op is not Ops.REDUCE)
    return {node.arg.slot for node in nodes if node.op is Ops.PARAM and node.arg.addrspace is not AddrSpace.ALU}


def _is_threshold(node: UOp) -> bool:
    return node.op is Ops.CONST and isinstance(node.arg, int | float) and 1e-3 < abs(node.arg) < math.inf


def _size(axis: UOp, values: Mapping[str, int]) -> int:
    return max(1, inspection.evaluate(axis.src[0], {}, values))
