"""Hand a value of any type between generated loops and tinygrad's expressions, through memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tinygrad.dtype import DType, dtypes
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel.identities import identity
from autotune.compiler.kernel.sparse_reductions import Scan, Scatter
from autotune.compiler.recipes.kind import FirstTries
from autotune.compiler.recipes.loops import Unfit
from autotune.compiler.recipes.vector import expressions
from autotune.compiler.recipes.vector.values import FLOAT, LONG, Int, Pointer, Scalar, Type, Value, floats
from autotune.compiler.recipes.vector.writer import Writer

_FIRST_SLOT = 2500  # beyond any kernel's own, and those of its sums
_WORTH_THREADS = 30_000  # elements
_C_TYPES = {dtypes.float32: "float", dtypes.float64: "double", dtypes.bool: "_Bool"}
_C_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}

_Found = TypeVar("_Found", Scan, Scatter)


def held_as(node: UOp) -> DType:
    """Narrow floats are worked out in float32."""
    if dtypes.is_float(node.dtype):
        return dtypes.float64 if node.dtype == dtypes.float64 else dtypes.float32
    return dtypes.int64 if node.dtype == dtypes.weakint else node.dtype


def c_type(node: UOp) -> Type[Scalar]:
    dtype = held_as(node)
    sign = "unsigned" if dtypes.is_unsigned(dtype) else "signed"
    return Type(_C_TYPES.get(dtype) or f"{sign} {_C_INTEGERS[dtype.itemsize]}", Scalar)


def array_of(code: Writer, name: str, node: UOp, length: int) -> Pointer[Scalar]:
    """Scratch for so many of its values."""
    return code.reserve(floats(name), -(-length * held_as(node).itemsize // 4)).to(c_type(node))


def put(code: Writer, name: str, node: UOp, place: Pointer[Scalar], instead: Mapping[UOp, Value] = {}) -> None:
    """Store its value at the present position."""
    code.call(name, expressions.result(held_as(node)).store(node.cast(held_as(node))), place, instead)


def value(code: Writer, name: str, node: UOp, instead: Mapping[UOp, Value] = {}) -> Scalar:
    """The same, in a new variable."""
    put(code, name, node, (variable := code.variable(c_type(node))).address, instead)
    return variable


def position(code: Writer, name: str, node: UOp) -> Int:
    """The value of an integer that may lie far outside any axis."""
    code.evaluate(name, node, variable := code.variable(LONG))
    return variable


def exp2(code: Writer, power: Scalar) -> Scalar:
    """tinygrad's own, of a float32."""
    result, found = expressions.result(), code.variable(FLOAT, start=power)
    code.call("rescaling_factor", result.store(result.exp2()), found.address)
    return found


def start(code: Writer, name: str, total: UOp, place: Pointer[Scalar], constant: Any = None) -> None:
    """Store the result of no terms."""
    put(code, f"{name}_start", total.const_like(identity(total) if constant is None else constant), place)


def add(code: Writer, name: str, total: UOp, term: UOp, place: Pointer[Scalar]) -> None:
    """Take the term at the present position into a partial result."""
    result = expressions.result(held_as(total))
    code.call(f"{name}_term", result.store(result.alu(total.arg[0], term.cast(result.dtype))), place)


def cell(number: int, node: UOp) -> UOp:
    """A parameter that points at a value like this one, which the loops have worked out."""
    return UOp.param(_FIRST_SLOT + number, held_as(node), (1,))


def finish(code: Writer, places: Mapping[UOp, Pointer[Scalar]]) -> None:
    """Store the present output, given where each of the kernel's reductions has its result."""
    cells = {total: cell(at, total) for at, total in enumerate(places)}
    loads = {total: each.index(0).cast(total.dtype) for total, each in cells.items()}
    store = code.loops.store.substitute(loads, walk=True)
    code.call("finish", store, instead={cells[total]: place for total, place in places.items()})


def along_one_axis(reductions: list[UOp], read: Callable[[UOp], _Found | None], what: str) -> list[_Found]:
    """Each reduction as `read` finds it. Raises Unfit unless all are of that sort, along the same axis."""
    require_no_nesting(reductions)
    found = [each for each in map(read, reductions) if each]
    if len(found) < len(reductions) or len({each.axis for each in found}) > 1:
        raise Unfit(f"its reductions are not all {what} along one axis")
    return found


def require_no_nesting(reductions: list[UOp]) -> None:
    if not reductions or any(each in other.backward_slice for each in reductions for other in reductions):
        raise Unfit("it has no reduction, or one inside another")


def with_and_without_tasks(numbers: dict[str, int], elements: int, chance: float) -> FirstTries:
    """`elements` is the work that is left to do, which the kernel's own count of operations overstates."""
    if elements >= _WORTH_THREADS:
        yield numbers | {"grain": 16}, chance
    yield numbers, chance * (0.2 if elements >= _WORTH_THREADS else 1)
