"""Evaluate a kernel's values at many positions at once, with numpy and none of tinygrad's code generator."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tinygrad.dtype import DType, Invalid, dtypes
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import index_arrays, inspection
from autotune.compiler.kernel.identities import identity

Position = Mapping[UOp, np.ndarray]
Read = Callable[[int, np.ndarray], np.ndarray]  # the numbers in a slot, at addresses that may lie outside it
ARITHMETIC: dict[Ops, Callable[..., Any]] = index_arrays.ARITHMETIC | {
    Ops.EXP2: np.exp2, Ops.LOG2: np.log2, Ops.SIN: np.sin, Ops.SQRT: np.sqrt, Ops.RECIPROCAL: np.reciprocal,
    Ops.TRUNC: np.trunc, Ops.SHL: np.left_shift, Ops.SHR: np.right_shift, Ops.CMOD: np.fmod,
    Ops.CDIV: lambda a, b: a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b,
    Ops.FLOORMOD: lambda a, b: a - a // b * b,  # numpy divides by one number much faster than it takes a remainder
    Ops.MAX: lambda a, b: np.where(a < b, b, a),
}  # fmt: skip
_REDUCTIONS: dict[Ops, np.ufunc] = {Ops.ADD: np.add, Ops.MUL: np.multiply, Ops.MAX: np.fmax}
_MOST_ELEMENTS = 1 << 20  # positions times the terms of their reductions
_MOST_POSITIONS = 1 << 16
_CACHED_ELEMENTS = 1 << 15  # a reduction's terms are worked out in arrays of about this size


def can_evaluate(value: UOp) -> bool:
    def is_known(node: UOp) -> bool:
        if any(map(_is_masked, node.src)) and node.op is not Ops.INDEX:
            return False
        if node.op is Ops.INDEX:
            return len(node.src) == 2 and node.src[0].op is Ops.PARAM
        if node.op is Ops.REDUCE:
            return all(axis.op is Ops.RANGE for axis in node.src[1:])
        if node.op is Ops.RANGE:
            return all(each.op not in (Ops.RANGE, Ops.INDEX) for each in node.src[0].toposort())
        return node.op in ARITHMETIC or node.op in (Ops.CONST, Ops.BITCAST)

    nodes = value.toposort(lambda node: node.op is not Ops.PARAM)
    return all(is_known(node) and node.dtype not in dtypes.fp8s for node in nodes)


def reading(buffers: Mapping[int, np.ndarray]) -> Read:
    return lambda slot, addresses: buffers[slot].take(addresses, mode="clip")


@functools.lru_cache(maxsize=64)
def in_order(value: UOp) -> list[UOp]:
    """The nodes that it is made of, sources first. What lies under a reduction is left out."""
    leaves = Ops.REDUCE, Ops.RANGE, Ops.PARAM
    inner = value.toposort(lambda node: node.op not in leaves)
    sources = (source for node in inner for source in node.src[node.op is Ops.INDEX :] if source.op in leaves)
    return [*dict.fromkeys(sources), *inner] if inner else [value]


@functools.lru_cache(maxsize=64)
def invariants(reduction: UOp) -> list[UOp]:
    """The reductions in its terms that are the same for all of them, as a softmax's maximum is. Sources come first."""
    inner = (node for node in reduction.src[0].toposort() if node.op is Ops.REDUCE)
    return [node for node in inner if node.ranges.keys() <= reduction.ranges.keys()]


@functools.lru_cache(maxsize=64)
def steps(value: UOp) -> list[UOp]:
    """The nodes of `in_order`, with each reduction's invariants before it, so that those are worked out once."""
    each = ([*invariants(node), node] if node.op is Ops.REDUCE else [node] for node in in_order(value))
    return list(dict.fromkeys(node for nodes in each for node in nodes))


def _varying(reduction: UOp) -> list[UOp]:
    """The nodes that are worked out for each of its terms."""
    return [node for node in steps(reduction.src[0]) if node not in invariants(reduction)]


class Evaluator:
    """Each float is rounded to its type, and terms are taken one after another, as a plain loop does."""

    def __init__(self, read: Read, variables: Mapping[str, int]) -> None:
        self._read, self._variables = read, variables
        self._sizes: dict[UOp, int] = {}

    def size(self, axis: UOp) -> int:
        if axis not in self._sizes:
            self._sizes[axis] = max(0, inspection.evaluate(axis.src[0], {}, self._variables))
        return self._sizes[axis]

    def positions(self, value: UOp, rng: np.random.Generator) -> Position:
        """Along the value's axes, in random order: all of them, or as many as are quick to evaluate."""
        sizes = [max(1, self.size(axis)) for axis in value.ranges]
        most = min(_MOST_POSITIONS, max(1, _MOST_ELEMENTS // self.terms(value)))
        if math.prod(sizes) > most:
            return {axis: rng.integers(0, size, most) for axis, size in zip(value.ranges, sizes)}
        return dict(zip(value.ranges, np.unravel_index(rng.permutation(math.prod(sizes)), sizes or [1])))

    def terms(self, value: UOp) -> int:
        """The most terms that go into one of its elements, along any one chain of reductions."""
        return self._most_terms(steps(value))

    def _most_terms(self, nodes: Sequence[UOp]) -> int:
        reductions = (node for node in nodes if node.op is Ops.REDUCE)
        return max([1, *(self.length(node) * self._most_terms(_varying(node)) for node in reductions)])

    def length(self, reduction: UOp) -> int:
        return math.prod(map(self.size, reduction.src[1:]))

    def operations(self, value: UOp) -> int:
        """How many it takes to work out one of its elements."""
        return self._operations(steps(value))

    def _operations(self, nodes: Sequence[UOp]) -> int:
        return sum(
            self.length(node) * (1 + self._operations(_varying(node))) if node.op is Ops.REDUCE else bool(node.src)
            for node in nodes
        )

    def at(self, value: UOp, position: Position, instead: Mapping[UOp, np.ndarray] = {}) -> np.ndarray:
        """An address that a mask leaves out is -1. The loads in `instead` give those numbers."""
        known = {**position, **{load: self.held(numbers, load.dtype) for load, numbers in instead.items()}}
        with np.errstate(all="ignore"):
            for node in (each for each in steps(value) if each not in known):
                if node.op is Ops.REDUCE:
                    outside = {each: known[each] for each in invariants(node)}
                    known[node] = self.reduced(node, self._terms(node, {**position, **outside}))
                else:
                    known[node] = self.computed(node, [known.get(source) for source in node.src])
        return np.broadcast_to(known[value], shape_of(position))

    def iterations(self, reduction: UOp, position: Position) -> Iterator[Position]:
        """The positions of its terms, a run at a time. The terms lie along a new first dimension."""
        axes, shape, length = reduction.src[1:], shape_of(position), self.length(reduction)
        step = max(1, _CACHED_ELEMENTS // max(1, math.prod(shape) * self._most_terms(_varying(reduction))))
        for start in range(0, max(1, length), step):
            flat = np.arange(start, min(start + step, length)).reshape(-1, *[1] * len(shape))
            inner = dict(position)
            for axis in axes[:0:-1]:
                flat, inner[axis] = np.divmod(flat, self.size(axis))
            yield inner | {axes[0]: flat}

    def computed(self, node: UOp, sources: Sequence[Any]) -> np.ndarray:
        """The value of any node but a reduction, from those of its sources."""
        if node.op is Ops.CONST:
            return np.asarray(-1) if node.arg is Invalid else self.held(node.arg, node.dtype)
        if node.op is Ops.PARAM:
            return self.held(self._variables[node.arg.name], node.dtype)
        if node.op is Ops.INDEX:
            numbers = self.held(self._read(node.src[0].arg.slot, sources[1]), node.dtype)
            return (
                np.where(sources[1] < 0, np.zeros((), numbers.dtype), numbers) if _is_masked(node.src[1]) else numbers
            )
        if node.op is Ops.BITCAST:
            return self.held(_with_the_same_bits(sources[0], node.src[0].dtype, node.dtype), node.dtype)
        if node.op is not Ops.CAST and (dtype := operand_type(node)) not in dtypes.weaks:
            pairs = zip(node.src, sources)
            sources = [
                self.held(rounded(each, dtype), dtype) if at.dtype in dtypes.weaks else each for at, each in pairs
            ]
        return self.held(ARITHMETIC[node.op](*sources), node.dtype)

    def reduced(self, reduction: UOp, terms: np.ndarray) -> np.ndarray:
        """A maximum passes over NaNs, as tinygrad's loop does."""
        combine, start = _REDUCTIONS[reduction.arg[0]], identity(reduction)
        if not len(terms):
            return self.held(np.full(terms.shape[1:], start), reduction.dtype)
        return self.held(combine(self.held(start, reduction.dtype), self._folded(combine, terms)), reduction.dtype)

    def held(self, numbers: Any, dtype: DType) -> np.ndarray:
        """As this evaluator holds a value of this type."""
        return rounded(numbers, dtype)

    def _folded(self, combine: np.ufunc, terms: np.ndarray) -> np.ndarray:
        return combine.accumulate(terms)[-1]

    def _terms(self, reduction: UOp, position: Position) -> np.ndarray:
        return np.concatenate([self.at(reduction.src[0], each) for each in self.iterations(reduction, position)])


class Float64Evaluator(Evaluator):
    """No float is rounded to its own type. Only an exponential overflows as it would in that type."""

    def computed(self, node: UOp, sources: Sequence[Any]) -> np.ndarray:
        value = super().computed(node, sources)
        return np.where(sources[0] >= float_format(node.dtype)[1], np.inf, value) if node.op is Ops.EXP2 else value

    def held(self, numbers: Any, dtype: DType) -> np.ndarray:
        return np.asarray(numbers, np.float64) if is_float(dtype) else rounded(numbers, dtype)

    def _folded(self, combine: np.ufunc, terms: np.ndarray) -> np.ndarray:
        return combine.reduce(terms)


def shape_of(position: Position) -> tuple[int, ...]:
    return np.broadcast_shapes((1,), *(each.shape for each in position.values()))


def operand_type(node: UOp) -> DType:
    """The type that an untyped constant takes as one of this node's operands."""
    if node.op not in GroupOp.Comparison:
        return node.dtype
    return node.src[node.src[0].dtype in dtypes.weaks].dtype


def rounded(numbers: Any, dtype: DType) -> np.ndarray:
    """Rounded or wrapped as the type does it. A bfloat16 is held in a float32."""
    if dtype == dtypes.bfloat16:
        bits = np.asarray(numbers, np.float32).view(np.uint32)
        return np.asarray((bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) & np.uint32(0xFFFF0000)).view(np.float32)
    return np.asarray(numbers).astype(_numpy_type(dtype), copy=False)


is_float = functools.cache(dtypes.is_float)


@functools.cache
def float_format(dtype: DType) -> tuple[int, int]:
    """The bits of its mantissa, and the power of two at which it overflows."""
    exponent, mantissa = dtypes.finfo(dtypes.float32 if dtype == dtypes.weakfloat else dtype)
    return mantissa, 1 << (exponent - 1)


def _with_the_same_bits(numbers: np.ndarray, old: DType, new: DType) -> np.ndarray:
    bits = rounded(numbers, old)
    if old == dtypes.bfloat16:
        bits = np.asarray(bits.view(np.uint32) >> 16).astype(np.uint16)
    if new == dtypes.bfloat16:
        return np.asarray(bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return bits.view(_numpy_type(new))


def _is_masked(address: UOp) -> bool:
    return address.op is Ops.WHERE and any(source.arg is Invalid for source in address.src)


@functools.cache
def _numpy_type(dtype: DType) -> np.dtype:
    return np.dtype({dtypes.weakint: "int64", dtypes.weakfloat: "float64"}.get(dtype, dtype.fmt))
