"""Render an expression over stored weights as C vectors, with one chosen term of the sum in each lane.

clang cannot vectorise a loop that takes bytes apart as a quantised format does. Here every lane's address and choices
are known numbers, so loads become whole vectors and fixed shuffles.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tinygrad.dtype import DType, dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import Unfit
from autotune.compiler.recipes.vector import bfloat16
from autotune.compiler.recipes.vector.values import FLOAT, LONG, Index, Int, Pointer, Scalar, Type, Vector, VectorType
from autotune.compiler.recipes.vector.writer import Writer
from autotune.compiler.recipes.weights import Load, Weights

Terms = Sequence[int]  # the one in each lane
_OPERATORS = {
    Ops.ADD: "+", Ops.MUL: "*", Ops.AND: "&", Ops.OR: "|", Ops.XOR: "^", Ops.SHL: "<<", Ops.SHR: ">>", Ops.CDIV: "/",
    Ops.CMOD: "%", Ops.CMPLT: "<", Ops.CMPNE: "!=", Ops.CMPEQ: "==",
}  # fmt: skip
_SIGNED = {1: dtypes.int8, 2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}


def gathered(
    code: Writer, pointer: Pointer[Scalar], offsets: Sequence[int], dtype: DType = dtypes.float32, unit: int = 0
) -> Vector:
    """The numbers at some offsets, which count in `unit` bytes. It reads nothing before or after them."""
    lanes, first, step = len(offsets), min(offsets), dtype.itemsize // (unit or dtype.itemsize)
    places, strays = zip(*(divmod(offset - first, step) for offset in offsets))
    if (span := max(places) + 1).bit_count() > 1 or span > 4 * lanes or any(strays):
        low, high = (gathered(code, pointer, half, dtype, unit) for half in pieces(offsets, lanes // 2))
        return low.shuffled(range(lanes), high)
    loaded = (pointer + first).to(code.vector_of(dtype, span))[0]
    return loaded if places == tuple(range(lanes)) else loaded.shuffled(places)


def pieces(numbers: Sequence[int], length: int) -> list[Sequence[int]]:
    return [numbers[start : start + length] for start in range(0, len(numbers), length)]


def picked(numbers: Sequence[int], terms: Terms) -> list[int]:
    return [int(numbers[term]) for term in terms]


def kept_as(node: UOp) -> Type[Scalar]:
    """The type of a variable for a value that does not change along the sum."""
    return FLOAT if dtypes.is_float(node.dtype) else LONG


def parts_over(weights: Weights, axes: Sequence[UOp]) -> list[UOp]:
    """The largest parts of the weights' expression that vary with some of these output axes, and with no other axis."""
    found, pending = [], list(dict.fromkeys(_constant_along_the_sum(weights)))
    for node in pending:
        if not set(node.ranges) <= set(axes):
            pending += [each for each in dict.fromkeys(node.src) if each not in pending]
        elif node.ranges:
            found.append(node)
    if any(node.dtype == dtypes.float64 for node in found):
        raise Unfit("its weights hold a float64")
    return found


class Row:
    """One row of weights, at the present output position. It works out here whatever does not change along the sum."""

    def __init__(self, code: Writer, weights: Weights, name: str) -> None:
        self.code, self.weights = code, weights
        self.constants: dict[UOp, Scalar] = {
            node: code.variable(kept_as(node), f"{name}_{at}")
            for at, node in enumerate(dict.fromkeys(_constant_along_the_sum(weights)))
        }

    def find(self, function: str) -> None:
        """Fill in those values."""
        for at, (node, variable) in enumerate(self.constants.items()):
            self.code.evaluate(f"{function}_{at}", node, variable)

    def address(self, load: Load, periods: Index) -> Pointer[Scalar]:
        """Of the first element of the row, moved on by some periods."""
        start = self.constants.get(load.row, load.row.arg)
        assert isinstance(start, Int | int)
        return (
            self.code.buffer(load.buffer) + start + LONG.cast(periods) * self.weights.advance(load, self.weights.period)
        )


class Lanes:
    """Renders into one C scope. Terms count from the start of period number `periods` of the row."""

    def __init__(self, row: Row, periods: Index) -> None:
        self._row, self._periods, self.code, self._weights = row, periods, row.code, row.weights
        self._known: dict[tuple[UOp, DType, tuple[int, ...]], Vector] = {}

    def value(self, node: UOp, terms: Terms, dtype: DType | None = None) -> Vector:
        """There must be a power of two of terms. `dtype` is for a node that is weakly typed."""
        dtype = dtype if dtype and node.dtype in dtypes.weaks else _held_as(node)
        if (key := (node, dtype, tuple(terms))) not in self._known:
            self._known[key] = kept = self.code.vector_of(dtype, len(terms)).named(self.code.fresh_name())
            self.code.define(kept, self._render(node, terms, kept.type))
        return self._known[key]

    def _render(self, node: UOp, terms: Terms, kind: VectorType) -> Vector:
        if node.op is Ops.CONST:
            return _spread(node.arg, kind)
        if node in self._row.constants:
            return _spread(self._row.constants[node], kind)
        if node in self._weights.choices:
            return kind.of(
                -each if kind.dtype == dtypes.bool else each for each in picked(self._weights.choices[node], terms)
            )
        if node in self._weights.loads:
            return self._loaded(self._weights.loads[node], terms, kind)
        if node.op is Ops.INDEX:
            index, table = self.value(node.src[1], terms), self.code.buffer(node.src[0])
            entries = (table[index[lane]] for lane in range(kind.lanes))
            if node.dtype == dtypes.bfloat16:  # they are held as integers
                return _reinterpreted(kind.like(dtypes.uint16).of(entries), node.dtype)
            return kind.of(entries)
        if node.op is Ops.WHERE:
            return self._chosen(node, terms, kind.dtype)
        if node.op is Ops.BITCAST:
            return _reinterpreted(self.value(node.src[0], terms), kind.dtype)
        if node.op is Ops.CAST:
            return _cast(self.value(node.src[0], terms), kind.dtype)
        return self._operation(node, terms, kind.dtype)

    def _operation(self, node: UOp, terms: Terms, dtype: DType) -> Vector:
        if node.dtype == dtypes.bool:
            dtype = next((each.dtype for each in node.src if each.dtype not in dtypes.weaks), dtypes.int64)
        left, right = (self.value(source, terms, dtype) for source in node.src)
        operator = _OPERATORS[node.op]
        if dtype == dtypes.bool and node.op in (Ops.ADD, Ops.MUL, Ops.CMPLT):
            operator = {Ops.ADD: "|", Ops.MUL: "&", Ops.CMPLT: ">"}[node.op]
        found = left.combined(operator, right)
        return found.converted(dtypes.bool) if node.dtype == dtypes.bool else _rounded(found, dtype)

    def _chosen(self, node: UOp, terms: Terms, dtype: DType) -> Vector:
        condition, yes, no = node.src
        if condition not in self._weights.choices:
            sides = self.value(yes, terms, dtype), self.value(no, terms, dtype)
            return self._select(self.value(condition, terms), *sides)
        if len(set(holds := picked(self._weights.choices[condition], terms))) == 1:
            return self.value(yes if holds[0] else no, terms, dtype)
        return self.value(yes, terms, dtype).blended(self.value(no, terms, dtype), holds)

    def _select(self, condition: Vector, yes: Vector, no: Vector) -> Vector:
        mask = self.code.let(condition.converted(_SIGNED[yes.type.bytes_in_a_lane]))
        return yes.type.cast(mask & mask.type.cast(yes) | ~mask & mask.type.cast(no))

    def _loaded(self, load: Load, terms: Terms, kind: VectorType) -> Vector:
        pointer, dtype = self._row.address(load, self._periods), kind.dtype
        stored = {dtypes.bfloat16: dtypes.uint16, dtypes.float16: dtypes.uint16}.get(dtype, dtype)
        found = gathered(self.code, pointer, picked(load.offsets, terms), stored, load.buffer.dtype.itemsize)
        found = -found if dtype == dtypes.bool else _reinterpreted(found, dtype)
        if load.gate is None:
            return found
        return self._select(self.value(load.gate, terms), self.code.let(found), _spread(0, kind))


def _reinterpreted(vector: Vector, dtype: DType) -> Vector:
    if vector.type.dtype in (dtypes.float16, dtypes.bfloat16):
        raise Unfit("it takes the bits of a 16-bit float")
    if dtype == dtypes.bfloat16:
        return vector.type.like(dtype).cast(vector.converted(dtypes.uint32) << 16)
    same_bits = vector.type.like(dtype, as_stored=True).cast(vector)
    return same_bits.converted(dtype) if dtype == dtypes.float16 else same_bits


def _cast(vector: Vector, dtype: DType) -> Vector:
    before = vector.type.dtype
    if dtype == dtypes.bool:
        return vector.combined("!=", _spread(0, vector.type)).converted(dtype)
    if dtypes.is_float(dtype) and vector.type.bytes_in_a_lane < 4:
        vector = vector.converted(dtypes.int32)  # clang's direct way is slower
    return _rounded((-vector if before == dtypes.bool else vector).converted(dtype), dtype)


def _rounded(vector: Vector, dtype: DType) -> Vector:
    if dtype == dtypes.bfloat16:
        return bfloat16.rounded(vector)
    if dtype != dtypes.float16:
        return vector
    return vector.type.like(dtype, as_stored=True).convert(vector).converted(dtype)


def _spread(number: Scalar | float, kind: VectorType) -> Vector:
    return _rounded(kind.cast(-number if kind.dtype == dtypes.bool else number), kind.dtype)


def _constant_along_the_sum(weights: Weights) -> Iterator[UOp]:
    """The largest such parts of the weights' expression, but for plain numbers."""
    pending = [each for each in (weights.code, weights.scale, weights.offset) if each is not None]
    pending += [each for _, each in weights.steps]
    for node in pending:
        if not weights.varies(node):
            yield from () if node.op is Ops.CONST else (node,)
        elif load := weights.loads.get(node):
            pending += [each for each in (load.row, load.gate) if each is not None]
        elif node not in weights.choices:
            pending += [each for each in node.src[node.op is Ops.INDEX :] if each not in pending]


def _held_as(node: UOp) -> DType:
    if node.dtype != dtypes.weakint:
        return dtypes.float32 if node.dtype in dtypes.weaks else node.dtype
    return dtypes.int32 if dtypes.int32.min <= node.vmin and node.vmax <= dtypes.int32.max else dtypes.int64
