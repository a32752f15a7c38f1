"""Numbers that describe a kernel and its opts. They come from loops and strides alone, so they need no lowering."""

from __future__ import annotations

import math
from dataclasses import replace
from math import log2

from autotune.model.structure import Access, KernelStructure
from autotune.tune.space.moves import OUTPUT_KINDS, Loop, LoopNest

VERSION = 1  # a shipped ranker is only read by the features that it was fitted on

_OPERAND = (
    "elements", "loads", "run", "run_upcast", "run_unroll", "rows", "row_stride", "row_alignment", "upcast",
    "inner_stride", "inner_alignment", "panel", "streamed", "masked_tile", "masked_loops", "width", "whole",
    "lane_stride", "shared",
)  # fmt: skip
KERNEL = ("k_work", "k_intensity", "k_reduce", "k_inner_ops", "k_outer_ops", "k_operands", "k_itemsize", "k_masked")
_NEST = (
    "clang", "upcast", "unroll", "tile", "upcast_axes", "unroll_axes", "accumulators",
    "odd_upcast", "odd_unroll", "inner_trips", "trips", "reduce_loops", "loads_per_op", "extra_per_op", "cache_ways",
    "store_run", "store_width",
    "store_whole", "store_rows", "threads", "thread_depth", "padding", "locals", "group", "items", "tensor_core",
    "store_lane_stride", "swapped",
)  # fmt: skip
NAMES = (*KERNEL, *_NEST, *(f"{operand}_{name}" for operand in "ab" for name in _OPERAND))
INDEX = {name: index for index, name in enumerate(NAMES)}


def work(structure: KernelStructure) -> float:
    """The unit of the times that are predicted: one operation of the bare kernel."""
    return max(structure.flops, float(math.prod(axis.size for axis in structure.axes if axis.kind != "REDUCE")))


def extra_work(structure: KernelStructure, nest: LoopNest) -> int:
    """The operations of one tile beyond its multiplies and adds, with an exponential and the like spelled out."""
    tiled = [loop for loop in nest.loops if loop.kind in ("UPCAST", "UNROLL") and loop.origin >= 0]
    return sum(cost * _size([loop for loop in tiled if varies[loop.origin]]) for varies, cost in structure.extra_work)


def side_by_side(structure: KernelStructure) -> list[set[int]]:
    """The reduced axes, in groups that share no load. Such sums run one after the other, as in a gated layer."""
    groups: list[set[int]] = []
    for access in structure.accesses:
        if axes := {at for at, axis in enumerate(structure.axes) if axis.kind == "REDUCE" and access.strides[at]}:
            groups = [*(each for each in groups if not each & axes), axes.union(*(g for g in groups if g & axes))]
    return groups


def _alone(structure: KernelStructure, others: set[int], sums: int) -> KernelStructure:
    """The kernel with only one of its sums."""
    return replace(
        structure,
        axes=tuple(replace(axis, size=1) if at in others else axis for at, axis in enumerate(structure.axes)),
        accesses=tuple(each for each in structure.accesses if not any(each.strides[at] for at in others)),
        inner_ops=structure.inner_ops // sums,
        flops=structure.flops / sums,
        extra_work=tuple(each for each in structure.extra_work if not any(each[0][at] for at in others)),
    )


class Features:
    """A kernel of several sums in a row is described by what each would be alone."""

    def __init__(self, structure: KernelStructure) -> None:
        self.structure, groups = structure, side_by_side(structure)
        others = [set().union(*groups) - group for group in groups] if len(groups) > 1 else []
        self.parts = [(each, OneSum(_alone(structure, each, len(groups)))) for each in others] or [
            (set(), OneSum(structure))
        ]
        first = self.parts[0][1]
        self.kernel, self.store, self.operands = first.kernel, first.store, first.operands
        self.shares = [part.volume / sum(each.volume for _, each in self.parts) for _, part in self.parts]

    def nests(self, nest: LoopNest) -> list[LoopNest]:
        """The loops of each sum."""
        return [
            nest._replace(loops=tuple(loop for loop in nest.loops if loop.origin not in others)) if others else nest
            for others, _ in self.parts
        ]

    def of_each(self, nest: LoopNest) -> list[list[float]]:
        return [part.of(own) for (_, part), own in zip(self.parts, self.nests(nest))]

    def of(self, nest: LoopNest) -> list[float]:
        rows = self.of_each(nest)
        return rows[0] if len(rows) == 1 else [sum(column) / len(rows) for column in zip(*rows)]


class OneSum:
    """The features of a kernel with a single sum, or none."""

    def __init__(self, structure: KernelStructure) -> None:
        self.structure = structure
        loads = [access for access in structure.accesses if not access.store]
        self.loads = [access for access in loads if access.in_reduce] or loads
        none = Access((0,) * len(structure.axes), 4, False, False, (False,) * len(structure.axes))
        self.store = next((access for access in structure.accesses if access.store), none)
        # Of the two largest operands, `a` is the one that moves with the output's contiguous axis, if only one does.
        largest = [*sorted(self.loads, key=self._elements, reverse=True), none, none][:2]
        contiguous = [axis for axis, stride in enumerate(self.store.strides) if stride == 1]
        self.operands = sorted(largest, key=lambda access: not any(access.strides[axis] for axis in contiguous))
        self.touched_bytes = sum(self._elements(access) * access.itemsize for access in structure.accesses)
        self.volume = math.prod(axis.size for axis in structure.axes)
        self.kernel = [
            log2(work(structure)),
            log2(work(structure) / max(self.touched_bytes, 1)),
            log2(math.prod(axis.size for axis in structure.axes if axis.kind == "REDUCE")),
            log2(1 + structure.inner_ops),
            log2(1 + structure.outer_ops),
            len(self.loads),
            log2(self.operands[0].itemsize),
            any(any(access.masked) for access in self.loads),
        ]

    def of(self, nest: LoopNest) -> list[float]:
        by_kind: dict[str, list[Loop]] = {}
        for loop in nest.loops:
            if loop.origin >= 0:
                by_kind.setdefault(loop.kind, []).append(loop)
        upcasts, unrolls, reduces = (by_kind.get(kind, []) for kind in ("UPCAST", "UNROLL", "REDUCE"))
        outputs = [loop for kind in OUTPUT_KINDS for loop in by_kind.get(kind, [])]
        lanes = [loop for loop in nest.loops if loop.kind in ("LOCAL", "GROUP_REDUCE") and loop.origin >= 0]
        threads, tiled = by_kind.get("THREAD", []), upcasts + unrolls
        upcast, unroll = _size(upcasts), _size(unrolls)
        store = self.store.strides
        store_run = run_length(store, upcasts)
        row = [
            *self.kernel,
            self.structure.clang or 19,
            log2(upcast),
            log2(unroll),
            log2(upcast * unroll),
            len({loop.origin for loop in upcasts}),
            len({loop.origin for loop in unrolls}),
            log2(upcast / store_run * _vectors(store_run)),
            log2(upcast // (upcast & -upcast)),
            log2(unroll // (unroll & -unroll)),
            log2(reduces[-1].size) if reduces else 0,
            log2(_size(reduces)),
            len(reduces),
            log2(1e-3 + sum(load_count(access.strides, tiled) for access in self.loads) / (upcast * unroll)),
            log2(1e-2 + extra_work(self.structure, nest) / (upcast * unroll)),
            log2(1 + sum(_cache_ways(access, tiled) for access in self.loads)),
            log2(store_run),
            log2(store_run / _vectors(store_run)),
            not any(store[loop.origin] == 1 for loop in outputs),
            log2(upcast / store_run),
            log2(_size(threads)),
            sum(loop.origin < threads[0].origin for loop in outputs) if threads else -1,
            log2(max(1, _size(nest.loops) / self.volume)) if nest.tensor_core < 0 else 0,
            log2(nest.product("WARP", "LOCAL")),
            log2(nest.product("GROUP_REDUCE")),
            log2(nest.product("GLOBAL") * nest.workgroup),
            nest.tensor_core >= 0,
            _lane_stride(store, lanes),
            outputs != sorted(outputs, key=lambda loop: loop.origin),
        ]
        for access in self.operands:
            row += _operand(access, upcasts, unrolls, reduces, outputs, lanes)
        return row

    def _elements(self, access: Access) -> int:
        axes = [(axis.size, stride) for axis, stride in zip(self.structure.axes, access.strides) if stride]
        return min(math.prod(size for size, _ in axes), 1 + sum((size - 1) * stride for size, stride in axes))


def _operand(
    access: Access,
    upcasts: list[Loop],
    unrolls: list[Loop],
    reduces: list[Loop],
    outputs: list[Loop],
    lanes: list[Loop],
) -> list[float]:
    strides, tiled = access.strides, upcasts + unrolls
    moving = [loop for loop in tiled if strides[loop.origin]]
    elements, run = _size(moving), run_length(strides, tiled)
    row_stride = min([s for loop in moving if (s := strides[loop.origin] * loop.step) >= run > 0 and s > 1], default=0)
    inner_stride = strides[reduces[-1].origin] * reduces[-1].step if reduces else 0
    panel = elements * _size([loop for loop in reduces if strides[loop.origin]])
    # What is read before any of it is read again: all the loops inside the innermost one that this operand ignores.
    streamed = panel
    for loop in reversed(outputs):
        if not strides[loop.origin]:
            break
        streamed *= loop.size
    return [
        log2(elements),
        log2(load_count(strides, tiled)),
        log2(run),
        log2(run_length(strides, upcasts)),
        log2(run_length(strides, unrolls)),
        log2(max(1, elements / run)),
        log2(1 + row_stride * access.itemsize),
        alignment(row_stride * access.itemsize),
        log2(_size([loop for loop in upcasts if strides[loop.origin]])),
        log2(1 + inner_stride * access.itemsize),
        alignment(inner_stride * access.itemsize),
        log2(panel * access.itemsize),
        log2(streamed * access.itemsize),
        log2(_size([loop for loop in tiled if access.masked[loop.origin]])),
        sum(access.masked[loop.origin] for loop in reduces)
        + 0.25 * sum(access.masked[loop.origin] for loop in outputs),
        log2(run / _vectors(run)),
        not any(strides[loop.origin] == 1 for loop in (*outputs, *reduces)),
        _lane_stride(strides, lanes),
        log2(_size([loop for loop in lanes if not strides[loop.origin]])),
    ]


def _size(loops: list[Loop] | tuple[Loop, ...]) -> int:
    size = 1
    for loop in loops:
        size *= loop.size
    return size


def run_length(strides: tuple[int, ...], loops: list[Loop]) -> int:
    """How many neighbouring elements these loops cover."""
    run = 1
    for stride, size in sorted([(strides[loop.origin] * loop.step, loop.size) for loop in loops]):
        if 0 < stride <= run:
            run += stride * (size - 1)
    return run


def _vectors(run: int) -> int:
    """How many registers of 8, 4, 2 or 1 elements it takes to hold a run."""
    return run // 8 + (run % 8).bit_count()


def load_count(strides: tuple[int, ...], tiled: list[Loop]) -> float:
    """tinygrad joins neighbouring loads in fours and twos."""
    run = run_length(strides, tiled)
    return max(1, _size([loop for loop in tiled if strides[loop.origin]]) / math.gcd(run, 4))


def _cache_ways(access: Access, tiled: list[Loop]) -> float:
    """How many of its rows fall in one set of a first-level cache, whose sets repeat every 4 KB."""
    apart = [(access.strides[loop.origin] * loop.step * access.itemsize, loop.size) for loop in tiled]
    rows = [(stride, size) for stride, size in apart if stride >= 512]
    return math.prod([max(1, size * math.gcd(stride, 4096) / 4096) for stride, size in rows]) if rows else 0


def alignment(stride_bytes: int) -> float:
    """Rows a large power of two apart compete for the same cache sets."""
    return min(12, log2(stride_bytes & -stride_bytes)) if stride_bytes else 0


def _lane_stride(strides: tuple[int, ...], lanes: list[Loop]) -> float:
    """The least distance between what two threads of a workgroup touch: small means coalesced."""
    return min(6, log2(min([s for loop in lanes if (s := strides[loop.origin] * loop.step)], default=1)))
