"""Render an expression over stored weights as C vectors, with one chosen term of the sum in each lane.

clang cannot vectorise a loop that takes bytes apart as a quantised format does. Here every lane's address and choices
are known numbers, so loads become whole vectors and fixed shuffles.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from tinygrad.dtype import DType, dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import Unfit
from autotune.compiler.recipes.vector import expressions
from autotune.compiler.recipes.vector.writer import Writer
from autotune.compiler.recipes.weights import Load, Weights

Terms = Sequence[int]  # the one in each lane
_OPERATORS = {
    Ops.ADD: "+", Ops.MUL: "*", Ops.AND: "&", Ops.OR: "|", Ops.XOR: "^", Ops.SHL: "<<", Ops.SHR: ">>", Ops.CDIV: "/",
    Ops.CMOD: "%", Ops.CMPLT: "<", Ops.CMPNE: "!=", Ops.CMPEQ: "==",
}  # fmt: skip
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_SIGNED = {1: dtypes.int8, 2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}


def vector_type(code: Writer, dtype: DType, lanes: int, as_stored: bool = False) -> str:
    """A 16-bit float is held as a float32, and a bool as a byte of all ones or all zeros."""
    if dtype in dtypes.fp8s or dtype == dtypes.float64:
        raise Unfit(f"its weights hold a {dtype.name}")
    if dtypes.is_float(dtype):
        name, element = ("f16", "__fp16") if as_stored and dtype == dtypes.float16 else ("f32", "float")
    else:
        sign, size = "unsigned" if dtypes.is_unsigned(dtype) else "signed", _size(dtype)
        name, element = f"{sign[0]}{8 * size}", f"{sign} {_INTEGERS[size]}"
    name += f"x{lanes}"
    code.helpers[name] = f"typedef {element} {name} __attribute__((ext_vector_type({lanes}), aligned(1)));"
    return name


def shuffled(first: str, second: str, order: Iterable[int]) -> str:
    return f"__builtin_shufflevector({first}, {second}, {', '.join(map(str, order))})"


def gathered(code: Writer, pointer: str, offsets: Sequence[int], dtype: DType = dtypes.float32, unit: int = 0) -> str:
    """The numbers at some offsets, which count in `unit` bytes. It reads nothing before or after them."""
    lanes, first, step = len(offsets), min(offsets), dtype.itemsize // (unit or dtype.itemsize)
    places, strays = zip(*(divmod(offset - first, step) for offset in offsets))
    if (span := max(places) + 1).bit_count() > 1 or span > 4 * lanes or any(strays):
        low, high = (gathered(code, pointer, half, dtype, unit) for half in pieces(offsets, lanes // 2))
        return f"({vector_type(code, dtype, lanes)}){shuffled(low, high, range(lanes))}"
    loaded = f"*(const {vector_type(code, dtype, span)}*)({pointer} + {first})"
    is_whole = places == tuple(range(lanes))
    return loaded if is_whole else f"({vector_type(code, dtype, lanes)}){shuffled(loaded, loaded, places)}"


def blended(yes: str, no: str, holds: Sequence[int]) -> str:
    """Each lane from one vector or the other."""
    return yes if all(holds) else shuffled(yes, no, (at + len(holds) * (not each) for at, each in enumerate(holds)))


def pieces(numbers: Sequence[int], length: int) -> list[Sequence[int]]:
    return [numbers[start : start + length] for start in range(0, len(numbers), length)]


def picked(numbers: Sequence[int], terms: Terms) -> list[int]:
    return [int(numbers[term]) for term in terms]


class Row:
    """One row of weights, at the present output position. It works out here whatever does not change along the sum."""

    def __init__(self, code: Writer, weights: Weights, name: str) -> None:
        self.code, self.weights = code, weights
        self.constants: dict[UOp, str] = {}
        for at, node in enumerate(dict.fromkeys(_constant_along_the_sum(weights))):
            self.constants[node] = f"{name}_{at}"
            code.line(f"{'float' if dtypes.is_float(node.dtype) else 'long'} {name}_{at};")

    def find(self, function: str) -> None:
        """Fill in those values."""
        for at, (node, name) in enumerate(self.constants.items()):
            result = expressions.result(dtypes.float32 if dtypes.is_float(node.dtype) else dtypes.int64)
            self.code.call(f"{function}_{at}", result.store(node.cast(result.dtype)), f"&{name}")

    def address(self, load: Load, periods: str) -> str:
        """Of the first element of the row, moved on by some periods."""
        start = self.constants.get(load.row) or load.row.arg
        advance = self.weights.advance(load, self.weights.period)
        return f"{self.code.name(load.buffer)} + {start} + (long long){periods} * {advance}"


class Lanes:
    """Renders into one C scope. Terms count from the start of period number `periods` of the row."""

    def __init__(self, row: Row, periods: str) -> None:
        self._row, self._periods, self._code, self._weights = row, periods, row.code, row.weights
        self._known: dict[tuple[UOp, DType, tuple[int, ...]], str] = {}

    def value(self, node: UOp, terms: Terms, dtype: DType | None = None) -> str:
        """The name of a vector. There must be a power of two of terms. `dtype` is for a node that is weakly typed."""
        dtype = dtype if dtype and node.dtype in dtypes.weaks else _held_as(node)
        if (key := (node, dtype, tuple(terms))) not in self._known:
            self._known[key] = self.named(dtype, len(terms), self._render(node, terms, dtype))
        return self._known[key]

    def named(self, dtype: DType, lanes: int, text: str) -> str:
        name = self._code.fresh_name()
        self._code.line(f"const {self.type(dtype, lanes)} {name} = {text};")
        return name

    def type(self, dtype: DType, lanes: int) -> str:
        return vector_type(self._code, dtype, lanes)

    def converted(self, vector: str, dtype: DType, lanes: int) -> str:
        return f"__builtin_convertvector({vector}, {self.type(dtype, lanes)})"

    def _render(self, node: UOp, terms: Terms, dtype: DType) -> str:
        lanes, kind = len(terms), self.type(dtype, len(terms))
        if node.op is Ops.CONST:
            return self._spread(_literal(node.arg), dtype, lanes)
        if node in self._row.constants:
            return self._spread(self._row.constants[node], dtype, lanes)
        if node in self._weights.choices:
            numbers = (-each if dtype == dtypes.bool else each for each in picked(self._weights.choices[node], terms))
            return f"({kind}){{{', '.join(map(str, numbers))}}}"
        if node in self._weights.loads:
            return self._loaded(self._weights.loads[node], terms, dtype)
        if node.op is Ops.INDEX:
            index, table = self.value(node.src[1], terms), self._code.name(node.src[0])
            return f"({kind}){{{', '.join(f'{table}[{index}[{lane}]]' for lane in range(lanes))}}}"
        if node.op is Ops.WHERE:
            return self._chosen(node, terms, dtype)
        if node.op is Ops.BITCAST:
            return self._reinterpreted(self.value(node.src[0], terms), node.src[0].dtype, dtype, lanes)
        if node.op is Ops.CAST:
            return self._cast(self.value(node.src[0], terms), node.src[0].dtype, dtype, lanes)
        return self._operation(node, terms, dtype)

    def _operation(self, node: UOp, terms: Terms, dtype: DType) -> str:
        if node.dtype == dtypes.bool:
            dtype = next((each.dtype for each in node.src if each.dtype not in dtypes.weaks), dtypes.int64)
        left, right = (self.value(source, terms, dtype) for source in node.src)
        operator = _OPERATORS[node.op]
        if dtype == dtypes.bool and node.op in (Ops.ADD, Ops.MUL, Ops.CMPLT):
            operator = {Ops.ADD: "|", Ops.MUL: "&", Ops.CMPLT: ">"}[node.op]
        if node.dtype == dtypes.bool:
            return self.converted(f"{left} {operator} {right}", node.dtype, len(terms))
        return self._rounded(f"{left} {operator} {right}", dtype, len(terms))

    def _chosen(self, node: UOp, terms: Terms, dtype: DType) -> str:
        (condition, yes, no), lanes = node.src, len(terms)
        if condition not in self._weights.choices:
            sides = self.value(yes, terms, dtype), self.value(no, terms, dtype)
            return self._select(self.value(condition, terms), *sides, dtype, lanes)
        if len(set(holds := picked(self._weights.choices[condition], terms))) == 1:
            return self.value(yes if holds[0] else no, terms, dtype)
        return blended(self.value(yes, terms, dtype), self.value(no, terms, dtype), holds)

    def _select(self, condition: str, yes: str, no: str, dtype: DType, lanes: int) -> str:
        bits = _SIGNED[4 if dtypes.is_float(dtype) else _size(dtype)]
        mask, as_bits = self.named(bits, lanes, self.converted(condition, bits, lanes)), self.type(bits, lanes)
        return f"({self.type(dtype, lanes)})({mask} & ({as_bits}){yes} | ~{mask} & ({as_bits}){no})"

    def _loaded(self, load: Load, terms: Terms, dtype: DType) -> str:
        lanes, pointer = len(terms), self._row.address(load, self._periods)
        stored = {dtypes.bfloat16: dtypes.uint16, dtypes.float16: dtypes.uint16}.get(dtype, dtype)
        text = gathered(self._code, pointer, picked(load.offsets, terms), stored, load.buffer.dtype.itemsize)
        text = f"-{text}" if dtype == dtypes.bool else self._reinterpreted(f"({text})", stored, dtype, lanes)
        if load.gate is None:
            return text
        zero = self._spread("0", dtype, lanes)
        return self._select(self.value(load.gate, terms), self.named(dtype, lanes, text), zero, dtype, lanes)

    def _reinterpreted(self, vector: str, before: DType, after: DType, lanes: int) -> str:
        if before in (dtypes.float16, dtypes.bfloat16):
            raise Unfit("it takes the bits of a 16-bit float")
        if after == dtypes.bfloat16:
            return f"({self.type(after, lanes)})({self.converted(vector, dtypes.uint32, lanes)} << 16)"
        same_bits = f"({vector_type(self._code, after, lanes, True)}){vector}"
        return self.converted(same_bits, after, lanes) if after == dtypes.float16 else same_bits

    def _cast(self, vector: str, before: DType, after: DType, lanes: int) -> str:
        if after == dtypes.bool:
            return self.converted(f"{vector} != {self._spread('0', before, lanes)}", after, lanes)
        if dtypes.is_float(after) and _size(before) < 4 and not dtypes.is_float(before):
            vector = self.converted(vector, dtypes.int32, lanes)  # clang's direct way is slower
        return self._rounded(
            self.converted(f"-{vector}" if before == dtypes.bool else vector, after, lanes), after, lanes
        )

    def _rounded(self, vector: str, dtype: DType, lanes: int) -> str:
        if dtype == dtypes.bfloat16:
            raise Unfit("its weights are rounded to bfloat16")
        if dtype != dtypes.float16:
            return vector
        narrow = f"__builtin_convertvector({vector}, {vector_type(self._code, dtype, lanes, True)})"
        return self.converted(narrow, dtype, lanes)

    def _spread(self, number: str, dtype: DType, lanes: int) -> str:
        text = f"({self.type(dtype, lanes)})({'-' * (dtype == dtypes.bool)}{number})"
        return self._rounded(text, dtype, lanes)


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


def _size(dtype: DType) -> int:
    return 4 if dtype in dtypes.weaks else dtype.itemsize


def _literal(number: float) -> str:
    if not isinstance(number, float):
        return f"{int(number)}{'' if abs(number) < 1 << 31 else 'll' if number < 1 << 63 else 'ull'}"
    if math.isfinite(number):
        return f"(float){float(number).hex()}"
    return '__builtin_nanf("")' if math.isnan(number) else f"{'-' * (number < 0)}__builtin_inff()"
