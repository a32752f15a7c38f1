"""Find how a sum's weights are stored: as `code * scale + offset`, where neighbouring terms share the last two.

No format is known by name. Every address and every choice along the sum is worked out for each term, and the periods
are found in those numbers. Plain floats are weights too, with a code and nothing else.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import packed_bytes
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.products import factors_of, like_the_heaviest

LEAST_GROUP = 8  # terms. What changes more often than that is part of the code
_MOST_TERMS, _LONGEST_PERIOD = 1 << 17, 512
_MOST_TABLE_ENTRIES = 16
LARGEST_SAFE_SCALE = 2.0**96  # no code times such a scale overflows float32
_LARGEST_HALF = 65504.0
_INDEX_ARITHMETIC: dict[Ops, Callable[..., int]] = {
    Ops.ADD: operator.add, Ops.MUL: operator.mul, Ops.FLOORDIV: operator.floordiv, Ops.FLOORMOD: operator.mod,
    Ops.CMPLT: operator.lt, Ops.CMPNE: operator.ne, Ops.CMPEQ: operator.eq, Ops.AND: operator.and_,
    Ops.OR: operator.or_, Ops.WHERE: lambda condition, yes, no: yes if condition else no,
}  # fmt: skip
_AFFINE = Ops.CAST, Ops.ADD, Ops.MUL
_BOUNDED = *_AFFINE, Ops.AND, Ops.OR, Ops.SHL, Ops.WHERE, Ops.BITCAST
_ARITHMETIC = *_BOUNDED, Ops.XOR, Ops.SHR, Ops.CDIV, Ops.CMOD, Ops.CMPLT, Ops.CMPNE, Ops.CMPEQ


class Load(NamedTuple):
    """One load along the sum. Its address is `row + offsets[term]`, in elements of its buffer."""

    buffer: UOp
    row: UOp  # does not depend on the term
    offsets: list[int]
    gate: UOp | None  # where this is false the load gives zero, and `row` is 0


class _Affine(NamedTuple):
    code: UOp
    scale: UOp | None = None
    offset: UOp | None = None
    steps: tuple[tuple[Ops, UOp], ...] = ()  # the same as the kernel writes it: each adds to the code or multiplies it


class Weights:
    """One side of a sum's product, as float32. Raises Unfit if it does not repeat along the sum."""

    def __init__(self, axes: Sequence[UOp], value: UOp) -> None:
        self.axes = list(axes)  # the last moves fastest
        self.terms = volume(self.axes)
        if any(axis.src[0].op is not Ops.CONST for axis in self.axes) or self.terms > _MOST_TERMS:
            raise Unfit("its sum is too long, or of a symbolic length")
        positions = zip(*itertools.product(*(range(size(axis)) for axis in self.axes)))
        self._values: dict[UOp, list[int]] = dict(zip(self.axes, map(list, positions)))
        self.loads: dict[UOp, Load] = {}  # a number that is joined from several bytes is one load
        self.choices: dict[UOp, list[int]] = {}  # what depends on the term alone, such as which half of a byte
        self._runs: dict[UOp, int] = {}
        value = _with_fewer_casts(value)
        if self._read(value) >= LEAST_GROUP or not self.loads:
            raise Unfit("its weights do not change along the sum")
        self.code, self.scale, self.offset, self.steps = self._affine(value)
        if not (own := [load for node, load in self.loads.items() if node in self.code.toposort()]):
            raise Unfit("its weights are not loaded")
        self.main = max(own, key=lambda load: len(set(load.offsets)))  # the load that streams through memory
        self.period = self._period()
        shared = [each for each in (self.scale, self.offset) if each is not None]
        self.group = math.gcd(*map(self._read, shared), 0)  # how many terms share a scale and an offset

    def varies(self, node: UOp) -> bool:
        return any(axis in node.ranges for axis in self.axes)

    def advance(self, load: Load, terms: int) -> int:
        """How far a load's address moves over a whole number of periods."""
        return load.offsets[terms] - load.offsets[0] if terms < self.terms else 0

    @property
    def is_contiguous(self) -> bool:
        """Whether neighbouring terms mostly lie side by side."""
        width = next(node.dtype.itemsize for node, load in self.loads.items() if load is self.main)
        steps = map(abs, map(operator.sub, self.main.offsets[1:], self.main.offsets))
        return statistics.median(steps) * self.main.buffer.dtype.itemsize <= width

    @property
    def is_packed(self) -> bool:
        return dtypes.is_int(self.main.buffer.dtype)

    @property
    def is_factored(self) -> bool:
        """Whether anything can be taken out of a sum of them. That is right only while all numbers stay finite."""
        return bool(self.steps)

    @property
    def may_overflow(self) -> bool:
        """Whether a code times a finite scale may be infinite. A float16 scale is too small for that."""
        return self.scale is not None and _largest(self.scale) > LARGEST_SAFE_SCALE

    @functools.cached_property
    def table(self) -> UOp | None:
        """If the code is an entry of a small table, the index into it."""
        if self.code.op is not Ops.INDEX or self.code in self.loads or self.code.dtype != dtypes.float32:
            return None
        least, greatest = bounds(index := self.code.src[1])
        return index if least >= 0 and greatest < min(_MOST_TABLE_ENTRIES, self.code.src[0].max_numel()) else None

    def _read(self, node: UOp) -> int:
        """Note an expression's loads and choices. Returns the terms in a row that share its value, or all of them."""
        if node not in self._runs:
            self._runs[node] = self._read_afresh(node) if self.varies(node) else self.terms
        return self._runs[node]

    def _read_afresh(self, node: UOp) -> int:
        if self._is_choice(node):
            self.choices[node] = self._evaluate(node)
            return _run(self.choices[node])
        load = node if node.op is Ops.INDEX else packed_bytes.first_of_joined(node)
        if load is None:
            if node.op not in _ARITHMETIC:
                raise Unfit(f"its weights hold a {node.op.name}")
            return math.gcd(*map(self._read, node.src))
        terms, constant = packed_bytes.address_terms(load)
        moving, gate = [each for each in terms if self.varies(each)], load.src[1].get_valid()
        if not all(map(self._is_choice, moving)):
            if load is not node or gate.op is not Ops.CONST:
                raise Unfit("its weights are gathered")
            return self._read(load.src[1])  # from a table
        if self.varies(gate):
            raise Unfit("its weights are padded along the sum")
        offsets = list(map(sum, zip([constant] * self.terms, *map(self._evaluate, moving))))
        row = functools.reduce(operator.add, (each for each in terms if each not in moving), UOp.const(0)).simplify()
        if gate.op is Ops.CONST:
            self.loads[node] = Load(load.src[0], row, offsets, None)
        elif min(offsets) >= 0 and max(offsets) * load.dtype.itemsize + node.dtype.itemsize <= _bytes(load.src[0]):
            self.loads[node] = Load(load.src[0], gate.where(row, 0), offsets, gate)
        else:
            raise Unfit("its weights are padded")
        return _run(offsets)

    def _is_choice(self, node: UOp) -> bool:
        """Whether it follows from the term alone, by arithmetic that cannot wrap round."""
        if node.op in (Ops.RANGE, Ops.CONST):
            return node in self.axes or isinstance(node.arg, int)
        is_exact = node.dtype in (dtypes.weakint, dtypes.bool) or node.op is Ops.WHERE
        return is_exact and node.op in _INDEX_ARITHMETIC and all(map(self._is_choice, node.src))

    def _evaluate(self, node: UOp) -> list[int]:
        if node.op is Ops.CONST:
            return [node.arg] * self.terms
        if node not in self._values:
            self._values[node] = list(map(_INDEX_ARITHMETIC[node.op], *map(self._evaluate, node.src)))
        return self._values[node]

    def _affine(self, node: UOp) -> _Affine:
        fine = [source for source in node.src if self._read(source) < LEAST_GROUP] if node.op in _AFFINE else []
        if len(fine) != 1 or not all(dtypes.is_float(each.dtype) for each in (node, *fine)):
            return _Affine(_as_float(node))
        code, scale, offset, steps = inner = self._affine(fine[0])
        if node.op is Ops.CAST:
            return inner if node.dtype.itemsize > fine[0].dtype.itemsize else _Affine(_as_float(node))
        other = _as_float(next(source for source in node.src if source is not fine[0]))
        if node.op is Ops.ADD:
            return _Affine(code, scale, other if offset is None else offset + other, (*steps, (Ops.ADD, other)))
        if steps and steps[-1][0] is Ops.MUL and _largest(both := steps[-1][1] * other) <= LARGEST_SAFE_SCALE:
            steps = (*steps[:-1], (Ops.MUL, both))
        else:
            steps = (*steps, (Ops.MUL, other))
        scale, offset = other if scale is None else scale * other, None if offset is None else offset * other
        return _Affine(code, scale, offset, steps)

    def _period(self) -> int:
        """The fewest terms after which the choices repeat, and each address has moved on by a fixed amount."""
        for period in range(1, min(self.terms, _LONGEST_PERIOD) + 1):
            moves = ({*map(operator.sub, load.offsets[period:], load.offsets)} for load in self.loads.values())
            repeats = (each[period:] == each[:-period] for each in self.choices.values())
            if self.terms % period == 0 and all(repeats) and all(len(each) <= 1 for each in moves):
                return period
        raise Unfit("its weights do not repeat along the sum")


@dataclass(frozen=True)
class MatrixTimesVector:
    """A sum as rows of weights, which all meet the same activations."""

    total: UOp
    weights: Weights
    activation: UOp  # as float32
    rows: tuple[UOp, ...]  # the output axes that only the weights vary with, in the order of their memory
    batch: tuple[UOp, ...]  # those that the activations vary with


@functools.lru_cache(maxsize=64)
def matrix_times_vector(loops: KernelLoops, total: UOp) -> MatrixTimesVector | None:
    if total.arg[0] is not Ops.ADD or not dtypes.is_float(total.dtype):
        return None
    factors = factors_of(loops, total.src[0], total)
    largest = {*loops.outputs_of(max(factors, key=lambda each: (volume(loops.outputs_of(each)), volume(each.ranges))))}
    ours = [each for each in factors if largest <= {*loops.outputs_of(each)}]
    if not (theirs := [each for each in factors if all(each is not other for other in ours)]):
        return None
    activation, value = (functools.reduce(operator.mul, map(_as_float, side)) for side in (theirs, ours))
    batch = loops.outputs_of(activation)
    if not any(axis in activation.ranges for axis in total.src[1:]):
        return None
    if not (rows := [axis for axis in loops.outputs_of(value) if axis not in batch]):
        return None
    if (weights := weights_of(loops, total, value)) is None:
        return None
    main = weights.main.buffer.index(weights.main.row)
    rows.sort(key=lambda axis: -loops.stride(main, axis))
    return MatrixTimesVector(total, weights, activation, tuple(rows), tuple(batch))


def matrices_times_vectors(loops: KernelLoops) -> list[MatrixTimesVector]:
    """The kernel's heaviest sum, if it is one, and the others that have its axes."""
    if not loops.sums or not matrix_times_vector(loops, loops.heaviest_first[0]):
        return []
    read = functools.partial(matrix_times_vector, loops)
    return list(like_the_heaviest(loops, read, lambda each: (set(each.rows), each.batch)).values())


@functools.lru_cache(maxsize=64)
def weights_of(loops: KernelLoops, total: UOp, value: UOp) -> Weights | None:
    try:
        found = Weights(sorted(total.src[1:], key=lambda axis: axis.arg[:-1]), value)
    except Unfit:
        return None
    return found if found.is_contiguous and not any(each in loops.sums for each in value.toposort()) else None


def bounds(node: UOp) -> tuple[int, int]:
    """The least and the greatest value of an integer. These see through more bit operations than tinygrad's."""
    whole = int(node.vmin), int(node.vmax)
    if node.op not in _BOUNDED or any(dtypes.is_float(each.dtype) for each in node.src):
        return whole
    ends = [bounds(source) for source in node.src[node.op is Ops.WHERE :]]
    lows, highs = zip(*ends)
    if node.op is Ops.ADD:
        found = sum(lows), sum(highs)
    elif node.op in (Ops.WHERE, Ops.CAST, Ops.BITCAST):
        found = min(lows), max(highs)
    elif min(lows) < 0:
        return whole
    elif node.op is Ops.OR:
        found = 0, (1 << max(highs).bit_length()) - 1
    elif node.op is Ops.MUL:
        found = math.prod(lows), math.prod(highs)
    else:
        found = 0, min(highs) if node.op is Ops.AND else highs[0] << min(highs[1], 64)
    fits = node.dtype == dtypes.weakint or (node.dtype.min <= found[0] and found[1] <= node.dtype.max)
    return (max(found[0], whole[0]), min(found[1], whole[1])) if fits else whole


def _largest(node: UOp) -> float:
    """A bound on the size of a number that is finite."""
    if node.op is Ops.CONST:
        return abs(float(node.arg))
    if not dtypes.is_float(node.dtype):
        return float(max(map(abs, bounds(node))))
    if node.dtype == dtypes.float16:
        return _LARGEST_HALF
    if node.op in (Ops.CAST, Ops.MUL):
        return math.prod(map(_largest, node.src))
    if node.op in (Ops.ADD, Ops.WHERE):
        return sum(map(_largest, node.src[node.op is Ops.WHERE :]))
    return math.inf


def _with_fewer_casts(value: UOp) -> UOp:
    """A choice between two converted integers becomes a converted choice, and a round trip through float16 goes."""
    done: dict[UOp, UOp] = {}
    for old in value.toposort():
        done[old] = node = old.replace(src=tuple(done[source] for source in old.src))
        if packed_bytes.is_round_trip(node):
            done[old] = node.src[0].src[0]
        elif node.op is Ops.WHERE and all(each.op is Ops.CAST for each in node.src[1:]):
            condition, yes, no = node.src[0], node.src[1].src[0], node.src[2].src[0]
            if yes.dtype == no.dtype and dtypes.is_int(yes.dtype):
                done[old] = condition.where(yes, no).cast(node.dtype)
    return done[value]


def _as_float(node: UOp) -> UOp:
    return node.cast(dtypes.float32)


def _bytes(buffer: UOp) -> int:
    return buffer.max_numel() * buffer.dtype.itemsize


def _run(values: list[int]) -> int:
    """The longest run of terms, from any multiple of it, over which the values stay the same."""
    return math.gcd(len(values), *itertools.compress(itertools.count(1), map(operator.ne, values[1:], values)))
