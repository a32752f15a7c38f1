"""A window that slides over a packed image: depthwise and transposed convolutions, first layers, and poolings.

Each pixel is worked out once for a block, with its padding and whatever is fused into it. The inner loop then has no
mask, and a transposed convolution's has only the taps that meet a pixel.
"""

from __future__ import annotations

import functools
import itertools

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.stencils import Stencil, stencil_of
from autotune.compiler.recipes.vector import tasks
from autotune.compiler.recipes.vector.code import LANES
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.stencil_block import MOST_UNROLLED_TAPS, StencilBlocks
from autotune.compiler.recipes.vector.stencil_layout import Layout, row_axis
from autotune.compiler.recipes.vector.writer import MOST_SCRATCH_BYTES, is_clang, round_up, vector_unit
from autotune.model.numbers import Choice, Size

NUMBERS = {
    "axis": Choice((0, 1, 2, 3), default=0, settled=True),  # of the vectors, counted from the output's innermost
    "lanes": Size(LANES, default=4),
    "vectors": Size((1, 2, 3, 4, 8), default=1),  # a tile is this many vectors wide, and has this many rows
    "rows": Size((1, 2, 3, 4, 5, 6, 7, 8), default=4),
    "block": Size((2, 4, 8, 16, 32, 64, 128), default=4),  # the scratch that a block aims for, in units of 1,024 floats
    "grain": tasks.GRAIN,
}
_MOST_STRIDE = 4  # along the vectors
_FEW_CHANNELS, _SMALL_WINDOW = 4, 9
_BUSY = 8  # multiply-adds that have to be under way at once


def first_tries(loops: KernelLoops) -> FirstTries:
    if stencil := stencil_of(loops):
        promise = 1.1 if is_the_best_kind(stencil) else 0.1
        for numbers, share in _starts(stencil):
            yield from tasks.with_and_without(loops, numbers, promise * share)


def build(loops: KernelLoops, axis: int, lanes: int, vectors: int, rows: int, block: int, grain: int) -> VectorSource:
    if not (stencil := stencil_of(loops)):
        raise Unfit("it is not one reduction over a sliding window")
    if axis >= len(loops.outputs) or not _takes_vectors(stencil, along := loops.outputs[-1 - axis]):
        raise Unfit("its vectors cannot lie along that axis")
    code = tasks.writer(stencil.loops, lanes, grain)
    blocks = StencilBlocks(code, Layout.within(block << 10, stencil, along, lanes, rows), vectors)
    operations = int(volume(loops.outputs) * (2 * stencil.terms + 1))
    with code.phase(operations, blocks) if isinstance(code, tasks.TaskWriter) else blocks.loop(0, blocks.count):
        blocks.write()
    return code.source("stencil")


def is_the_best_kind(stencil: Stencil) -> bool:
    """Not for a convolution of many channels, which `tiles` blocks for the cache, nor for its weights' gradient."""
    if any(size(each.tap) > 2 * size(each.output) for each in stencil.windows) or not _starts(stencil):
        return False
    if stencil.is_transposed:
        return True
    if all(each.stride >= size(each.tap) for each in stencil.windows):  # no pixel is used twice
        return False
    if stencil.terms <= _SMALL_WINDOW and _suits_the_default(stencil):
        return False
    return volume(stencil.channels) <= _FEW_CHANNELS or volume(stencil.filters) <= _FEW_CHANNELS


def _suits_the_default(stencil: Stencil) -> bool:
    """Packing does not pay for a pooling that needs none, or where a long stride skips most of the pixels."""
    longest, image = max(each.stride for each in stencil.windows), stencil.image
    is_packed = image.op is Ops.INDEX and image.dtype == dtypes.float32 and image.src[1].op is not Ops.WHERE
    return longest > 2 or (longest == 1 and is_packed and stencil.weights is None)


@functools.lru_cache(maxsize=16)
def _starts(stencil: Stencil) -> list[tuple[dict[str, int], float]]:
    """Numbers for each of the two likeliest axes, with how much they promise."""
    widest, registers = vector_unit(stencil.loops.renderer)
    innermost = zip(NUMBERS["axis"].values, stencil.loops.outputs[::-1])
    axes = {at: axis for at, axis in innermost if _takes_vectors(stencil, axis)}
    ways = (min((_cost(stencil, axes[at], lanes), at, lanes) for lanes in LANES if lanes <= widest) for at in axes)
    best, found = sorted(ways)[:2], []
    for cost, at, lanes in best:
        vectors, rows = _tile(stencil, axes[at], lanes, registers)
        block = _block(stencil, axes[at])
        if 4 * Layout.within(block << 10, stencil, axes[at], lanes, rows).floats < MOST_SCRATCH_BYTES * 3 // 4:
            numbers = {"axis": at, "lanes": lanes, "vectors": vectors, "rows": rows, "block": block}
            found.append((numbers, (best[0][0] / cost) ** 4))
    return found


def _block(stencil: Stencil, along: UOp) -> int:
    """Planes of one channel stay in the first-level cache. Others are cut at more cost, and get the second."""
    if volume(stencil.channels) > 16:
        return 128
    return 32 if stencil.filters or stencil.is_transposed or not stencil.window_of(along) else 4


def _takes_vectors(stencil: Stencil, axis: UOp) -> bool:
    window = stencil.window_of(axis)
    return size(axis) >= LANES[0] and (not window or window.stride <= _MOST_STRIDE)


def _cost(stencil: Stencil, along: UOp, lanes: int) -> float:
    """Roughly, in cycles for an output. A copy that is not along memory takes one for each number."""
    loops, window, outputs = stencil.loops, stencil.window_of(along), volume(stencil.loops.outputs)
    length = -(-size(along) // stencil.spread(along))
    is_shuffled = window and window.stride > 1 and row_axis(stencil, along) not in stencil.filters
    cost = (1.2 if is_shuffled else 0.6) * stencil.terms * -(-length // lanes) / length * (1 + lanes / 64)
    if along not in stencil.filters:
        step = loops.step(stencil.image.substitute({window.pixel: along}) if window else stencil.image, along)
        cost += (1.5 if step else 1 / lanes) * volume(stencil.image.ranges) / outputs
    if stencil.weights is not None and along in stencil.weights.ranges:
        cost += volume(stencil.weights.ranges) / outputs
    return cost + (along is not loops.outputs[-1] or stencil.spread(along) > 1)


def _tile(stencil: Stencil, along: UOp, lanes: int, registers: int) -> tuple[int, int]:
    """The vectors and rows that the registers hold, and that take least time for the loads and the waste they bring."""
    down = row_axis(stencil, along)
    window, columns = stencil.window_of(down), -(-size(along) // (stencil.spread(along) * lanes))
    height = 1 if down is None else -(-size(down) // stencil.spread(down))
    taps = size(window.tap) if window and window.spread == 1 and size(window.tap) <= MOST_UNROLLED_TAPS else 1
    has_vector_weights = stencil.weights is not None and along in stencil.weights.ranges

    def time(tile: tuple[int, int]) -> float:
        vectors, rows = tile
        weights = taps * (vectors if has_vector_weights else 1)
        if vectors * rows + (weights if window else vectors) + 1 > registers or vectors > columns or rows > height:
            return float("inf")

        def of_one(wide: int) -> float:
            pixels = wide * (min(rows * taps, window.stride * (rows - 1) + taps) if window else 1)
            loads = pixels + (weights if window else rows)
            return max(wide * rows, _BUSY) * taps + loads / 2 if wide else 0

        return (columns // vectors * of_one(vectors) + of_one(columns % vectors)) * round_up(height, rows) / rows

    return min(itertools.product(NUMBERS["vectors"].values, NUMBERS["rows"].values), key=time)


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
