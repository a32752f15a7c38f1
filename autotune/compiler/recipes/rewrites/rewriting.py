"""Cut a kernel into parts: each computes one value into a scratch buffer, from which the later ones load it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tinygrad.dtype import AddrSpace, DType, dtypes
from tinygrad.renderer import Estimates
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, KernelInfo, UOp

from autotune.compiler.codegen import parts, scratch
from autotune.compiler.recipes import rounding
from autotune.compiler.recipes.kind import FirstTries, Kind, every_device
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume
from autotune.model.numbers import Number

MOST_SCRATCH_BYTES, MOST_PARTS = 256 << 20, 4  # of one kernel
_FIRST_SCRATCH_SLOT = 1000  # beyond any kernel's own


def rewrite_kind(
    numbers: Mapping[str, Number], first_tries: Callable[[KernelLoops], FirstTries], build: Callable[..., UOp]
) -> Kind:
    """A kind for any device, whose parts keep the axes that tinygrad gave the kernel."""
    return Kind(
        "parts",
        every_device,
        numbers,
        lambda loops: first_tries(loops.as_scheduled),
        lambda loops, **given: build(loops.as_scheduled, **given),
    )


def offset_along(axes: Sequence[UOp]) -> UOp:
    """In a buffer that is laid out along these axes, each at its largest size."""
    offset = UOp.const(0)
    for axis in axes:
        offset = offset * size(axis) + axis
    return offset


class Rewrite:
    def __init__(self, loops: KernelLoops, most_parts: int = MOST_PARTS) -> None:
        self._loops, self._most_parts, self._bytes = loops, most_parts, 0
        self._calls: list[UOp] = []
        self._instead: dict[UOp, UOp] = {}

    def set_aside(self, value: UOp, axes: Sequence[UOp], room: int = 0) -> UOp:
        """Add a part that stores `value` in scratch, laid out along `axes` in this order. Returns the load of it.

        The buffer has `room` elements, if that is more than the value needs.
        """
        room = max(room, volume(axes))
        self._bytes += room * value.dtype.itemsize
        if self._bytes > MOST_SCRATCH_BYTES or len(self._calls) + 2 > self._most_parts:
            raise Unfit(f"it takes more than {self._most_parts} parts, or {MOST_SCRATCH_BYTES >> 20} MB of scratch")
        if value.dtype not in dtypes.all or set(axes) != set(value.ranges):
            raise Unfit("the value cannot be stored")
        place = self.new_scratch(value.dtype, room).index(offset_along(axes))
        self._add_part(place.store(value), axes)
        return place

    def new_scratch(self, dtype: DType, room: int) -> UOp:
        """A buffer for the next part to write."""
        slot, device = _FIRST_SCRATCH_SLOT + len(self._calls), self._loops.buffers[0].arg.device
        return UOp.param(slot, dtype, (room,), device, name=scratch.NAME)

    def add_repair(self, store: UOp, *loops: UOp) -> None:
        """Add a part that takes no opts. `loops` go around its store, whose threads are the device's own indices."""
        params, numbered = _arguments(store)
        body = store.end(*loops).substitute(numbered, walk=True)
        ast = body.sink(arg=KernelInfo(parts.REPAIR, estimates=Estimates()), tag=1)
        self._calls.append(UOp(Ops.CALL, src=(ast, *params)))

    def replace(self, node: UOp, by: UOp) -> None:
        """Use `by` in place of `node` in every part that is added from now on."""
        self._instead[node] = by

    def replaced(self, node: UOp) -> UOp:
        return node.substitute(self._instead, walk=True)

    def finish(self, repairs: Callable[[], None] = lambda: None) -> UOp:
        """Add what is left of the kernel. `repairs` may add those that come after it."""
        self._add_part(self._loops.store, self._loops.outputs)
        repairs()
        return UOp(Ops.LINEAR, src=tuple(self._calls))

    def _add_part(self, store: UOp, axes: Sequence[UOp]) -> None:
        """Number the part as tinygrad numbers its kernels: output axes first, and the output before the inputs."""
        store = rounding.as_a_part(self.replaced(store))
        nodes = store.toposort()
        reduced = sorted(
            (node for node in nodes if node.op is Ops.RANGE and node not in axes), key=lambda r: r.arg[:-1]
        )
        kinds = [(axis, AxisType.WEAK) for axis in axes] + [(axis, AxisType.REDUCE) for axis in reduced]
        numbered = {axis: axis.replace(arg=(at, kind)) for at, (axis, kind) in enumerate(kinds)}
        params, in_slots = _arguments(store)
        ast = store.end(*axes).substitute(numbered | in_slots, walk=True).sink(arg=KernelInfo())
        self._calls.append(UOp(Ops.CALL, src=(ast, *params)))


def _arguments(store: UOp) -> tuple[list[UOp], dict[UOp, UOp]]:
    """A part's buffers with its output first, and what stands for each inside the part."""
    params = [node for node in store.toposort() if node.op is Ops.PARAM and node.arg.addrspace is not AddrSpace.ALU]
    params = list(dict.fromkeys([store.src[0].buf_uop, *params]))
    return params, {each: each.replace(arg=replace(each.arg, slot=at, name=None)) for at, each in enumerate(params)}
