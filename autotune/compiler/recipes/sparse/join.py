"""Find the terms whose keys equal an output's in a hash table, and not by comparing every pair.

That is how `sort`, `topk` and `cummax` recover their indices. Terms with equal keys share one partial result, so ties
cost nothing. A NaN equals nothing, and the two zeros are equal.
"""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import sparse_reductions
from autotune.compiler.kernel.sparse_reductions import Join
from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.sparse import cells
from autotune.compiler.recipes.vector import tasks
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.values import (
    INT,
    UNSIGNED_LONG,
    Int,
    Pointer,
    Scalar,
    choose,
    either,
    floats,
    least,
)
from autotune.compiler.recipes.vector.writer import MOST_SCRATCH_BYTES, Blocks, Writer, is_clang, vector_unit
from autotune.model.numbers import Size

NUMBERS = {"slots": Size((2, 4, 8, 16), default=2), "grain": tasks.GRAIN}  # `slots` of the table, for each term
_LEAST_TERMS, _LEAST_LOOKUPS = 128, 64  # with fewer, comparing vectors of pairs may be as fast
_MOST_BYTES = 64 << 20  # of a kernel without tasks
_CACHED_BYTES = 512 << 10
_TASK = 4096  # outputs, at least
_MIXER = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio
_EMPTY = -1


def pays(total: UOp) -> bool:
    found = sparse_reductions.join(total)
    return found is not None and size(total.src[1]) >= _LEAST_TERMS and volume(found.axes) >= _LEAST_LOOKUPS


def first_tries(loops: KernelLoops) -> FirstTries:
    if any(map(pays, loops.reductions)):
        join = _join(loops)
        slots = next((each for each in (8, 4) if _bytes(join, each) <= _CACHED_BYTES), 2)
        has_tasks = volume(loops.outputs) > volume(join.axes) and _bytes(join, slots) < MOST_SCRATCH_BYTES - 256
        if _bytes(join, slots) < _MOST_BYTES:
            yield from cells.with_and_without_tasks({"slots": slots}, 4 * volume(loops.outputs) * has_tasks, 2.0)


def build(loops: KernelLoops, slots: int, grain: int) -> VectorSource:
    join, code = _join(loops), tasks.writer(loops, vector_unit(loops.renderer)[0], grain)
    if not grain:
        code.most_scratch_bytes = _MOST_BYTES
    used = [axis for axis in loops.outputs if axis not in join.axes and axis in join.total.ranges]
    lookups = [*join.axes, *(axis for axis in loops.outputs if axis not in join.total.ranges)]
    terms, tables = code.whole(join.total.src[1]), max(1, _TASK // volume(lookups))
    with code.output_blocks(Blocks(used, tables), tables) as spans, code.each(spans), code.scope():
        table, taken = _Table(code, join, slots * terms.most), code.variable(INT, "taken", 0)
        with code.each([code.whole(axis) for axis in lookups]):
            end = terms.count if join.end is None else least(cells.position(code, "end_of", join.end), terms.count)
            with code.loop_while(taken, taken < end, 1):
                code.define(code.index(terms.axis), taken)
                table.add(taken)
            cells.finish(code, {join.total: table.look_up()})
    return code.source("join")


def _join(loops: KernelLoops) -> Join:
    if len(loops.reductions) != 1 or not (found := sparse_reductions.join(loops.reductions[0])):
        raise Unfit("it is not one reduction over the terms that equal a key")
    return found


def _bytes(join: Join, slots: int) -> int:
    return size(join.total.src[1]) * (4 * slots + cells.held_as(join.total).itemsize)


class _Table:
    """With linear probing. A slot holds the number of the first term that had its keys, and the result lies there."""

    def __init__(self, code: Writer, join: Join, length: int) -> None:
        self._code, self._join, self._length = code, join, length
        self._slots = code.reserve(floats("slots"), length).to(INT)
        # The result of no terms comes first, where an empty slot finds it.
        self._results = cells.array_of(code, "results", join.total, size(join.total.src[1]) + 1) + 1
        with code.loop("at", length) as at:
            code.set(self._slots[at], _EMPTY)
        with code.loop("at", size(join.total.src[1]), start=_EMPTY) as at:
            cells.start(code, "join", join.total, self._results + at, join.start)

    def add(self, term: Int) -> None:
        code, join = self._code, self._join
        keys = [cells.value(code, f"term_key{at}", ours) for at, (ours, _) in enumerate(join.keys)]
        nans = [key.differs_from(key) for key, (node, _) in zip(keys, join.keys) if dtypes.is_float(node.dtype)]
        with code.when(either(*nans) < 1 if nans else True):
            slot = self._slot_of(keys)
            code.set(slot, choose(INT, slot.differs_from(_EMPTY), slot, term))
            cells.add(code, "join", join.total, join.term, self._results + slot)

    def look_up(self) -> Pointer[Scalar]:
        """The address of the present output's result."""
        keys = [cells.value(self._code, f"output_key{at}", theirs) for at, (_, theirs) in enumerate(self._join.keys)]
        return self._results + self._slot_of(keys)

    def _slot_of(self, keys: Sequence[Scalar]) -> Int:
        """The one that has these keys, or else an empty one. At most half of them are ever taken."""
        code, join = self._code, self._join
        mixed = code.variable(UNSIGNED_LONG, start=0)
        for key, (node, _) in zip(keys, join.keys):
            bits = code.variable(UNSIGNED_LONG, start=0 if dtypes.is_float(node.dtype) else key)
            if dtypes.is_float(node.dtype):
                with code.when(key.differs_from(0)):
                    code.do("__builtin_memcpy", bits.address, key.address, cells.held_as(node).itemsize)
            code.set(mixed, (mixed + bits) * _MIXER)
            code.set(mixed, mixed.combined("^", mixed >> 32) * _MIXER)
        at = code.variable(INT, start=(mixed >> 32) * self._length >> 32)
        with code.scope(f"while ({self._slots[at].differs_from(_EMPTY).text})"):
            there = {join.total.src[1]: self._slots[at]}
            held = [cells.value(code, f"term_key{n}", ours, there) for n, (ours, _) in enumerate(join.keys)]
            with code.when(either(*(a.differs_from(b) for a, b in zip(held, keys))) < 1):
                code.line("break;")
            code.set(at, choose(INT, at + 1 < self._length, at + 1, 0))
        return self._slots[at]


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
