"""Typed C expressions, which are put together with Python's operators.

`pointer[row * 16 + column]` and `sums + number * vector` give the C that they look like. An index whose value is known
is a plain `int`, so Python folds the constants, and `isinstance(index, int)` asks whether it is one.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeAlias, TypeVar

from tinygrad.dtype import DType, dtypes

from autotune.compiler.recipes.loops import Unfit

V = TypeVar("V", bound="Value", covariant=True)
W = TypeVar("W", bound="Value")
Index: TypeAlias = "Int | int"

# How tightly C binds each operator.
_BINDING = {
    "||": 1, "|": 2, "^": 3, "&": 4, "==": 5, "!=": 5, "<": 6, "<=": 6, ">": 6, "<<": 7, ">>": 7, "+": 8, "-": 8,
    "*": 9, "/": 9, "%": 9,
}  # fmt: skip
_CHOICE, _UNARY, _ATOM = 0, 10, 11
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}


@dataclass(frozen=True)
class Type(Generic[V]):
    name: str  # in C
    holder: type[V]  # the class of its values

    def named(self, name: str) -> V:
        return self.holder(self, name)

    def cast(self, value: Value | float) -> V:
        """As in C: a number is converted, or spread over a vector, and a vector keeps its bits."""
        return self.holder(self, f"({self.name}){_operand(value, _UNARY)}", _UNARY)

    def call(self, function: str, *arguments: Value | float) -> V:
        """Of a function that returns this type."""
        return self.named(f"{function}({', '.join(map(text_of, arguments))})")

    @property
    def pointer(self) -> PointerType[V]:
        return PointerType(f"{self.name}*", Pointer, self)


@dataclass(frozen=True)
class PointerType(Type["Pointer[V]"]):
    element: Type[V]


@dataclass(frozen=True)
class Value:
    type: Type[Any]
    text: str
    binding: int = _ATOM  # of its outermost operator

    def __str__(self) -> str:
        """Safe to put anywhere in a line of C."""
        return _operand(self, _UNARY)

    def __bool__(self) -> bool:
        raise TypeError(f"{self.text} has no value until the kernel runs")

    @property
    def address(self) -> Pointer[Self]:
        return Pointer(self.type.pointer, f"&{self}", _UNARY)

    def combined(self, operator: str, other: Value | float) -> Self:
        """With any of C's binary operators."""
        return self._like(self, operator, other)

    def _like(self, left: Value | float, operator: str, right: Value | float) -> Self:
        binding = _BINDING[operator]
        return type(self)(self.type, f"{_operand(left, binding)} {operator} {_operand(right, binding + 1)}", binding)


class Arithmetic(Value):
    """What has arithmetic: an integer, a float or a vector."""

    def __add__(self, other: Self | float) -> Self:
        return self.combined("+", other)

    def __sub__(self, other: Self | float) -> Self:
        return self.combined("-", other)

    def __mul__(self, other: Self | float) -> Self:
        is_spread = isinstance(other, Vector) and not isinstance(self, Vector)
        return NotImplemented if is_spread else self.combined("*", other)

    def __and__(self, other: Self | int) -> Self:
        return self.combined("&", other)

    def __or__(self, other: Self | int) -> Self:
        return self.combined("|", other)

    def __lshift__(self, bits: int) -> Self:
        return self.combined("<<", bits) if bits else self

    def __rshift__(self, bits: int) -> Self:
        return self.combined(">>", bits) if bits else self

    def __neg__(self) -> Self:
        return type(self)(self.type, f"-{_operand(self, _ATOM)}", _UNARY)

    def __invert__(self) -> Self:
        return type(self)(self.type, f"~{self}", _UNARY)


class Scalar(Arithmetic):
    """Its comparisons are C's. `==` stays Python's, and says whether two expressions are the same."""

    def __lt__(self, other: Scalar | float) -> Int:
        return self._compared("<", other)

    def __le__(self, other: Scalar | float) -> Int:
        return self._compared("<=", other)

    def __gt__(self, other: Scalar | float) -> Int:
        return self._compared(">", other)

    def differs_from(self, other: Scalar | float) -> Int:
        return self._compared("!=", other)

    def _compared(self, operator: str, other: Scalar | float) -> Int:
        return Int(INT, self.combined(operator, other).text, _BINDING[operator])


class Int(Scalar):
    """An integer that is known only as the kernel runs. Its `//` and `%` are C's, and so for numbers from 0 up."""

    def __add__(self, other: Index) -> Int:  # type: ignore[override]
        return self if other == 0 else self._like(self, "+", other)

    def __radd__(self, other: int) -> Int:
        return self if other == 0 else self._like(other, "+", self)

    def __sub__(self, other: Index) -> Int:  # type: ignore[override]
        return self if other == 0 else self._like(self, "-", other)

    def __rsub__(self, other: int) -> Int:
        return self._like(other, "-", self)

    def __mul__(self, other: Index) -> Int:  # type: ignore[override]
        return NotImplemented if isinstance(other, Vector) else self if other == 1 else self._like(self, "*", other)

    def __rmul__(self, other: int) -> Index:
        return 0 if other == 0 else self * other

    def __floordiv__(self, other: Index) -> Int:
        return self if other == 1 else self._like(self, "/", other)

    def __mod__(self, other: Index) -> Int:
        return self._like(self, "%", other)

    def _like(self, left: Value | float, operator: str, right: Value | float) -> Self:
        """It has the type that C promotes its two sides to."""
        widest = max((each.type for each in (left, right) if isinstance(each, Int)), key=_rank)
        return replace(super()._like(left, operator, right), type=widest)


class Pointer(Value, Generic[V]):
    type: PointerType[V]

    def __add__(self, offset: Index) -> Self:
        return self if offset == 0 else self.combined("+", offset)

    def __getitem__(self, at: Index) -> V:
        return self.type.element.named(f"{_operand(self, _ATOM)}[{text_of(at)}]")

    def to(self, element: Type[W]) -> Pointer[W]:
        """The same address, as that of another type."""
        return element.pointer.cast(self) if element != self.type.element else self  # type: ignore[return-value]


@dataclass(frozen=True)
class VectorType(Type["Vector"]):
    dtype: DType
    lanes: int
    typedefs: dict[str, str] = field(compare=False)  # the kernel's, which each type that is made from this one joins

    def like(self, dtype: DType | None = None, lanes: int | None = None, as_stored: bool = False) -> VectorType:
        """With another element or length. It may lie at any address.

        A bool is held as a byte of all ones or all zeros, and a 16-bit float as a float32, unless it is `as_stored`.
        """
        dtype, lanes = dtype or self.dtype, lanes or self.lanes
        if dtype in dtypes.fp8s or dtype == dtypes.float64:
            raise Unfit(f"its weights hold a {dtype.name}")
        if dtypes.is_float(dtype):
            name, element = ("f16", "__fp16") if as_stored and dtype == dtypes.float16 else ("f32", "float")
        else:
            sign, size = "unsigned" if dtypes.is_unsigned(dtype) else "signed", dtype.itemsize
            name, element = f"{sign[0]}{8 * size}", f"{sign} {_INTEGERS[size]}"
        name += f"x{lanes}"
        self.typedefs[name] = f"typedef {element} {name} __attribute__((ext_vector_type({lanes}), aligned(1)));"
        return VectorType(name, Vector, dtype, lanes, self.typedefs)

    @property
    def bytes_in_a_lane(self) -> int:
        return 4 if dtypes.is_float(self.dtype) else self.dtype.itemsize

    def of(self, lanes: Iterable[Value | float]) -> Vector:
        return self.named(f"({self.name}){{{', '.join(map(text_of, lanes))}}}")

    def convert(self, vector: Vector) -> Vector:
        """Each lane keeps its value."""
        return self.named(f"__builtin_convertvector({vector.text}, {self.name})")


class Vector(Arithmetic):
    type: VectorType

    def __rmul__(self, number: Scalar) -> Vector:
        return self._like(number, "*", self)

    def __getitem__(self, lane: Index) -> Any:
        """A float or an integer."""
        return (FLOAT if dtypes.is_float(self.type.dtype) else INT).named(f"{_operand(self, _ATOM)}[{text_of(lane)}]")

    def converted(self, dtype: DType) -> Vector:
        return self.type.like(dtype).convert(self)

    def bits_as(self, dtype: DType) -> Vector:
        """The same bytes, in as many lanes of this type as they fill."""
        lanes = self.type.lanes * self.type.bytes_in_a_lane // dtype.itemsize
        return self.type.like(dtype, lanes, as_stored=True).cast(self)

    def shuffled(self, order: Sequence[int], other: Vector | None = None) -> Vector:
        """The lanes of `other` are numbered on from this vector's."""
        found = self.type.call("__builtin_shufflevector", self, self if other is None else other, *order)
        return found if len(order) == self.type.lanes else self.type.like(lanes=len(order)).cast(found)

    def blended(self, other: Vector, holds: Sequence[int]) -> Vector:
        """This vector in the lanes where `holds` is true, and the other one elsewhere."""
        order = [at + len(holds) * (not each) for at, each in enumerate(holds)]
        return self if all(holds) else self.shuffled(order, other)


VOID, FLOAT = Type("void", Value), Type("float", Scalar)
CHAR, SHORT, INT, UNSIGNED, LONG = (Type(name, Int) for name in ("char", "short", "int", "unsigned", "long"))
UNSIGNED_LONG = Type("unsigned long", Int)


def floats(name: str) -> Pointer[Scalar]:
    return FLOAT.pointer.named(name)


def aligned(address: Pointer[Scalar]) -> Pointer[Scalar]:
    """Tells clang that it starts a cache line."""
    return address.type.call("__builtin_assume_aligned", address, 64)


def least(first: Index, second: Index) -> Index:
    if isinstance(first, int) and isinstance(second, int):
        return min(first, second)
    return INT.call("LEAST", first, second)


def divided_up(amount: Index, unit: int) -> Index:
    return (amount + (unit - 1)) // unit


def is_multiple(amount: Index, unit: int) -> bool:
    """Whether that is known before the kernel runs."""
    return isinstance(amount, int) and amount % unit == 0


def choose(kind: Type[W], condition: Int, yes: Value | float, no: Value | float) -> W:
    return kind.holder(kind, f"{_operand(condition, 1)} ? {_operand(yes, 1)} : {text_of(no)}", _CHOICE)


def either(first: Int, *others: Int) -> Int:
    return first.combined("||", either(*others)) if others else first


def seldom(condition: Int) -> Int:
    return INT.call("__builtin_expect", condition, 0)


def text_of(value: Value | float) -> str:
    """In C. A Python float becomes a float32."""
    if isinstance(value, Value):
        return value.text
    if not isinstance(value, float):
        return f"{int(value)}{'' if abs(value) < 1 << 31 else 'll' if value < 1 << 63 else 'ull'}"
    if math.isfinite(rounded := ctypes.c_float(value).value):
        return f"{rounded!r}f"
    return '__builtin_nanf("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inff()"


def _operand(value: Value | float, binding: int) -> str:
    """In brackets, unless it binds this tightly."""
    return f"({value.text})" if isinstance(value, Value) and value.binding < binding else text_of(value)


def _rank(kind: Type[Any]) -> int:
    return (CHAR, SHORT, INT, UNSIGNED, LONG, UNSIGNED_LONG).index(kind)
