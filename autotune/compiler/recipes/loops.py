"""A kernel as recipes see it: one store, the output axes around it, and the reductions that feed it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from tinygrad.dtype import AddrSpace, DType, Invalid, dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import AxisType, UOp

from autotune.compiler.codegen import nans
from autotune.compiler.kernel import flags, groups, inspection
from autotune.compiler.recipes import indices, masks, rounding
from autotune.model.kernel import Flags

COSTLY = Ops.EXP2, Ops.LOG2, Ops.SIN, Ops.POW, Ops.SQRT, Ops.RECIPROCAL, Ops.THREEFRY
_LONGEST_AXIS = 1 << 30  # so that a loop's counter and its step fit an int
_NARROW_FLOATS = dtypes.float32, dtypes.float16, dtypes.bfloat16
_OUTPUT_KINDS = AxisType.WEAK, AxisType.LOOP


class Unfit(ValueError):
    """This recipe cannot be built for this kernel."""


class KernelLoops:
    """Raises Unfit for a kernel that is not one nest of rectangular loops around one store.

    `scheduled` is the kernel as tinygrad has it, where `ast` has had divisions taken out of its indices. `kernel` is
    what both were made from, and `keeps_nans` says whether its maxima have to keep them.
    """

    def __init__(
        self, kernel: UOp, ast: UOp, renderer: Renderer, keeps_nans: bool = False, scheduled: UOp | None = None
    ) -> None:
        self.kernel, self.ast, self.renderer = kernel, ast, renderer
        self.keeps_nans, self._scheduled = keeps_nans, scheduled
        self._strides: dict[tuple[UOp, UOp], int] = {}
        nodes = self.ast.toposort()
        stores, axes = ([node for node in nodes if node.op is op] for op in (Ops.STORE, Ops.RANGE))
        if len(stores) != 1 or any(node.op is Ops.AFTER for node in nodes):
            raise Unfit("it is not a single store")
        for axis in axes:
            size = axis.src[0]
            is_plain = axis.arg[-1] in (*_OUTPUT_KINDS, AxisType.REDUCE) and len(axis.src) == 1
            is_computed = any(node.op in (Ops.RANGE, Ops.INDEX) for node in size.toposort())
            if not is_plain or is_computed or size.vmin < 1 or size.vmax > _LONGEST_AXIS:
                raise Unfit("one of its loops is sharded, may be empty, or has a length that it computes")
        self.axes, self.store = axes, stores[0]
        self._output = self.store.src[0].buf_uop
        self.outputs = sorted(self.store.ranges, key=lambda axis: -self.stride(self.store.src[0], axis))
        if any(axis.arg[-1] not in _OUTPUT_KINDS or not self.stride(self.store.src[0], axis) for axis in self.outputs):
            raise Unfit("it writes one element several times")
        self.reductions = [node for node in nodes if node.op is Ops.REDUCE]
        if any(self._output in node.backward_slice for node in self.reductions):
            raise Unfit("a sum reads its output")
        params = [node for node in nodes if node.op is Ops.PARAM]
        self.buffers = sorted((p for p in params if p.arg.addrspace is not AddrSpace.ALU), key=lambda p: p.arg.slot)
        self.variables = sorted((p for p in params if p.arg.addrspace is AddrSpace.ALU), key=lambda p: p.arg.name)

    @functools.cached_property
    def as_scheduled(self) -> KernelLoops:
        """With tinygrad's own axes and indices. A rewrite cuts these, since the opts of its parts name their axes."""
        return KernelLoops(self.kernel, self._scheduled, self.renderer) if self._scheduled is not None else self

    @functools.cached_property
    def outer_halves(self) -> set[UOp]:
        """Of the output axes that were cut in two to take a division out."""
        whole = {axis.arg for axis in self.as_scheduled.axes}
        return {axis for axis in self.outputs if axis.arg not in whole and axis.arg[-2] == 0}

    @functools.cached_property
    def sums(self) -> list[UOp]:
        """The sums and maxima that depend on output axes alone. Each comes after those that it uses."""
        return [
            node
            for node in self.reductions
            if _can_vectorise(node)
            and all(axis in self.outputs for axis in node.ranges)
            and all(axis.op is Ops.RANGE and axis in node.src[0].ranges for axis in node.src[1:])
        ]

    @functools.cached_property
    def heaviest_first(self) -> list[UOp]:
        """The sums, by how many terms they have in all."""
        return sorted(self.sums, key=lambda total: -volume(total.src[0].ranges))

    @property
    def float_sums(self) -> list[UOp]:
        return [total for total in self.sums if dtypes.is_float(total.dtype)]

    def outputs_of(self, node: UOp) -> list[UOp]:
        return [axis for axis in self.outputs if axis in node.ranges]

    def reduced_axes(self, total: UOp) -> list[UOp]:
        """The axes of a reduction. The last is the one along which its loads move least."""
        return sorted(total.src[1:], key=lambda axis: (-self.step(total.src[0], axis), axis.arg))

    def loads(self, node: UOp) -> list[UOp]:
        """The loads of an expression, but for those of the sums that it uses."""
        return [each for each in node.toposort(lambda each: each not in self.sums) if each.op is Ops.INDEX]

    def step(self, node: UOp, axis: UOp) -> float:
        """The log of the product of the loads' strides along an axis. It is 0 where a vector can be loaded whole."""
        return sum(math.log(self.stride(load, axis) or 1) for load in self.loads(node))

    def stride(self, access: UOp, axis: UOp) -> int:
        """In elements. It is 0 only if the address does not depend on the axis."""
        if len(access.src) < 2 or axis not in (offset := access.src[1].get_idx()).ranges:
            return 0
        if (key := (offset, axis)) not in self._strides:
            middle = {each: (size(each) - 1) // 2 for each in self.axes}
            here, there = (inspection.evaluate(offset, middle | {axis: middle[axis] + by}, {}) for by in (0, 1))
            self._strides[key] = max(1, abs(there - here))
        return self._strides[key]

    def operations(self) -> int:
        """The arithmetic of one run, at its largest size."""
        nodes = self.ast.toposort(lambda node: node.op not in (Ops.INDEX, Ops.RANGE))
        work = (
            node.src[0] if node.op is Ops.REDUCE else node for node in nodes if node.op in {*GroupOp.ALU, Ops.REDUCE}
        )
        return sum(volume(node.ranges) for node in work)


def loops_of(ast: UOp, renderer: Renderer, keeps_nans: bool = False) -> KernelLoops:
    return _loops_of(ast, renderer, keeps_nans, flags.current())


@functools.lru_cache(maxsize=64)
def _loops_of(kernel: UOp, renderer: Renderer, keeps_nans: bool, _flags: Flags) -> KernelLoops:
    if groups.is_group(kernel):  # simplifying would move factors from one member into another
        return KernelLoops(kernel, kernel, renderer)
    ast = inspection.simplified(kernel)
    upcasts = functools.cache(functools.partial(inspection.default_upcasts, kernel, renderer))
    if not rounding.is_a_part(kernel):
        ast = rounding.like_the_default(ast, renderer, upcasts)
    if not renderer.has_local:  # on a GPU a mask would rule tensor cores out for a rewrite's parts
        ast = masks.like_the_default(ast, upcasts)
    scheduled = _without_unused_sums(ast)
    tidied = indices.tidied(scheduled)
    ast = nans.keeping_them(tidied) if keeps_nans else tidied
    return KernelLoops(kernel, ast, renderer, keeps_nans, None if tidied is scheduled else scheduled)


def working_type(node: UOp) -> DType:
    """What a sum, and each side of its product, is worked out in."""
    return dtypes.float32 if dtypes.is_float(node.dtype) else dtypes.int32


def _can_vectorise(reduction: UOp) -> bool:
    if reduction.dtype in _NARROW_FLOATS:
        return reduction.arg[0] in (Ops.ADD, Ops.MAX)
    return reduction.dtype in (dtypes.int32, dtypes.uint32) and reduction.arg[0] is Ops.ADD


def _without_unused_sums(ast: UOp) -> UOp:
    """Where the output is padded, tinygrad marks each term of a sum as invalid. Move that out of the sum."""
    for total in (node for node in ast.toposort() if node.op is Ops.REDUCE and node.arg[0] is Ops.ADD):
        term, *axes = total.src
        if term.op is Ops.WHERE and term.src[2].arg is Invalid and not set(axes) & set(term.src[0].ranges):
            outside = term.src[0].where(total.replace(src=(term.src[1], *axes)), total.const_like(0))
            return _without_unused_sums(ast.substitute({total: outside}, walk=True))
    return ast


def size(axis: UOp) -> int:
    """For a symbolic axis, its largest."""
    return int(axis.src[0].vmax)


def volume(axes: Iterable[UOp]) -> int:
    return math.prod(map(size, axes))


def unravelled(flat: UOp, axes: Sequence[UOp]) -> dict[UOp, UOp]:
    """The position along each axis. The last moves fastest."""
    found = {}
    for axis in reversed(axes):
        found[axis], flat = flat if axis is axes[0] else flat % axis.src[0], flat // axis.src[0]
    return found
