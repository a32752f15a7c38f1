"""C statements over the expressions of values.py: variables, assignments, conditions and loops."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any, overload

from tinygrad.dtype import DType, dtypes

from autotune.compiler.recipes.vector.values import (
    INT,
    UNSIGNED,
    Index,
    Int,
    Pointer,
    Type,
    Value,
    Vector,
    VectorType,
    W,
    is_multiple,
    text_of,
)

LANES = 4, 8, 16  # float32s in a vector of NEON, AVX2 and AVX-512
INLINE = "static inline __attribute__((always_inline))"


class Code:
    """The body of a function, as it is being written, and what has to stand before it."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.helpers = {  # the macros, types and functions that the body uses, by name
            "LEAST": "#define LEAST(a, b) ((a) < (b) ? (a) : (b))",
            "vector": f"typedef float vector __attribute__((ext_vector_type({lanes})));",
        }
        self.vector = VectorType("vector", Vector, dtypes.float32, lanes, self.helpers)  # only at aligned addresses
        self._lines: list[str] = []
        self._depth, self._numbers = 1, itertools.count()

    def vector_of(self, dtype: DType, lanes: int | None = None) -> VectorType:
        return self.vector.like(dtype, lanes)

    def fresh_name(self) -> str:
        return f"value{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @overload
    def let(self, value: W, name: str = "") -> W: ...
    @overload
    def let(self, value: int, name: str = "") -> Int: ...
    def let(self, value: Value | int, name: str = "") -> Value:
        """Work a value out once, under a name."""
        named: Value = (value.type if isinstance(value, Value) else INT).named(name or self.fresh_name())
        self.line(f"{'' if isinstance(named, Pointer) else 'const '}{declared(named)} = {text_of(value)};")
        return named

    def define(self, variable: Value, value: Value | int) -> None:
        """The same, for a variable that other expressions already name."""
        self.line(f"const {declared(variable)} = {text_of(value)};")

    def variable(self, kind: Type[W], name: str = "", start: Value | float | None = None) -> W:
        named = kind.named(name or self.fresh_name())
        self.line(f"{declared(named)}{'' if start is None else f' = {text_of(start)}'};")
        return named

    def local_array(self, kind: Type[W], name: str, length: int, aligned: bool = False) -> Pointer[W]:
        """A small one, which clang may keep in registers."""
        self.line(f"{kind.name} {name}[{length}]{' __attribute__((aligned(64)))' * aligned};")
        return kind.pointer.named(name)

    def bits_at(self, address: Pointer[Any], name: str = "") -> Int:
        """Four bytes, whatever type they were written as."""
        bits = self.variable(UNSIGNED, name)
        self.do("__builtin_memcpy", bits.address, address, 4)
        return bits

    def set(self, place: Value, value: Value | float) -> None:
        self.line(f"{place} = {text_of(value)};")

    def add(self, place: W, value: W) -> None:
        """If the value is a product, clang fuses the two."""
        self.line(f"{place} += {value.text};")

    def do(self, function: str, *arguments: Value | int) -> None:
        self.line(f"{function}({', '.join(map(text_of, arguments))});")

    def give_back(self, value: Value) -> None:
        self.line(f"return {value.text};")

    def pragma(self, text: str) -> None:
        self.line(f"#pragma {text}")

    @contextlib.contextmanager
    def scope(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextlib.contextmanager
    def function(
        self, head: str, name: str, parameters: Sequence[Value], apart: Container[Value] = ()
    ) -> Iterator[None]:
        """The lines in here become a helper. `head` has its attributes and the type that it returns."""
        with self.aside() as lines, self.scope(f"{head} {signature(name, parameters, apart)}"):
            yield
        self.helpers[name] = "\n".join(lines)

    @contextlib.contextmanager
    def aside(self) -> Iterator[list[str]]:
        """The lines in here go into a list of their own."""
        outer, self._lines, self._depth = (self._lines, self._depth), [], 0
        yield self._lines
        self._lines, self._depth = outer

    def when(self, condition: Int | bool) -> contextlib.AbstractContextManager[None]:
        return self.scope("" if condition is True else f"if ({text_of(condition)})")

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        return self.scope("else")

    @contextlib.contextmanager
    def loop(self, name: str, end: Index, step: Index = 1, start: Index = 0, unroll: bool = True) -> Iterator[Int]:
        """Like `for name in range(start, end, step)`. With `unroll`, clang may unroll it."""
        counter = INT.named(name)
        with self.loop_while(counter, counter < end, step, start, unroll):
            yield counter

    def loop_while(
        self, counter: Int, condition: Int, step: Index, start: Index | None = None, unroll: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        """With no `start`, the counter is a variable that goes on from where it is."""
        if not unroll:
            self.pragma("nounroll")
        first = "" if start is None else f"{declared(counter)} = {text_of(start)}"
        onward = f"{counter}++" if step == 1 else f"{counter} += {text_of(step)}"
        return self.scope(f"for ({first}; {condition.text}; {onward})")

    def vector_loop(
        self, name: str, length: Index, longest: int, at_once: int = 1
    ) -> contextlib.AbstractContextManager[Int]:
        """A loop that clang makes vector code of."""
        self.ask_for_vectors(length, longest, at_once)
        return self.loop(name, length)

    def ask_for_vectors(self, length: Index, longest: int, at_once: int = 1) -> None:
        """For the loop that follows. With AVX-512 its last vector is masked.

        clang then masks every vector of the loop. With AVX2 that is slower than a scalar end: its masked store is slow
        on AMD's cores, and it has none for 16-bit numbers.
        """
        lanes = min(self.lanes, 1 << (longest - 1).bit_length())
        if lanes >= LANES[0]:
            together = f"interleave_count({min(at_once, 1 << ((longest - 1) // lanes).bit_length())})"
            masked = " vectorize_predicate(enable)" * (self.lanes == LANES[-1] and not is_multiple(length, lanes))
            self.pragma(f"clang loop vectorize_width({lanes}) {together} unroll(disable){masked}")


def declared(variable: Value) -> str:
    return f"{variable.type.name} {variable.text}"


def signature(name: str, parameters: Sequence[Value], apart: Container[Value]) -> str:
    """The pointers that are `apart` overlap no other."""
    texts = (f"{each.type.name} restrict {each}" if each in apart else declared(each) for each in parameters)
    return f"{name}({', '.join(texts)})"
