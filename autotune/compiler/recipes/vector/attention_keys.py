"""One-pass attention for a few queries and many keys, as when a language model decodes. The keys are split into tasks.

The first phase leaves a peak, a total and weighted sums for each query and run of keys. The second joins them in order.
Where the runs end depends on the kernel alone, so the bits are the same on any number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.vector.attention_rows import LOWEST, AttentionWriter
from autotune.compiler.recipes.vector.tasks import MOST_SHARED_BYTES
from autotune.compiler.recipes.vector.values import (
    FLOAT,
    LONG,
    Index,
    Int,
    Pointer,
    Scalar,
    Vector,
    divided_up,
    floats,
    least,
)
from autotune.compiler.recipes.vector.writer import Span, count, most, round_up

_SHORTEST_RUN, _MOST_RUNS = 256, 128
_MOST_SUMS = 8  # vectors of them in registers
_MOST_WIDENINGS = 2  # of one float16 key. For more queries it is widened once, into scratch
_Row = Callable[[Index], Vector]  # a key or a value: its vectors by number


class SplitKeys:
    def __init__(self, code: AttentionWriter, keys: int, most_rows: int) -> None:
        """A block has about `keys` of them. At most `most_rows` queries share those."""
        self._most_rows = most_rows
        self._code, lanes = code, code.lanes
        self._block = block = round_up(keys, lanes)
        self._head, self._value_head = (round_up(each, lanes) for each in (code.axes.head, code.axes.value_head))
        self._pitch = self._value_head + 2 * lanes  # of a state: its sums, its peak in each lane, and its lanes' totals
        all_rows = most(code.batch) * most_rows
        most_runs = max(1, min(_MOST_RUNS, MOST_SHARED_BYTES // (4 * self._pitch * all_rows + 64)))
        self._run = round_up(max(_SHORTEST_RUN, -(-code.keys.most // most_runs)), block)
        self._runs, self._most_runs = divided_up(code.keys.count, self._run), -(-code.keys.most // self._run)
        self._states = code.shared(all_rows * self._most_runs * self._pitch)
        self._queries = code.reserve(floats("queries"), most_rows * self._head)
        self._scores = code.reserve(floats("scores"), block)

    def write(self, only_if: Int | None = None) -> None:
        code, runs = self._code, self._runs
        tasks = code.tasks(count(code.batch) * runs, most(code.batch) * self._most_runs, only_if)
        with code.phase(code.operations, tasks), code.at(code.batch, tasks.number // runs):
            self._weigh_a_run(tasks.number)
        every_row = [*code.batch, *code.rows]
        rows = code.tasks(count(every_row), most(code.batch) * self._most_rows, only_if)
        with code.phase(rows.most * self._most_runs * self._pitch, rows), code.at(every_row, rows.number):
            self._join(rows.number)

    def _state(self, task: Index, row: Index) -> Pointer[Vector]:
        code = self._code
        return code.let((self._states + (task * count(code.rows) + row) * self._pitch).to(code.vector), "state")

    def _weigh_a_run(self, task: Int) -> None:
        code, nodes, sums = self._code, self._code.nodes, self._value_head // self._code.lanes
        with code.scope(), code.each(code.rows):
            row = code.position(code.rows)
            self._copy("find_query", nodes.query, code.dots, self._queries + row * self._head)
            self._clear(state := self._state(task, row))
            code.set(state[sums], LOWEST)
        start = code.let(task % self._runs * self._run, "first_of_run")
        end = code.let(least(start + self._run, code.keys.count), "end_of_run")
        with code.loop("first_key", end, self._block, start) as first:
            keys = Span(code.keys.axis, first, code.let(least(self._block, end - first), "key_count"), self._block)
            key, value = (
                self._rows("key", nodes.key, code.dots, keys),
                self._rows("value", nodes.value, code.values, keys),
            )
            with code.each(code.rows):
                row = code.position(code.rows)
                state = self._state(task, row)
                self._find_scores(keys, key, (self._queries + row * self._head).to(code.vector))
                self._add_values(keys, value, state, self._weigh(keys, state[sums], state[sums + 1]))

    def _rows(self, name: str, node: UOp, along: Sequence[Span], keys: Span) -> Callable[[Index], _Row]:
        """A block's keys or values, by their number in it. They are copied unless they can be read where they lie."""
        code, length = self._code, round_up(most(along), self._code.lanes)
        load = node.src[0] if node.op is Ops.CAST and node.dtype == dtypes.float32 else node
        is_cheap = load.dtype == dtypes.float32 or (load.dtype == dtypes.float16 and self._most_rows <= _MOST_WIDENINGS)
        if is_cheap and len(along) == 1 and length == along[0].most and _is_contiguous(load, along[0].axis):
            first = load.src[1].substitute({along[0].axis: along[0].axis.const_like(0)}, walk=True)
            stored = code.vector.like(load.dtype, as_stored=True)

            def in_place(number: Index) -> _Row:
                offset = code.variable(LONG)
                with code.scope():
                    code.define(code.index(keys.axis), keys.first + number)
                    code.evaluate(f"find_{name}_offset", first, offset)
                row = code.let((code.buffer(load.src[0]) + offset).to(stored))
                return lambda at: code.vector.convert(row[at])

            return in_place
        copies = code.reserve(floats(f"{name}s"), self._block * length)
        with code.each([keys]):
            self._copy(f"find_{name}", node, along, copies + code.position([keys]) * length)
        return lambda number: code.let((copies + number * length).to(code.vector)).__getitem__

    def _copy(self, name: str, node: UOp, along: Sequence[Span], row: Pointer[Scalar]) -> None:
        """With zeros up to a whole vector."""
        code = self._code
        code.copy_row(name, node, along, row)
        for at in range(most(along), round_up(most(along), code.lanes)):
            code.set(row[at], 0.0)

    def _find_scores(self, keys: Span, key: Callable[[Index], _Row], query: Pointer[Vector]) -> None:
        """A vector of keys at a time. Past the block's end it takes the last key again, and then masks that."""
        code, lanes, scores = self._code, self._code.lanes, self._scores
        with code.loop("row", keys.count, lanes, unroll=False) as row:
            rows = [key(code.let(least(row + at, keys.count - 1))) for at in range(lanes)]
            dots = [code.variable(code.vector, start=0.0) for _ in rows]
            with code.loop("term", self._head // lanes) as term:
                for dot, its_key in zip(dots, rows):
                    code.add(dot, query[term] * its_key(term))
            while len(dots) > 1:
                dots = [code.let(self._pairs_added(a, b)) for a, b in zip(dots[::2], dots[1::2])]
            code.set((scores + row).to(code.vector)[0], dots[0])
        with code.each([keys], vectorise=True):
            code.score(scores[code.position([keys])])
        with code.loop("row", divided_up(keys.count, lanes) * lanes, start=keys.count, unroll=False) as row:
            code.set(scores[row], -math.inf)

    def _pairs_added(self, first: Vector, second: Vector) -> Vector:
        even, odd = (first.shuffled(range(start, 2 * self._code.lanes, 2), second) for start in (0, 1))
        return even + odd

    def _weigh(self, keys: Span, old_peak: Vector, total: Vector) -> Vector:
        """Turn the scores into weights under the new peak. Returns what earlier weights must be multiplied by."""
        code, lanes, scores = self._code, self._code.lanes, self._scores.to(self._code.vector)
        peak = code.variable(code.vector, "peak", old_peak)
        with code.loop("at", divided_up(keys.count, lanes)) as at:
            code.set(peak, code.larger(peak, scores[at]))
        for apart in (1 << bit for bit in range(lanes.bit_length() - 1)):
            code.set(peak, code.larger(peak, peak.shuffled([lane ^ apart for lane in range(lanes)])))
        fade = code.let(code.weight(old_peak, peak), "fade")
        code.set(old_peak, peak)
        code.set(total, total * fade)
        with code.loop("at", divided_up(keys.count, lanes), unroll=False) as at:
            code.set(scores[at], code.weight(scores[at], peak))
            code.add(total, scores[at])
        return fade

    def _add_values(self, keys: Span, value: Callable[[Index], _Row], state: Pointer[Vector], fade: Vector) -> None:
        code, vectors = self._code, self._value_head // self._code.lanes
        for first, taken in code.pieces("column", Span(keys.axis, 0, vectors, vectors), _MOST_SUMS):
            assert isinstance(taken, int)
            sums = [code.variable(code.vector, start=0.0) for _ in range(taken)]
            with code.loop("row", keys.count, unroll=False) as row:
                weight, its_value = code.let(self._scores[row]), value(row)
                for at, each in enumerate(sums):
                    code.add(each, weight * its_value(first + at))
            for at, each in enumerate(sums):
                code.set(state[first + at], state[first + at] * fade + each)

    def _join(self, number: Int) -> None:
        code, sums, rows = self._code, self._value_head // self._code.lanes, count(self._code.rows)
        first_task, row = code.let(number // rows * self._runs, "first_task"), code.let(number % rows, "row")
        joined = code.reserve(floats("joined"), self._pitch)
        self._clear(vectors := joined.to(code.vector))
        peak = code.variable(code.vector, "peak", LOWEST)
        with code.loop("run_number", self._runs) as run:
            code.set(peak, code.larger(peak, self._state(first_task + run, row)[sums]))
        with code.loop("run_number", self._runs, unroll=False) as run:
            state = self._state(first_task + run, row)
            fade = code.let(code.weight(state[sums], peak), "fade")
            with code.loop("at", sums) as at:
                code.add(vectors[at], state[at] * fade)
            code.add(vectors[sums + 1], state[sums + 1] * fade)
        total = code.variable(FLOAT, "total", 0.0)
        with code.loop("at", code.lanes) as at:
            code.add(total, vectors[sums + 1][at])
        is_finite = code.magnitude(joined, self._value_head) < math.inf
        code.finish_row(joined, 1, peak[0], total, is_finite < 1)

    def _clear(self, state: Pointer[Vector]) -> None:
        with self._code.loop("at", self._pitch // self._code.lanes) as at:
            self._code.set(state[at], 0.0)


def _is_contiguous(load: UOp, axis: UOp) -> bool:
    if load.op is not Ops.INDEX or any(node.op is Ops.WHERE for node in load.src[1].toposort()):
        return False
    return [term for term in load.src[1].split_uop(Ops.ADD) if axis in term.ranges] == [axis]
