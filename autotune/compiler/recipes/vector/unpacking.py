"""Unpack a row of stored weights in registers, one step of terms at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import Unfit
from autotune.compiler.recipes.vector import instructions
from autotune.compiler.recipes.vector.lanes import Lanes, Row, Terms, gathered, picked, pieces
from autotune.compiler.recipes.vector.values import CHAR, FLOAT, Index, Pointer, Scalar, Value, Vector
from autotune.compiler.recipes.vector.writer import Writer
from autotune.compiler.recipes.weights import Weights, bounds

_CACHE_LINE = 64  # bytes
_BYTES_IN_A_LANE = 4
_SHORTEST_STEP = 128  # so that several small blocks' scales are converted together
_LONGEST_STEP = 1024  # terms, for each of which there is code
_LEAST_PIECE = 16  # bytes


class Step:
    """Some whole periods of a sum, dealt out to the lanes of vectors.

    Where the code or its index is `small` enough for a byte, four vectors at a time come from one vector of bytes, and
    each from one byte of every lane.
    """

    def __init__(self, weights: Weights, count: int, lanes: int, in_place: bool = True) -> None:
        """Codes that are converted `in_place` have place values."""
        self._in_place = in_place
        self.weights, self.count, self.small, order = weights, count, _small_code(weights), list(range(count))
        if self.small is not None:  # terms whose bytes are taken apart in the same way go together
            keys = *_choices_in(weights, self.small), weights.main.offsets
            order.sort(key=lambda term: [key[term] for key in keys])
        together = 1 if self.small is None else _BYTES_IN_A_LANE
        padding = -count % (lanes * together)  # past the end of the sum, lanes repeat the last term and count for zero
        self._loads = pieces(order + order[-1:] * padding, lanes * together)
        self.vectors = [terms[at::together] for terms in self._loads for at in range(together)]
        is_real = pieces([True] * count + [False] * padding, lanes * together)
        self._is_real = [each[at::together] for each in is_real for at in range(together)]

    def masked(self, at: int, vector: Vector) -> Vector:
        """The step's vector of this number, with zeros in the lanes that are padding."""
        return vector.blended(vector.type.cast(0.0), self._is_real[at])

    @property
    def least_code(self) -> int:
        """This is taken off each code, and belongs to the offset."""
        return 0 if self.small is None or self.weights.table is not None else bounds(self.small)[0]

    @property
    def has_place_values(self) -> bool:
        return self._in_place and self.small is not None and self.weights.table is None

    def place_value(self, vector: int) -> int:
        """How many times too large that vector's codes are. A code is converted where it lies, which saves a shift."""
        if not self.has_place_values:
            return 1
        _, shift, mask = self._field(self._loads[vector // _BYTES_IN_A_LANE])
        place = 1 << 8 * (vector % _BYTES_IN_A_LANE) + shift
        return place if mask * place < 1 << 31 else 1  # the top bit would be taken for a sign

    def _field(self, terms: Terms) -> tuple[UOp, int, int]:
        """Bytes, and the shift and the mask that give these terms' codes, less the least."""
        assert self.small is not None
        node, shift, mask = self.small, 0, 255
        if node.op is Ops.ADD and node.src[1].op is Ops.CONST and node.src[1].arg == self.least_code:
            node = node.src[0]
        elif self.least_code:
            return node.cast(dtypes.uint8) + -self.least_code % 256, shift, mask
        while node.dtype.itemsize == 1 and node.op in (Ops.BITCAST, Ops.WHERE, Ops.AND, Ops.SHR, Ops.CDIV):
            if node.op is Ops.BITCAST:
                node = node.src[0]
            elif (number := self._number(node.src[node.op is not Ops.WHERE], terms)) is None:
                break
            elif node.op is Ops.WHERE:
                node = node.src[1 if number else 2]
            elif node.op is Ops.AND:
                node, mask = node.src[0], mask & (number & 255) >> shift
            elif node.dtype == dtypes.uint8 and (node.op is Ops.SHR or number.bit_count() == 1):
                shift += number if node.op is Ops.SHR else number.bit_length() - 1
                node, mask = node.src[0], mask & 255 >> shift
            else:
                break
        return node, shift, mask

    def _number(self, node: UOp, terms: Terms) -> int | None:
        """Its value, if that is known and the same for all of these terms."""
        if node not in self.weights.choices:
            return int(node.arg) if node.op is Ops.CONST else None
        return found.pop() if len(found := set(picked(self.weights.choices[node], terms))) == 1 else None

    def codes(self, lanes: Lanes, table: Value | None) -> Iterator[Vector]:
        """Each vector's codes, as floats. The table is `table_for`'s."""
        return itertools.starmap(self.masked, enumerate(self._codes(lanes, table)))

    def _codes(self, lanes: Lanes, table: Value | None) -> Iterator[Vector]:
        if self.small is None:
            yield from (lanes.value(self.weights.code, terms) for terms in self.vectors)
            return
        for first, terms in zip(itertools.count(0, _BYTES_IN_A_LANE), self._loads):
            if table is not None:
                yield from instructions.look_up(lanes.code, table, _as_bytes(lanes, self.weights, self.small, terms))
                continue
            node, shift, mask = self._field(terms)
            words = lanes.code.let(_as_bytes(lanes, self.weights, node, terms).bits_as(dtypes.uint32))
            for at in range(_BYTES_IN_A_LANE):
                place = self.place_value(first + at)
                moved = words if place > 1 else words >> 8 * at + shift
                yield (moved & mask * place).bits_as(dtypes.int32).converted(dtypes.float32)


def step_length(weights: Weights, lanes: int) -> int:
    """Whole periods that fill whole vectors of bytes."""
    shortest = _SHORTEST_STEP if weights.scale is not None else 1
    if min(length := math.lcm(weights.period, _BYTES_IN_A_LANE * lanes, shortest), weights.terms) > _LONGEST_STEP:
        raise Unfit("its blocks of weights do not fit these vectors")
    return length


def loops_over(weights: Weights, length: int, lanes: int, in_place: bool = True) -> list[tuple[int, int, Step]]:
    """Each loop over a sum's steps: its first, its end, and how its terms are dealt out. The last step may be short."""
    whole, rest = divmod(weights.terms, length)
    spans = (0, whole, length), (whole, whole + bool(rest), rest)
    return [(first, end, Step(weights, terms, lanes, in_place)) for first, end, terms in spans if first < end]


def table_for(code: Writer, weights: Weights) -> Value | None:
    """If their codes come from a small one. Once in each scope that unpacks these weights."""
    if weights.table is None:
        return None
    return instructions.table_of(code, code.buffer(weights.code.src[0]), bounds(weights.table)[1] + 1)


def group_length(weights: Weights, count: int) -> int:
    return count if weights.group == weights.terms else math.gcd(weights.group, count)


def first_of_each_group(weights: Weights, count: int) -> list[int]:
    """As many terms as fill a vector."""
    firsts = list(range(0, count, group_length(weights, count)))
    return firsts + firsts[-1:] * ((1 << (len(firsts) - 1).bit_length()) - len(firsts))


def spread(code: Writer, numbers: Pointer[Scalar], groups: Terms) -> Vector:
    """A vector with the number of each lane's group. Two numbers are blended, since a shuffle across lanes is slow."""
    if len(distinct := sorted(set(groups))) != 2:
        return gathered(code, numbers, groups)
    first, second = (gathered(code, numbers, [each] * len(groups)) for each in distinct)
    return first.blended(second, [each == distinct[0] for each in groups])


def in_memory(code: Writer, vector: Vector) -> Pointer[Scalar]:
    """A copy of a vector. Spreading a number from memory takes a load, and from a register a shuffle."""
    copy = code.local_array(FLOAT, code.fresh_name(), vector.type.lanes)
    code.set(copy.to(vector.type.like())[0], vector)
    if vector.type.lanes > 2:
        code.line(f'__asm__("" : "+m"({copy}));')
    return copy


def prefetch(row: Row, periods: Index, terms: int, ahead: Index, locality: int) -> None:
    """Ask for as many bytes as some terms take, `ahead` bytes from here. A prefetch past a buffer's end is harmless."""
    start = row.address(row.weights.main, periods).to(CHAR) + ahead
    for at in range(0, bytes_of(row.weights, terms), _CACHE_LINE):
        row.code.do("__builtin_prefetch", start + at, 0, locality)


def bytes_of(weights: Weights, terms: int) -> int:
    """How much of the weights' memory some whole periods take."""
    main = weights.main
    each = weights.advance(main, weights.period) or max(main.offsets) - min(main.offsets) + 1
    return abs(each) * main.buffer.dtype.itemsize * terms // weights.period


def unpack_in_order(row: Row, periods: Index, count: int, to: Pointer[Scalar]) -> None:
    """Write some whole periods of weights to memory as floats. Each is scaled and offset in the kernel's own order."""
    code, weights, lanes = row.code, row.weights, Lanes(row, periods)
    width, group = math.gcd(count, code.lanes), group_length(weights, count)
    firsts, vectors = first_of_each_group(weights, count), pieces(range(count), width)
    steps = [(op, in_memory(code, lanes.value(node, firsts))) for op, node in weights.steps]
    for terms in vectors:
        vector = lanes.value(weights.code, terms)
        for op, numbers in steps:
            other = gathered(code, numbers, [term // group for term in terms])
            vector = vector * other if op is Ops.MUL else vector + other
        code.set((to + terms[0]).to(code.vector_of(dtypes.float32, width))[0], vector)


def whole_weights(row: Row, periods: Index, step: Step, table: Value | None) -> Iterator[Vector]:
    """The same in the order of a step's vectors, which takes no shuffles. Its codes must have no place values."""
    code, weights, lanes = row.code, row.weights, Lanes(row, periods)
    group, firsts = group_length(weights, step.count), first_of_each_group(weights, step.count)
    steps = [(op, in_memory(code, lanes.value(node, firsts))) for op, node in weights.steps]
    vectors = enumerate(step.codes(lanes, table))
    for groups, alike in itertools.groupby(vectors, lambda each: [term // group for term in step.vectors[each[0]]]):
        others = [(op, code.let(spread(code, numbers, groups))) for op, numbers in steps]
        for at, vector in alike:
            vector = vector + float(step.least_code) if step.least_code else vector
            for op, other in others:
                vector = vector * other if op is Ops.MUL else vector + other
            yield step.masked(at, vector)


def _choices_in(weights: Weights, node: UOp) -> list[list[int]]:
    return [each for choice, each in weights.choices.items() if choice in node.toposort()]


def _as_bytes(lanes: Lanes, weights: Weights, node: UOp, terms: Terms) -> Vector:
    """A CPU cannot shift each byte by its own amount, so terms that are taken apart differently are kept apart."""
    if len(terms) > _LEAST_PIECE and any(len(set(picked(each, terms))) > 1 for each in _choices_in(weights, node)):
        first, second = (_as_bytes(lanes, weights, node, half) for half in pieces(terms, len(terms) // 2))
        return lanes.code.let(first.shuffled(range(len(terms)), second))
    return lanes.code.let(lanes.value(node, terms).converted(dtypes.uint8))


def _small_code(weights: Weights) -> UOp | None:
    """Whole signed bytes are left out: a CPU widens them as it loads them."""
    if weights.table is not None:
        return weights.table
    node = weights.code
    while node.op is Ops.CAST and dtypes.is_float(node.dtype):
        node = node.src[0]
    least, greatest = bounds(node) if dtypes.is_int(node.dtype) else (0, 255)
    is_bytes = all(each.dtype.itemsize == 1 for each in weights.loads if each in node.toposort())
    is_exact = all(each.dtype != dtypes.bfloat16 for each in weights.code.toposort())
    return node if is_bytes and is_exact and least > -128 and greatest < 256 and greatest - least < 255 else None
