"""A matrix of stored weights times a vector: quantised, float16 or plain.

The activations are worked out once, and laid out in the order in which the weights come out of their bytes. Each row
then streams from memory. Codes meet the activations as exact floats. A group's scale is applied once, and its offset
meets the sum of its activations. Where extreme numbers would make that wrong, a row is summed again in the plain way.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, volume
from autotune.compiler.recipes.vector import expressions, row_repair, sums, tasks, unpacking
from autotune.compiler.recipes.vector.lanes import Lanes, Row, gathered, shuffled, vector_type
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.units import Units
from autotune.compiler.recipes.vector.unpacking import Step
from autotune.compiler.recipes.vector.writer import LANES, Blocks, Span, Writer, count, is_clang, vector_unit
from autotune.compiler.recipes.weights import LARGEST_SAFE_SCALE, MatrixTimesVector, matrix_times_vector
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
    if products := _products(loops):
        heaviest, (lanes, _) = products[0], vector_unit(loops.renderer)
        # Outputs that share their weights want tiles, which unpack them once for all.
        reuse = volume(axis for axis in heaviest.batch if axis not in heaviest.weights.main.row.ranges)
        if heaviest.weights.terms >= 2 * lanes and volume(heaviest.rows) >= _LEAST_ROWS:
            rows = 1 if heaviest.weights.is_packed else 2
            numbers = {"lanes": lanes, "rows": rows, "ahead": 2048}
            yield from tasks.with_and_without(loops, numbers, 1.1 / max(1, reuse / 4) ** 2)


def build(loops: KernelLoops, lanes: int, rows: int, ahead: int, grain: int) -> VectorSource:
    if not (products := _products(loops)):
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
        with code.blocks(blocks.apart, 1) as batch, code.each(batch):
            prepare()
            with code.blocks(blocks.axes, blocks.limit, blocks.unit) as block:
                yield block
        return
    vectors = Units(code, Blocks(blocks.apart, 1))
    with code.phase(4 * activations * vectors.most, vectors), code.each(vectors.spans):  # noqa: SIM117
        with code.arrays_shared(vectors) as places:
            prepare()
    units = Units(code, blocks, _LEAST_IN_A_TASK, _LEAST_IN_A_TASK, goes_inward=True)
    batch, block = units.spans[: len(blocks.apart)], units.spans[len(blocks.apart) :]
    with code.phase(code.loops.operations(), units), code.each(batch):
        code.line(f"const int {vectors.number} = {code.position([code.whole(axis) for axis in blocks.apart])};")
        for name, place in places.items():
            code.point_at(name, place)
        yield block


def _products(loops: KernelLoops) -> list[MatrixTimesVector]:
    """The heaviest, and the others that have its axes and do not wait for it."""
    heaviest_first = sorted(loops.sums, key=lambda total: -volume(total.src[0].ranges))
    if not heaviest_first or not (first := matrix_times_vector(loops, heaviest_first[0])):
        return []
    found = filter(None, (matrix_times_vector(loops, total) for total in heaviest_first))
    return [each for each in found if (set(each.rows), each.batch) == (set(first.rows), first.batch)]


class _Product:
    def __init__(self, code: Writer, product: MatrixTimesVector) -> None:
        self._code, self._product, self._weights = code, product, product.weights
        self._name, self._length = code.name(product.total), unpacking.step_length(product.weights, code.lanes)
        self._whole, rest = divmod(self._weights.terms, self._length)
        # Each loop over the sum: its first step, its end, and how a step's terms are dealt out.
        spans = (0, self._whole, self._length), (self._whole, self._whole + bool(rest), rest)
        self._loops = [
            (first, end, Step(self._weights, terms, code.lanes)) for first, end, terms in spans if first < end
        ]
        self._offset = self._whole_offset(self._loops[0][2].least_code)
        self._group = unpacking.group_length(self._weights, self._length)
        self._groups = 1 << (self._length // self._group - 1).bit_length()  # in a step, as lanes
        self._needs_ordinary_activations = self._offset is not None or self._loops[0][2].has_place_values

    def lay_out_activations(self) -> None:
        code, name, steps = self._code, self._name, self._loops[-1][1]
        terms = [code.whole(axis) for axis in self._weights.axes]
        plain = code.array(f"{name}_plain", self._weights.terms)
        with code.each(terms, vectorise=True):
            code.call(
                f"{name}_activation",
                expressions.result().store(self._product.activation),
                f"{plain} + {code.position(terms)}",
            )
        if self._needs_ordinary_activations:
            row_repair.find_least_trusted(code, name, self._weights.terms)
        code.array(f"{name}_laid", steps * self._length)
        for first, end, step in self._loops:
            with code.scope(f"for (int step = {first}; step < {end}; step++)"):
                self._lay_out(step)
                if self._offset is not None:
                    self._sum_groups(code.array(f"{name}_groups", steps * self._groups), step.count)

    def multiply(self, block: Sequence[Span], together: int, ahead: int) -> None:
        code, name = self._code, self._name
        spans = sums.own_spans(code, self._product.total, block)
        with code.scope():
            unpacking.prepare(code, self._weights)
            with code.scope(f"for (int row = 0; row < {count(spans)}; row += {together})"):
                rows = [Row(code, self._weights, f"row{at}") for at in range(together)]
                for at, row in enumerate(rows):
                    with code.at(spans, f"row + {at}"):
                        row.find(f"{name}_row")
                totals = self._sum_rows(rows, ahead)
                for at, total in enumerate(totals):
                    code.line(f"if (row + {at} < {count(spans)}) {name}[row + {at}] = {total};")
        if self._weights.is_factored or self._needs_ordinary_activations:
            row_repair.repair(code, name, self._weights, spans, self._needs_ordinary_activations)

    def _whole_offset(self, least_code: int) -> UOp | None:
        scale, offset = self._weights.scale, self._weights.offset
        if not least_code:
            return offset
        extra = UOp.const(float(least_code), dtypes.float32)
        extra = extra if scale is None else scale * extra
        return extra if offset is None else offset + extra

    def _lay_out(self, step: Step) -> None:
        code, name = self._code, self._name
        for at, terms in enumerate(step.vectors):
            text = step.masked(at, gathered(code, f"{name}_plain + step * {self._length}", terms))
            place = f"((vector*)({name}_laid + step * {self._length}))[{at}]"
            code.line(f"{place} = {text} * {(1 / step.place_value(at)).hex()}f;")

    def _sum_groups(self, array: str, length: int) -> None:
        code = self._code
        with code.scope(f"for (int group = 0; group < {self._groups}; group++)"):
            code.line("float total = 0.0f;")
            with code.scope(
                f"for (int at = group * {self._group}; at < LEAST((group + 1) * {self._group}, {length}); at++)"
            ):
                code.line("#pragma clang fp reassociate(on)")
                code.line(f"total += {self._name}_plain[step * {self._length} + at];")
            code.line(f"{array}[step * {self._groups} + group] = total;")

    def _sum_rows(self, rows: Sequence[Row], ahead: int) -> list[str]:
        """Returns each row's sum, in C."""
        code = self._code
        chains = max(1, 4 // len(rows)) if self._weights.scale is None else 2 if len(rows) == 1 else 1
        partials = [[f"partial{at}_{chain}" for chain in range(chains)] for at in range(len(rows))]
        code.line(f"vector {', '.join(f'{each} = 0.0f' for each in itertools.chain(*partials))};")
        if self._offset is not None:
            kind = vector_type(code, dtypes.float32, self._groups)
            code.line(f"{kind} {', '.join(f'offsets{at} = 0.0f' for at in range(len(rows)))};")
        for first, end, step in self._loops:
            code.line("#pragma nounroll")
            with code.scope(f"for (int step = {first}; step < {end}; step++)"):
                code.line(f"const vector *activations = (vector*)({self._name}_laid + step * {self._length});")
                periods = f"step * {self._length // self._weights.period}"
                if ahead:  # one stream, through the rows that come next
                    each = unpacking.bytes_of(self._weights, self._length)
                    lead = ahead + (len(rows) - 1) * unpacking.bytes_of(self._weights, self._weights.terms) * (
                        len(rows) > 1
                    )
                    start = f"{lead} + step * {(len(rows) - 1) * each}"
                    unpacking.prefetch(rows[0], periods, len(rows) * self._length, start, 3)
                for at, row in enumerate(rows):
                    self._add_step(Lanes(row, periods), step, partials[at], f"offsets{at}")
        totals = [_joined(code, " + ".join(each), code.lanes) for each in partials]
        if self._weights.may_overflow:
            totals = [f"{total} * {(1 / _HEADROOM).hex()}f" for total in totals]
        if self._offset is None:
            return totals
        return [f"{total} + {_joined(code, f'offsets{at}', self._groups)}" for at, total in enumerate(totals)]

    def _add_step(self, lanes: Lanes, step: Step, partials: Sequence[str], offsets: str) -> None:
        code, weights, in_turn = self._code, self._weights, itertools.cycle(partials)
        firsts = [min(group * self._group, step.count - 1) for group in range(self._groups)]
        if self._offset is not None:
            group_sums = f"(({lanes.type(dtypes.float32, self._groups)}*){self._name}_groups)[step]"
            code.line(f"{offsets} += {lanes.value(self._offset, firsts)} * {group_sums};")
        codes = enumerate(step.codes(lanes, code))
        if weights.scale is None:
            for at, text in codes:
                code.line(f"{next(in_turn)} += {text} * activations[{at}];")
            return
        headroom = f" * {_HEADROOM.hex()}f" * weights.may_overflow
        scales = unpacking.in_memory(code, lanes.value(weights.scale, firsts) + headroom, self._groups)
        groups = [[term // self._group for term in terms] for terms in step.vectors]
        for alike, vectors in itertools.groupby(codes, lambda each: groups[each[0]]):
            name = code.fresh_name()
            for at, (vector, text) in enumerate(vectors):
                code.line(f"{f'{name} +=' if at else f'vector {name} ='} {text} * activations[{vector}];")
            code.line(f"{next(in_turn)} += {name} * {unpacking.spread(code, scales, alike)};")


def _joined(code: Writer, vector: str, lanes: int) -> str:
    """The sum of a vector's lanes."""
    while True:
        name = code.fresh_name()
        code.line(f"const {vector_type(code, dtypes.float32, lanes)} {name} = {vector};")
        if not (lanes := lanes // 2):
            return f"{name}[0]"
        vector = f"{shuffled(name, name, range(lanes))} + {shuffled(name, name, range(lanes, 2 * lanes))}"


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
