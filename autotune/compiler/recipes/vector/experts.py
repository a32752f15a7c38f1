"""A mixture of experts: group the requests by the matrix that they choose, and unpack it once for each group.

One phase lays the activations out in the order in which weights leave their bytes, and one forms the groups. In the
last, a task has some rows of every matrix, so the work is even however the requests are spread. A panel of rows is
unpacked into the first-level cache, and meets the group's activations a few vectors at a time.

Each weight is worked out in full, and each sum is added in one order whatever its group. So nothing needs repair, and a
token's result does not depend on the other tokens.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, volume
from autotune.compiler.recipes.routing import ChosenMatrix, chosen_matrix
from autotune.compiler.recipes.vector import sums, tasks, unpacking
from autotune.compiler.recipes.vector.code import LANES
from autotune.compiler.recipes.vector.lanes import Row, gathered, kept_as, parts_over
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.units import Numbered, Units
from autotune.compiler.recipes.vector.values import (
    INT,
    Index,
    Int,
    Pointer,
    Scalar,
    Vector,
    either,
    floats,
    least,
)
from autotune.compiler.recipes.vector.writer import (
    CACHE_LINE,
    Blocks,
    Span,
    Writer,
    count,
    is_clang,
    most,
    round_up,
    vector_unit,
)
from autotune.model.numbers import Size

NUMBERS = {
    "lanes": Size(LANES, default=4, settled=True),
    "rows": Size((4, 8, 16), default=4),  # in a panel
    "depth": Size((128, 256, 512, 1024), default=1024),  # the terms in a panel
    "tokens": Size((2, 3, 4, 6), default=3),  # that are multiplied together
    "grain": Size(tasks.GRAIN.values[1:], default=16, settled=True),
}
_TILE_ROWS = 4  # that are multiplied together
_GROUP = 24  # the most requests in one, so that their activations stay in the second-level cache
_BLOCK, _LEAST_IN_A_TASK = 512, 16  # rows
_LEAST_SHARING = 1.5  # requests for a matrix. With fewer, `packed` is faster


def first_tries(loops: KernelLoops) -> FirstTries:
    if (chosen := _only_product(loops)) and is_worth_grouping(chosen):
        lanes, registers = vector_unit(loops.renderer)
        yield {"lanes": lanes, "rows": 4, "depth": 1024, "tokens": 3 if registers == 16 else 6, "grain": 16}, 1.2


def is_worth_grouping(chosen: ChosenMatrix) -> bool:
    """And whether the activations fit in shared scratch, with room for the groups."""
    terms, rows = chosen.product.weights.terms, volume(chosen.rows)
    floats_shared = volume(chosen.product.batch) * (terms + 8 * CACHE_LINE) + volume(chosen.requests) * 2 * _GROUP
    is_large = rows >= _LEAST_IN_A_TASK and terms >= 64
    return is_large and chosen.requests_for_a_matrix >= _LEAST_SHARING and 4 * floats_shared < tasks.MOST_SHARED_BYTES


def build(loops: KernelLoops, lanes: int, rows: int, depth: int, tokens: int, grain: int) -> VectorSource:
    if not (chosen := _only_product(loops)):
        raise Unfit("it is not one product whose matrix is chosen by an index")
    code, total = tasks.TaskWriter(loops, lanes, grain), chosen.product.total
    panels, groups = _Panels(code, chosen, rows, depth, tokens), _Groups(code, chosen)
    panels.lay_out_activations()
    groups.form()
    units = Units(code, Blocks(chosen.rows, _BLOCK, rows), _LEAST_IN_A_TASK, rows, goes_inward=True)
    pitch = round_up(most(units.spans), rows)
    results = code.reserve(code.values_of(total), _GROUP * pitch)
    with code.phase(loops.operations(), units), code.loop("group", groups.count) as group:
        members, size = code.let(groups.members + group * _GROUP, "members"), code.let(groups.sizes[group], "size")
        starts = code.local_array(INT, "starts", _GROUP)
        with code.loop("member", size) as member, code.at(groups.requests, members[member]):
            code.set(starts[member], panels.start_of_activations())
        with code.holding({node: values + members[0] for node, values in groups.keys.items()}):
            panels.multiply(units.spans, starts, size, results, pitch)
        with code.loop("member", size) as member, code.at(groups.requests, members[member]):
            code.addresses[total] = results + member * pitch + code.position(units.spans)
            sums.store(code, sorted(units.spans, key=lambda span: loops.outputs.index(span.axis)))
    return code.source("experts")


def _only_product(loops: KernelLoops) -> ChosenMatrix | None:
    is_alone = len(loops.sums) == 1 and loops.outputs_of(loops.sums[0]) == loops.outputs
    return chosen_matrix(loops, loops.sums[0]) if is_alone else None


class _Groups:
    """Requests go together if they agree in every key: each value of theirs on which the weights depend."""

    def __init__(self, code: tasks.TaskWriter, chosen: ChosenMatrix) -> None:
        self._code, self.requests = code, [code.whole(axis) for axis in chosen.requests]
        limit, nodes = most(self.requests), parts_over(chosen.product.weights, chosen.requests)
        self.keys: dict[UOp, Pointer[Scalar]] = {node: code.shared(2 * limit).to(kept_as(node)) for node in nodes}
        self.count = code.shared(1).to(INT)[0]
        self.sizes, self.members = code.shared(limit).to(INT), code.shared(limit * _GROUP).to(INT)

    def form(self) -> None:
        code = self._code
        with code.phase(1, Numbered(code, 1, 1, 1)):
            formed = code.variable(INT, "formed", 0)
            with code.loop("request", count(self.requests)) as request:
                with code.at(self.requests, request):
                    for at, (node, values) in enumerate(self.keys.items()):
                        code.evaluate(f"key{at}", node, values[request])
                found = code.variable(INT, "found", formed)
                with code.loop("group", formed) as group:
                    first = code.let(self.members[group * _GROUP], "member")
                    differences = (values[first].differs_from(values[request]) for values in self.keys.values())
                    with code.when(either(self.sizes[group] > _GROUP - 1, *differences)):
                        code.line("continue;")
                    code.set(found, group)
                    code.line("break;")
                with code.when(formed <= found):
                    code.set(self.sizes[found], 0)
                    code.set(formed, formed + 1)
                code.set(self.members[found * _GROUP + self.sizes[found]], request)
                code.set(self.sizes[found], self.sizes[found] + 1)
            code.set(self.count, formed)


class _Panels:
    def __init__(self, code: tasks.TaskWriter, chosen: ChosenMatrix, rows: int, depth: int, tokens: int) -> None:
        self._code, self._product, self._weights = code, chosen.product, chosen.product.weights
        self._rows, self._tokens, self._length = rows, tokens, unpacking.step_length(self._weights, code.lanes)
        self._loops = unpacking.loops_over(self._weights, self._length, code.lanes, in_place=False)
        self._steps, self._steps_in_a_panel = self._loops[-1][1], max(1, depth // self._length)
        self._padded = code.lanes * sum((end - first) * len(step.vectors) for first, end, step in self._loops)
        self._depth = min(self._steps_in_a_panel * self._length, self._padded)
        # A cache line is added to each pitch, so that rows do not fall into the same sets of the cache.
        self._pitch, self._laid_pitch = (
            round_up(each, CACHE_LINE) + CACHE_LINE for each in (self._depth, self._padded)
        )
        self._batch = [code.whole(axis) for axis in self._product.batch]
        self._laid = code.shared(most(self._batch) * self._laid_pitch)

    def start_of_activations(self) -> Index:
        """For the present request."""
        return self._code.position(self._batch) * self._laid_pitch

    def lay_out_activations(self) -> None:
        code, vectors = self._code, Units(self._code, Blocks(self._product.batch, 1))
        terms, plain = [code.whole(axis) for axis in self._weights.axes], floats("plain")
        with code.phase(4 * self._weights.terms * vectors.most, vectors), code.each(vectors.spans):
            code.reserve(plain, self._weights.terms)
            with code.each(terms, vectorise=True):
                code.evaluate("activation", self._product.activation, plain[code.position(terms)])
            for first, end, step in self._loops:
                with code.loop("step", end, start=first) as number:
                    laid = (self._laid + self.start_of_activations() + number * self._length).to(code.vector)
                    for at, lanes in enumerate(step.vectors):
                        code.set(laid[at], step.masked(at, gathered(code, plain + number * self._length, lanes)))

    def multiply(
        self, block: Sequence[Span], starts: Pointer[Int], size: Int, results: Pointer[Scalar], pitch: int
    ) -> None:
        """One group's activations, which lie at `starts`, by a block of rows. Each member gets a row of results."""
        code, rows = self._code, self._rows
        panel = code.reserve(floats("panel"), rows * self._pitch)
        partials = code.reserve(floats("partials"), _GROUP * rows * code.lanes).to(code.vector)
        with code.loop("row", count(block), rows) as row:
            with code.loop("at", size * rows) as at:
                code.set(partials[at], 0.0)
            with code.loop("first_step", self._steps, self._steps_in_a_panel, unroll=False) as first_step:
                self._unpack(block, row, first_step, panel)
                term = first_step * self._length
                depth = code.let(least(self._depth, self._padded - term), "depth")
                self._add_panel(panel, code.let(self._laid + term, "laid"), starts, size, depth, partials)
            with code.loop("member", size) as member, code.loop("at", rows, _TILE_ROWS) as at:
                joined = _joined(code, [partials[member * rows + at + each] for each in range(_TILE_ROWS)])
                code.set((results + member * pitch + row + at).to(joined.type)[0], joined)

    def _unpack(self, block: Sequence[Span], first_row: Int, first_step: Int, panel: Pointer[Scalar]) -> None:
        code, weights = self._code, self._weights
        table = unpacking.table_for(code, weights)
        with code.loop("in_panel", self._rows, unroll=False) as in_panel:
            row, end_step = Row(code, weights, "row"), first_step + self._steps_in_a_panel
            with code.at(block, first_row + in_panel):
                row.find("find_row")
            for first, end, step in self._loops:
                with code.loop("step", least(end_step, end), start=first or first_step, unroll=False) as number:
                    periods = number * (self._length // weights.period)
                    next_panel = self._rows * unpacking.bytes_of(weights, weights.terms)
                    unpacking.prefetch(row, periods, self._length, next_panel, 2)
                    to = (panel + in_panel * self._pitch + (number - first_step) * self._length).to(code.vector)
                    for at, vector in enumerate(unpacking.whole_weights(row, periods, step, table)):
                        code.set(to[at], vector)

    def _add_panel(
        self,
        panel: Pointer[Scalar],
        laid: Pointer[Scalar],
        starts: Pointer[Int],
        size: Int,
        depth: Int,
        partials: Pointer[Vector],
    ) -> None:
        """One token alone makes a slow tile, so the last two tiles share what is left."""
        code, taken = self._code, self._code.variable(INT, "tokens")
        with code.loop("member", size, taken) as member:
            left = code.let(size - member, "left")
            code.set(taken, least(left, self._tokens))
            with code.when((left > self._tokens) & (left < 2 * self._tokens)):
                code.set(taken, (left + 1) // 2)
            ours, kept = code.let(starts + member, "ours"), code.let(partials + member * self._rows, "kept")
            for tokens in range(1, self._tokens + 1):
                with code.when(taken.combined("==", tokens)):  # noqa: SIM117
                    with code.apart(f"multiply{tokens}", [panel, laid, ours, depth, kept]):
                        self._add_tiles(panel, [laid + ours[at] for at in range(tokens)], depth, kept)

    def _add_tiles(
        self, panel: Pointer[Scalar], activations: Sequence[Pointer[Scalar]], depth: Int, kept: Pointer[Vector]
    ) -> None:
        code, activations = self._code, [self._code.let(each) for each in activations]
        with code.loop("row", self._rows, _TILE_ROWS, unroll=False) as first:
            cells = list(itertools.product(range(len(activations)), range(_TILE_ROWS)))
            places = {(token, row): kept[first + token * self._rows + row] for token, row in cells}
            partials = {cell: code.variable(code.vector, start=place) for cell, place in places.items()}
            rows = code.let(panel + first * self._pitch, "rows")
            with code.loop("term", depth, code.lanes, unroll=False) as term:
                vectors = [code.let((each + term).to(code.vector)[0]) for each in activations]
                for row in range(_TILE_ROWS):
                    weights = code.let((rows + term + row * self._pitch).to(code.vector)[0])
                    for token, vector in enumerate(vectors):
                        code.add(partials[token, row], weights * vector)
            for cell, place in places.items():
                code.set(place, partials[cell])


def _joined(code: Writer, vectors: Sequence[Vector]) -> Vector:
    """The sum of each of four vectors' lanes."""
    found = []
    for vector in map(code.let, vectors):
        while (half := vector.type.lanes // 2) >= _TILE_ROWS:
            vector = code.let(vector.shuffled(range(half)) + vector.shuffled(range(half, 2 * half)))
        found.append(vector)
    while len(found) > 1:
        pairs = zip(found[::2], found[1::2])
        found = [code.let(a.shuffled((0, 2, 4, 6), b) + a.shuffled((1, 3, 5, 7), b)) for a, b in pairs]
    return code.vector_of(dtypes.float32, _TILE_ROWS).cast(found[0])


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
