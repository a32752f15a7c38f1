"""One-pass attention for many queries. Each lane of a vector holds one query, so a softmax never crosses lanes.

A strip is the few vectors of queries that one tile of registers spans. A task takes some strips through all the keys, a
block at a time, and keeps a running maximum and sum for each query.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel.attention import Attention
from autotune.compiler.recipes.vector import packing
from autotune.compiler.recipes.vector.attention_rows import LOWEST, AttentionWriter
from autotune.compiler.recipes.vector.values import (
    FLOAT,
    INT,
    Index,
    Int,
    Pointer,
    Scalar,
    Vector,
    divided_up,
    floats,
    is_multiple,
    least,
)
from autotune.compiler.recipes.vector.writer import Span, count, most, round_up

_UNDERFLOW = -151.0  # 2 to any lower power is 0 as a float
_LARGEST_DOT = 1e30


@dataclass(frozen=True)
class _Strip:
    """Queries, by their number among all that share the keys."""

    first: Int
    count: Index


class QueryTiles:
    def __init__(self, code: AttentionWriter, vectors: int, height: int, keys: int, strips: int) -> None:
        """A tile is `vectors` of queries by `height` keys. A block has `keys` of them, and a task has `strips`."""
        self._code, self._vectors, self._height, self._block = code, vectors, height, round_up(keys, height)
        self._width = width = vectors * code.lanes
        self._head, self._value_head = head, value_head = code.axes.head, code.axes.value_head
        self._most_strips = -(-most(code.rows) // width)
        self._strips = strips = -(-self._most_strips // -(-self._most_strips // strips))  # in even shares
        self._skips = _can_skip(code.nodes)
        self._all_queries = code.reserve(floats("queries"), strips * head * width)
        self._all_sums = code.reserve(floats("sums"), strips * value_head * width)
        self._all_peaks, self._all_totals = (code.reserve(floats(name), strips * width) for name in ("peaks", "totals"))
        self._keys = code.reserve(floats("keys"), self._block * head)
        self._values = code.reserve(floats("values"), self._block * value_head)
        self._scores = code.reserve(floats("scores"), round_up(self._block, code.lanes) * width)

    def write(self, only_if: Int | None = None) -> None:
        code, strips = self._code, self._strips
        all_strips = divided_up(count(code.rows), self._width)
        shares, most_shares = divided_up(all_strips, strips), -(-self._most_strips // strips)
        tasks = code.tasks(count(code.batch) * shares, most(code.batch) * most_shares, only_if)
        with code.phase(code.operations, tasks), code.at(code.batch, tasks.number // shares):
            self._first = code.let(tasks.number % shares * strips, "first_strip")
            self._taken = code.let(least(strips, all_strips - self._first), "strips")
            with self._each_strip() as queries:
                self._start(queries)
            if self._skips:
                size = code.magnitude(self._all_queries, self._taken * (self._head * self._width))
                self._query_size = code.let(size, "query_size")
            with code.loop("first_key", code.keys.count, self._block) as first:
                is_even = is_multiple(code.keys.count, self._block)
                taken = self._block if is_even else code.let(least(self._block, code.keys.count - first), "key_count")
                self._take_in(Span(code.keys.axis, first, taken, self._block))
            with self._each_strip() as queries:
                self._finish(queries)

    @contextlib.contextmanager
    def _each_strip(self) -> Iterator[_Strip]:
        code, width, rows = self._code, self._width, count(self._code.rows)
        with code.loop("strip", self._taken, unroll=False) as strip:
            self._strip_queries = self._all_queries + strip * (self._head * width)
            self._sums = self._all_sums + strip * (self._value_head * width)
            self._peaks, self._totals = self._all_peaks + strip * width, self._all_totals + strip * width
            first, is_even = code.let((self._first + strip) * width, "first_query"), is_multiple(rows, width)
            yield _Strip(first, width if is_even else code.let(least(width, rows - first), "query_count"))

    @contextlib.contextmanager
    def _each_query(self, queries: _Strip) -> Iterator[Int]:
        code = self._code
        with code.loop("lane", queries.count, unroll=False) as lane, code.at(code.rows, queries.first + lane):
            yield lane

    def _start(self, queries: _Strip) -> None:
        code = self._code
        self._fill(self._peaks, 1, LOWEST)
        self._fill(self._totals, 1, 0.0)
        self._fill(self._sums, self._value_head, 0.0)
        if isinstance(queries.count, Int):
            with code.when(queries.count < self._width):
                self._fill(self._strip_queries, self._head, 0.0)
        with self._each_query(queries) as lane:
            code.copy_row("find_query", code.nodes.query, code.dots, self._strip_queries + lane, self._width)

    def _take_in(self, keys: Span) -> None:
        code, head, value_head = self._code, self._head, self._value_head
        with code.each([keys]):
            code.copy_row("find_key", code.nodes.key, code.dots, self._keys + code.position([keys]) * head)
            code.copy_row(
                "find_value", code.nodes.value, code.values, self._values + code.position([keys]) * value_head
            )
        if self._skips:
            key_size = code.magnitude(self._keys, keys.count * head)
            bound = code.let(self._query_size * key_size * (2.0 * head), "bound")
            is_tame = (bound < _LARGEST_DOT) & (code.magnitude(self._values, keys.count * value_head) < math.inf)
            is_tame = code.let(is_tame, "is_tame")
        with self._each_strip() as queries:
            has_weight: Int | bool = self._has_weight(queries, keys, bound, is_tame) if self._skips else True
            with code.when(has_weight):
                self._find_scores(queries, keys)
                self._add_values(keys, self._weigh(keys))

    def _has_weight(self, queries: _Strip, keys: Span, bound: Scalar, is_tame: Int) -> Int:
        """False if every weight of this block would be 0, whatever its dot products within the bound are.

        The default multiplies masked values by 0 and adds minus infinity to masked scores. So a block with an infinity
        or a NaN in it is never left out. The last query goes first, since a causal mask hides the least from it.
        """
        code, limit = self._code, _UNDERFLOW / float(self._code.nodes.rate.arg)
        hidden, lane = code.variable(INT, "is_hidden", is_tame), INT.named("lane")
        with code.loop_while(lane, hidden & (lane > -1), -1, queries.count - 1, unroll=False):
            peak = code.let(self._peaks[lane], "peak")
            with code.at(code.rows, queries.first + lane), code.each([keys], vectorise=True):
                for name, dot in (("high", bound), ("low", -bound)):
                    code.score(score := code.variable(FLOAT, name, dot))
                    code.set(hidden, hidden & (score - peak < limit))
        return hidden < 1

    def _find_scores(self, queries: _Strip, keys: Span) -> None:
        """The last tile may run past the block's keys. What it makes of them is not read."""
        code = self._code
        with code.loop("row", keys.count, self._height, unroll=False) as row:
            first = self._keys + row * self._head
            dots = self._tile(self._height, lambda at, d: first[d + at * self._head], self._strip_queries, self._head)
            for (at, vector), dot in dots.items():
                code.set(self._vector(self._scores, row + at, vector), dot)
        loads = (node for node in _beside_the_dot(code.nodes) if node.op is Ops.INDEX)
        *outer, inner = code.rows
        has_rows = any(code.loops.stride(each, keys.axis) == 1 < code.loops.stride(each, inner.axis) for each in loads)
        if has_rows or (outer and not is_multiple(inner.count, self._width)):
            self._score_along_keys(queries, keys)
            return
        with code.at(outer, queries.first // inner.count):
            start = queries.first % inner.count if outer else queries.first
            self._score_along_queries(Span(inner.axis, start, queries.count, self._width), keys)

    def _score_along_keys(self, queries: _Strip, keys: Span) -> None:
        """For a stored mask or bias, which has a row for each query, and for a strip that spans several heads.

        Turning the block there and back costs less than a gather.
        """
        code, lanes, width = self._code, self._code.lanes, self._width
        pitch = round_up(self._block, lanes)
        turned = code.reserve(floats("turned"), width * pitch)
        with code.loop("row", keys.count, lanes, unroll=False) as row, code.loop("lane", width, lanes) as lane:
            packing.transpose(code, turned + lane * pitch + row, pitch, self._scores + row * width + lane, width)
        with self._each_query(queries) as lane, code.each([keys], vectorise=True):
            code.score(turned[lane * pitch + code.position([keys])])
        with code.loop("row", keys.count, lanes, unroll=False) as row, code.loop("lane", width, lanes) as lane:
            packing.transpose(code, self._scores + row * width + lane, width, turned + lane * pitch + row, pitch)

    def _score_along_queries(self, queries: Span, keys: Span) -> None:
        code, width = self._code, self._width

        def score(queries: Span) -> None:
            with code.each([keys, queries], vectorise=True):
                code.score(self._scores[code.position([keys]) * width + code.position([queries])])

        if isinstance(queries.count, int):
            score(queries)
            return
        with code.when(queries.count < width):
            score(queries)
        with code.otherwise():
            score(Span(queries.axis, queries.first, width, width))

    def _weigh(self, keys: Span) -> list[Vector]:
        """Turn the scores into weights under the new peaks. Returns what earlier weights must be multiplied by."""
        code, across = self._code, range(self._vectors)
        peaks = [code.variable(code.vector, start=self._vector(self._peaks, 0, at)) for at in across]
        with code.loop("row", keys.count) as row:
            for at in across:
                code.set(peaks[at], code.larger(peaks[at], self._vector(self._scores, row, at)))
        totals = [code.variable(code.vector, start=0.0) for _ in across]
        with code.loop("row", keys.count, unroll=False) as row:
            for at in across:
                score = self._vector(self._scores, row, at)
                code.set(score, code.weight(score, peaks[at]))
                code.add(totals[at], score)
        fades = [code.let(code.weight(self._vector(self._peaks, 0, at), peaks[at])) for at in across]
        for at in across:
            code.set(self._vector(self._peaks, 0, at), peaks[at])
            code.set(total := self._vector(self._totals, 0, at), total * fades[at] + totals[at])
        return fades

    def _add_values(self, keys: Span, fades: list[Vector]) -> None:
        code, value_head = self._code, self._value_head
        for row, height in code.pieces("row", Span(keys.axis, 0, value_head, value_head), self._height):
            assert isinstance(height, int)
            first = self._values + row
            sums = self._tile(height, lambda at, key: first[key * value_head + at], self._scores, keys.count)  # noqa: B023
            for (at, vector), new in sums.items():
                code.set(old := self._vector(self._sums, row + at, vector), old * fades[vector] + new)

    def _finish(self, queries: _Strip) -> None:
        code = self._code
        is_finite = code.let(code.magnitude(self._sums, self._value_head * self._width) < math.inf, "is_finite")
        with self._each_query(queries) as lane:
            code.finish_row(self._sums + lane, self._width, self._peaks[lane], self._totals[lane], is_finite < 1)

    def _tile(
        self, height: int, number: Callable[[int, Int], Scalar], rows: Pointer[Scalar], terms: Index
    ) -> dict[tuple[int, int], Vector]:
        """Sums of `number(at, term)` times that term's row of vectors, by `at` and vector."""
        code, across = self._code, range(self._vectors)
        sums = {(at, vector): code.variable(code.vector, start=0.0) for at in range(height) for vector in across}
        code.pragma("clang loop unroll_count(4)")
        with code.loop("term", terms) as term:
            loaded = [code.let(self._vector(rows, term, vector)) for vector in across]
            for at in range(height):
                factor = code.let(number(at, term))
                for vector in across:
                    code.add(sums[at, vector], factor * loaded[vector])
        return sums

    def _vector(self, rows: Pointer[Scalar], row: Index, at: int) -> Vector:
        return rows.to(self._code.vector)[row * self._vectors + at]

    def _fill(self, rows: Pointer[Scalar], length: int, value: float) -> None:
        with self._code.loop("at", length * self._vectors) as at:
            self._code.set(rows.to(self._code.vector)[at], value)


def has_mask(nodes: Attention) -> bool:
    """Whether the score depends on the key other than through the dot product."""
    return nodes.key_axis in _beside_the_dot(nodes)


def _beside_the_dot(nodes: Attention) -> list[UOp]:
    return list(nodes.score.toposort(lambda node: node is not nodes.dot))


def _can_skip(nodes: Attention) -> bool:
    return has_mask(nodes) and _is_monotonic(nodes.score, nodes.dot)


def _is_monotonic(node: UOp, dot: UOp) -> bool:
    """Whether it lies between its values at any two dots, for each dot between those."""
    if node is dot:
        return True
    varying = [source for source in node.src if dot in source.toposort()]
    if len(varying) != 1 or not dtypes.is_float(varying[0].dtype) or not dtypes.is_float(node.dtype):
        return False
    [inner] = varying
    is_logistic = inner.op is Ops.ADD and inner.src[0].op is Ops.EXP2 and inner.src[1].vmin > 0
    is_one_way = node.op in (Ops.CAST, Ops.ADD, Ops.MUL, Ops.MAX, Ops.WHERE, Ops.EXP2)
    return (is_one_way or (node.op is Ops.RECIPROCAL and is_logistic)) and _is_monotonic(inner, dot)
