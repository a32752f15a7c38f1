"""More features for devices with workgroups: rough counts of the cycles that each part of a large GPU would take.

The constants need only be right in proportion. A ranker and the Gaussian process correct them for the real device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from math import ceil, log2

from autotune.model.structure import Access, KernelStructure
from autotune.tune.space import features
from autotune.tune.space.moves import Loop, LoopNest

VERSION = 1
CYCLES = ("math_cycles", "load_cycles", "cache_cycles", "memory_cycles", "wait_cycles", "ending_cycles")
NAMES = (*CYCLES, "blocks", "warps", "resident", "registers", "load_steps", "a_lines", "b_lines", "store_lines")

_UNITS, _WARP, _WARPS_AT_ONCE = 128, 32, 4  # a unit runs whole workgroups, a few warps in each cycle
_UNIT_THREADS, _UNIT_REGISTERS, _UNIT_WORKGROUPS = 2048, 65536, 32
_LINE_BYTES, _SECTOR_BYTES = 128, 32  # a unit reads one line of its own cache in a cycle, or one sector of the GPU's
_MEMORY_BYTES_A_CYCLE, _MEMORY_WAIT_CYCLES = 1500, 800
_CORE_PRODUCTS_A_CYCLE = 1024


class _Layout:
    """Which loops one thread spells out, and which are spread over a warp and a workgroup."""

    def __init__(self, structure: KernelStructure, nest: LoopNest) -> None:
        loops = [loop for loop in nest.loops if loop.origin >= 0]
        self.tiled = [loop for loop in loops if loop.kind in ("UPCAST", "UNROLL")]
        self.threads = [loop for loop in loops if loop.kind in ("LOCAL", "GROUP_REDUCE")]
        self.inner = next((loop for loop in reversed(loops) if loop.kind == "REDUCE"), None)
        self.core: dict[int, int] = {}  # how much of each axis one tensor core instruction covers
        self.warp: list[Loop] = []
        if nest.tensor_core >= 0:
            for axis in structure.axes:
                left = math.prod([loop.size for loop in loops if loop.origin == axis.origin])
                self.core[axis.origin] = 1 << ceil(log2(max(1, axis.size / left)))
            return
        room = _WARP
        for loop in self.threads:
            if room > 1:
                self.warp.append(loop._replace(size=min(loop.size, room)))
                room = -(-room // loop.size)

    def in_core(self, access: Access) -> int:
        return math.prod([size for origin, size in self.core.items() if access.strides[origin]])

    def elements(self, access: Access) -> float:
        """How many one thread holds."""
        return _moving(access, self.tiled) * max(1, self.in_core(access) / _WARP)

    def steps(self, access: Access) -> float:
        """How many instructions one thread needs for them."""
        return self.elements(access) / 2 if self.core else features.load_count(access.strides, self.tiled)

    def lines(self, access: Access) -> float:
        """How many cache lines one such instruction of a warp touches."""
        if self.core:
            return 8
        span, rows = access.itemsize, 1
        for loop in self.warp:
            if (stride := access.strides[loop.origin] * loop.step * access.itemsize) > _LINE_BYTES:
                rows *= loop.size
            else:
                span += stride * (loop.size - 1)
        return rows * ceil(span / _LINE_BYTES)

    def sectors(self, access: Access) -> float:
        """How many a workgroup fetches in one turn of its loop."""
        loops = self.tiled + self.threads
        size = _moving(access, loops) * self.in_core(access) * access.itemsize
        run = features.run_length(access.strides, loops) * access.itemsize
        inner_stride = access.strides[self.inner.origin] * self.inner.step * access.itemsize if self.inner else 0
        if self.core or 0 < inner_stride < _SECTOR_BYTES:  # the next turn uses the rest of each sector
            return size / _SECTOR_BYTES
        return size / min(run, _SECTOR_BYTES)


def of(part: features.OneSum, nest: LoopNest) -> list[float]:
    layout = _Layout(part.structure, nest)
    blocks, workgroup, trips = nest.product("GLOBAL"), nest.workgroup, nest.product("REDUCE", "WEAK", "LOOP")
    upcast, group, tile = nest.product("UPCAST"), nest.product("GROUP_REDUCE"), nest.tile
    each_unit, warps = ceil(blocks / _UNITS), ceil(workgroup / _WARP)
    registers = 24 + upcast + sum(layout.elements(access) * access.itemsize / 8 for access in part.loads)
    fitting = min(_UNIT_THREADS, _UNIT_REGISTERS / min(registers, 255)) // (warps * _WARP)
    resident = max(1, min(fitting, _UNIT_WORKGROUPS, each_unit))
    waves, steps = ceil(each_unit / resident), sum(map(layout.steps, part.loads))

    products = tile * (math.prod(layout.core.values()) * _WARPS_AT_ONCE / _CORE_PRODUCTS_A_CYCLE if layout.core else 1)
    instructions = products + features.extra_work(part.structure, nest) + steps + 4
    storing_warps = warps if layout.threads and layout.threads[0].kind == "GROUP_REDUCE" else ceil(warps / group)
    store_steps = layout.steps(part.store)
    cycles = (
        each_unit * warps * trips * instructions / min(_WARPS_AT_ONCE, resident * warps / 2),
        each_unit * warps * trips * sum(layout.steps(access) * layout.lines(access) for access in part.loads),
        each_unit * trips * sum(map(layout.sectors, part.loads)),
        part.touched_bytes / _MEMORY_BYTES_A_CYCLE,
        waves * _MEMORY_WAIT_CYCLES * (2 + trips * min(max(steps / 7, 0.2), 1 + steps / 64)),
        each_unit * (storing_warps * (group - 1) * upcast / 2 + ceil(warps / group) * store_steps * 4 + 20),
    )
    lines = (layout.lines(access) for access in (*part.operands, part.store))
    counts = (*cycles, blocks, blocks * warps, resident * warps, registers, steps, *lines)
    return [log2(max(count, 1)) for count in counts]


def _moving(access: Access, loops: Sequence[Loop]) -> int:
    return math.prod([loop.size for loop in loops if access.strides[loop.origin]])
