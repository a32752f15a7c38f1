"""Attention in one pass, with a running maximum and sum over blocks of keys. The matrix of scores is never stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import attention
from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.vector import tasks
from autotune.compiler.recipes.vector.attention_keys import SplitKeys
from autotune.compiler.recipes.vector.attention_rows import AttentionWriter, Axes
from autotune.compiler.recipes.vector.attention_tiles import QueryTiles, has_mask
from autotune.compiler.recipes.vector.code import LANES
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.values import Int
from autotune.compiler.recipes.vector.writer import count, is_clang, most, vector_unit
from autotune.model.numbers import Size

NUMBERS = {
    "lanes": Size(LANES, default=4, settled=True),
    "vectors": Size((0, 1, 2, 3, 4), default=2),  # of queries in a tile. With 0 the keys are split into tasks instead
    "height": Size((2, 4, 6, 8, 12), default=4),  # keys in a tile
    "keys": Size((16, 32, 48, 64, 96, 128, 192), default=48),  # in a block
    "strips": Size((1, 2, 4, 8, 16, 32), default=8),  # of queries, that a task takes through the keys together
    "grain": Size(tasks.GRAIN.values[1:], default=16, settled=True),
}
_TILES = {(4, 16): (2, 4), (4, 32): (4, 4), (8, 16): (2, 6), (16, 32): (2, 8)}  # by a unit's lanes and registers
_OWN_FLOATS = 1 << 16  # that a task's queries and sums may take, and its keys and values too
_ENOUGH_TASKS, _LONG = 24, 1024
_FEW_QUERIES, _ONE_TASK = 8, 64  # that share their keys: too few to fill a tile, and to fill two tasks of tiles
_SPLIT_BLOCK = 32  # keys, where they are split


def first_tries(loops: KernelLoops) -> FirstTries:
    axes, (lanes, registers) = _axes(loops), vector_unit(loops.renderer)
    vectors, height = _TILES[lanes, registers]
    queries, heads = volume(axes.rows), axes.head + axes.value_head
    is_one_task = volume(axes.batch) == 1 and queries <= _ONE_TASK and size(axes.nodes.key_axis) >= _LONG
    if queries <= _FEW_QUERIES or is_one_task:
        yield {"lanes": lanes, "vectors": 0, "keys": _SPLIT_BLOCK, "grain": 16}, 1.0
        return
    vectors = min(vectors, -(-queries // lanes))
    all_strips = volume(axes.batch) * queries // (vectors * lanes)
    strips = min(16, max(4, all_strips // _ENOUGH_TASKS), _OWN_FLOATS // (heads * vectors * lanes))
    is_short = has_mask(axes.nodes) and size(axes.nodes.key_axis) <= _LONG  # so less of a diagonal block is wasted
    keys = min(48 if is_short else 96, _OWN_FLOATS // heads)
    numbers = {"lanes": lanes, "vectors": vectors, "height": height, "keys": keys, "strips": strips}
    yield KIND.nearest_numbers(numbers), 1.0


def build(
    loops: KernelLoops, lanes: int, vectors: int, height: int, keys: int, strips: int, grain: int
) -> VectorSource:
    code = AttentionWriter(_axes(loops), lanes, grain)
    if not vectors:
        SplitKeys(code, keys, most(code.rows)).write()
    elif not code.rows:
        raise Unfit("no two of its queries share their keys")
    elif isinstance(queries := count(code.rows), Int) and _fewest(code.axes.rows) <= _FEW_QUERIES:
        QueryTiles(code, vectors, height, keys, strips).write(only_if=queries > _FEW_QUERIES)
        SplitKeys(code, _SPLIT_BLOCK, _FEW_QUERIES).write(only_if=queries <= _FEW_QUERIES)
    else:
        QueryTiles(code, vectors, height, keys, strips).write()
    return replace(code.source("attention"), operations=code.operations)


def _fewest(axes: Sequence[UOp]) -> int:
    return math.prod(int(axis.src[0].vmin) for axis in axes)


def _axes(loops: KernelLoops) -> Axes:
    if (found := attention.recognised(loops.ast)) is None:
        raise Unfit("it is not attention")
    return Axes(found, loops)


KIND = Kind("source", is_clang, NUMBERS, first_tries, build, fusion="attention")
