"""A matrix of stored weights times a vector: quantised, float16 or plain.

The activations are worked out once, and laid out in the order in which the weights come out of their bytes. Each row
then streams from memory. Codes meet the activations as exact floats. A group's scale is applied once, and its offset
meets the sum of its activations. Where extreme numbers would make that wrong, a row is summed again in the plain way.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, volume
from autotune.compiler.recipes.routing import chosen_matrix
from autotune.compiler.recipes.vector import row_repair, sums, tasks, unpacking
from autotune.compiler.recipes.vector.code import LANES
from autotune.compiler.recipes.vector.lanes import Lanes, Row, Terms, gathered, kept_as, parts_over
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.units import Units
from autotune.compiler.recipes.vector.unpacking import Step
from autotune.compiler.recipes.vector.values import FLOAT, Pointer, Scalar, Value, Vector, floats, least
from autotune.compiler.recipes.vector.writer import Blocks, Span, Writer, count, is_clang, vector_unit
from autotune.compiler.recipes.weights import LARGEST_SAFE_SCALE, MatrixTimesVector, matrices_times_vectors
from autotune.model.numbers import Size

NUMBERS = {
    "lanes": Size(LANES, default=4, settled=True),
    "rows": Size((1, 2, 4), default=1),  # that are summed together
    "ahead": Size((0, 512, 1024, 2048, 4096, 8192), default=0),  # the bytes by which prefetching leads
    "grain": tasks.GRAIN,
}
_BLOCK = 1024
_LEAST_IN_A_TASK = 16  # outputs, which fill a cache line
_LEAST_ROWS = 8  # with fewer, laying out the activations does not pay
_HEADROOM = 2.0**128 / LARGEST_SAFE_SCALE  # a scale that may overflow is multiplied by this, so that it shows


def first_tries(loops: KernelLoops) -> FirstTries:
    if products := matrices_times_vectors(loops):
        heaviest, (lanes, _) = products[0], vector_unit(loops.renderer)
        # Outputs that share their weights want tiles, which unpack them once for all.
        reuse = volume(axis for axis in heaviest.batch if axis not in heaviest.weights.main.row.ranges)
        if heaviest.weights.terms >= 2 * lanes and volume(heaviest.rows) >= _LEAST_ROWS:
            rows = 1 if heaviest.weights.is_packed else 2
            numbers = {"lanes": lanes, "rows": rows, "ahead": 2048}
            yield from tasks.with_and_without(loops, numbers, 1.1 / max(1, reuse / 4) ** 2)


def build(loops: KernelLoops, lanes: int, rows: int, ahead: int, grain: int) -> VectorSource:
    if not (products := matrices_times_vectors(loops)):
        raise Unfit("none of its sums is a matrix of stored weights times a vector")
    code, first = tasks.writer(loops, lanes, grain), products[0]
    ours = {each.total: _Product(code, each) for each in products}
    before = [total for total in loops.sums if total not in ours and set(total.ranges) <= set(first.batch)]

    def prepare() -> None:
        for total in before:
            sums.along_terms(code, total, [], 1)
        for product in ours.values():
            product.lay_out_activations()

    others = [axis for axis in loops.outputs if axis not in (*first.batch, *first.rows)]
    blocks = Blocks([*first.rows, *others], _BLOCK, lanes, first.batch)
    with _each_block(code, blocks, prepare, sum(each.weights.terms for each in products)) as block:
        for total in loops.sums:
            if total in ours:
                ours[total].multiply(block, rows, ahead)
            elif total not in before:
                sums.along_terms(code, total, block, 4)
        sums.store(code, sorted(block, key=lambda span: loops.outputs.index(span.axis)))
    return code.source("packed")


@contextlib.contextmanager
def _each_block(code: Writer, blocks: Blocks, prepare: Callable[[], None], activations: int) -> Iterator[list[Span]]:
    """`prepare` works out what the rows of one vector share. With tasks, that has a phase of its own."""
    if not isinstance(code, tasks.TaskWriter):
        with code.blocks(Blocks(blocks.apart, 1)) as batch, code.each(batch):
            prepare()
            with code.blocks(blocks) as block:
                yield block
        return
    vectors = Units(code, Blocks(blocks.apart, 1))
    with code.phase(4 * activations * vectors.most, vectors), code.each(vectors.spans):  # noqa: SIM117
        with code.arrays_shared(vectors) as places:
            prepare()
    units = Units(code, blocks, _LEAST_IN_A_TASK, _LEAST_IN_A_TASK, goes_inward=True)
    batch, block = units.spans[: len(blocks.apart)], units.spans[len(blocks.apart) :]
    with code.phase(code.loops.operations(), units), code.each(batch):
        code.define(vectors.number, code.position([code.whole(axis) for axis in blocks.apart]))
        for array, place in places.items():
            code.point_at(array, place)
        yield block


class _Product:
    def __init__(self, code: Writer, product: MatrixTimesVector) -> None:
        self._code, self._product, self._weights = code, product, product.weights
        self._name, self._length = code.name(product.total), unpacking.step_length(product.weights, code.lanes)
        self._loops = unpacking.loops_over(self._weights, self._length, code.lanes)
        self._offset = self._whole_offset(self._loops[0][2].least_code)
        self._group = unpacking.group_length(self._weights, self._length)
        self._groups = 1 << (self._length // self._group - 1).bit_length()  # in a step, as lanes
        self._needs_ordinary_activations = self._offset is not None or self._loops[0][2].has_place_values
        # The activations: as they are, in the order of the codes, and summed by groups.
        self._plain, self._laid, self._group_sums = (
            floats(f"{self._name}_{each}") for each in ("plain", "laid", "groups")
        )
        self._least_trusted: Scalar | float = 0.0

    def lay_out_activations(self) -> None:
        code, steps = self._code, self._loops[-1][1]
        terms = [code.whole(axis) for axis in self._weights.axes]
        code.reserve(self._plain, self._weights.terms)
        with code.each(terms, vectorise=True):
            code.evaluate(f"{self._name}_activation", self._product.activation, self._plain[code.position(terms)])
        if self._needs_ordinary_activations:
            self._least_trusted = row_repair.find_least_trusted(code, self._plain, self._weights.terms)
        code.reserve(self._laid, steps * self._length)
        for first, end, step in self._loops:
            with code.loop("step", end, start=first) as number:
                plain, laid = self._plain + number * self._length, (self._laid + number * self._length).to(code.vector)
                for at, lanes in enumerate(step.vectors):
                    code.set(laid[at], step.masked(at, gathered(code, plain, lanes)) * (1 / step.place_value(at)))
                if self._offset is not None:
                    self._sum_groups(
                        plain, step.count, code.reserve(self._group_sums, steps * self._groups) + number * self._groups
                    )

    def multiply(self, block: Sequence[Span], together: int, ahead: int) -> None:
        code, total = self._code, self._product.total
        spans = sums.own_spans(code, total, block)
        with code.scope(), code.holding(self._choice_of_matrix(spans)):
            table = unpacking.table_for(code, self._weights)
            with code.loop("row", count(spans), together) as first:
                rows = [Row(code, self._weights, f"row{at}") for at in range(together)]
                for at, row in enumerate(rows):
                    with code.at(spans, first + at):
                        row.find(f"{self._name}_row")
                for at, found in enumerate(self._sum_rows(rows, table, ahead)):
                    with code.when(first + at < count(spans)):
                        code.set(code.values_of(total)[first + at], found)
            if self._weights.is_factored or self._needs_ordinary_activations:
                row_repair.repair(code, total, self._weights, spans, self._plain, self._least_trusted)

    def _choice_of_matrix(self, spans: Sequence[Span]) -> dict[UOp, Pointer[Scalar]]:
        """What is loaded to choose an expert is worked out once, for all of a block's rows."""
        if not chosen_matrix(self._code.loops, self._product.total):
            return {}
        code, fixed = self._code, [*self._product.batch, *(span.axis for span in spans if span.most == 1)]
        variables = {node: code.variable(kept_as(node)) for node in parts_over(self._weights, fixed)}
        with code.at(spans, 0):
            for at, (node, variable) in enumerate(variables.items()):
                code.evaluate(f"{self._name}_choice{at}", node, variable)
        return {node: variable.address for node, variable in variables.items()}

    def _whole_offset(self, least_code: int) -> UOp | None:
        scale, offset = self._weights.scale, self._weights.offset
        if not least_code:
            return offset
        extra = UOp.const(float(least_code), dtypes.float32)
        extra = extra if scale is None else scale * extra
        return extra if offset is None else offset + extra

    def _sum_groups(self, activations: Pointer[Scalar], length: int, to: Pointer[Scalar]) -> None:
        code = self._code
        with code.loop("group", self._groups) as group:
            total = code.variable(FLOAT, "total", 0.0)
            with code.loop("at", least((group + 1) * self._group, length), start=group * self._group) as at:
                code.pragma("clang fp reassociate(on)")
                code.add(total, activations[at])
            code.set(to[group], total)

    def _sum_rows(self, rows: Sequence[Row], table: Value | None, ahead: int) -> list[Scalar]:
        code, weights, of_groups = self._code, self._weights, self._code.vector_of(dtypes.float32, self._groups)
        chains = max(1, 4 // len(rows)) if weights.scale is None else 2 if len(rows) == 1 else 1
        partials = [[code.variable(code.vector, start=0.0) for _ in range(chains)] for _ in rows]
        offsets = [code.variable(of_groups, start=0.0) for _ in rows if self._offset is not None]
        for first, end, step in self._loops:
            with code.loop("step", end, start=first, unroll=False) as number:
                activations = code.let((self._laid + number * self._length).to(code.vector), "activations")
                periods = number * (self._length // weights.period)
                firsts = [min(group * self._group, step.count - 1) for group in range(self._groups)]
                if ahead:  # one stream, through the rows that come next
                    in_a_row, in_a_step = (unpacking.bytes_of(weights, each) for each in (weights.terms, self._length))
                    lead = ahead + (len(rows) - 1) * in_a_row + (len(rows) - 1) * in_a_step * number
                    unpacking.prefetch(rows[0], periods, len(rows) * self._length, lead, 3)
                for at, row in enumerate(rows):
                    lanes = Lanes(row, periods)
                    if self._offset is not None:
                        code.add(
                            offsets[at], lanes.value(self._offset, firsts) * self._group_sums.to(of_groups)[number]
                        )
                    self._add_step(lanes, step, table, firsts, activations, partials[at])
        totals = [_joined(code, functools.reduce(operator.add, each)) for each in partials]
        if weights.may_overflow:
            totals = [total * (1 / _HEADROOM) for total in totals]
        return [total + _joined(code, each) for total, each in zip(totals, offsets)] if offsets else totals

    def _add_step(
        self,
        lanes: Lanes,
        step: Step,
        table: Value | None,
        firsts: Terms,
        activations: Pointer[Vector],
        partials: Sequence[Vector],
    ) -> None:
        """`firsts` has a term of each of the step's groups."""
        code, weights, in_turn = self._code, self._weights, itertools.cycle(partials)
        codes = enumerate(step.codes(lanes, table))
        if weights.scale is None:
            for at, vector in codes:
                code.add(next(in_turn), vector * activations[at])
            return
        scale = lanes.value(weights.scale, firsts)
        scales = unpacking.in_memory(code, scale * _HEADROOM if weights.may_overflow else scale)
        groups = [[term // self._group for term in terms] for terms in step.vectors]
        for alike, vectors in itertools.groupby(codes, lambda each: groups[each[0]]):
            products = (vector * activations[at] for at, vector in vectors)
            unscaled = code.variable(code.vector, start=next(products))
            for each in products:
                code.add(unscaled, each)
            code.add(next(in_turn), unscaled * unpacking.spread(code, scales, alike))


def _joined(code: Writer, vector: Vector) -> Scalar:
    """The sum of its lanes."""
    vector = code.let(vector)
    while half := vector.type.lanes // 2:
        vector = code.let(vector.shuffled(range(half)) + vector.shuffled(range(half, 2 * half)))
    return vector[0]


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
