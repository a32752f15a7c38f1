"""Evaluate a kernel's values at many positions at once. Floats come within a few roundings of the kernel's own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tinygrad.dtype import DType, Invalid, dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import compared, index_arrays, inspection

Position = Mapping[UOp, np.ndarray]
_ARITHMETIC: dict[Ops, Callable[..., Any]] = index_arrays.ARITHMETIC | {
    Ops.EXP2: np.exp2, Ops.LOG2: np.log2, Ops.SIN: np.sin, Ops.SQRT: np.sqrt, Ops.RECIPROCAL: np.reciprocal,
    Ops.TRUNC: np.trunc, Ops.SHL: np.left_shift, Ops.SHR: np.right_shift, Ops.CMOD: np.fmod,
    Ops.CDIV: lambda a, b: (a - np.fmod(a, b)) // b,
}  # fmt: skip
_STRUCTURE = Ops.CONST, Ops.RANGE, Ops.PARAM, Ops.INDEX, Ops.REDUCE, Ops.BITCAST
_MOST_ELEMENTS = 1 << 20  # of one array: positions times the terms of their reductions
_MOST_POSITIONS = 1 << 16


def can_evaluate(value: UOp) -> bool:
    def is_known(node: UOp) -> bool:
        if node.op is Ops.BITCAST:
            return dtypes.bfloat16 not in (node.dtype, node.src[0].dtype)
        return node.op in _ARITHMETIC or node.op in _STRUCTURE

    nodes = value.toposort(lambda node: node.op is not Ops.PARAM)
    return all(is_known(node) and node.dtype not in dtypes.fp8s for node in nodes)


class Evaluator:
    def __init__(self, buffers: Mapping[int, np.ndarray], variables: Mapping[str, int]) -> None:
        """`buffers` has each slot's numbers."""
        self._buffers, self._variables = buffers, variables

    def positions(self, value: UOp, rng: np.random.Generator) -> Position:
        """Along the value's axes, in random order: all of them, or as many as are quick to evaluate."""
        sizes = [self._size(axis) for axis in value.ranges]
        most = min(_MOST_POSITIONS, max(1, _MOST_ELEMENTS // self.terms(value)))
        if math.prod(sizes) > most:
            return {axis: rng.integers(0, size, most) for axis, size in zip(value.ranges, sizes)}
        return dict(zip(value.ranges, np.unravel_index(rng.permutation(math.prod(sizes)), sizes or [1])))

    def terms(self, value: UOp) -> int:
        """The most terms that go into one of its elements, along any one chain of reductions."""
        reductions = (node for node in value.toposort() if node.op is Ops.REDUCE)
        inner = ([axis for axis in node.src[0].ranges if axis not in value.ranges] for node in reductions)
        return max((math.prod(map(self._size, axes)) for axes in inner), default=1)

    def at(self, value: UOp, position: Position, instead: Mapping[UOp, np.ndarray] = {}) -> np.ndarray:
        """An address that a mask leaves out is -1. The loads in `instead` give those numbers."""
        known: dict[UOp, Any] = {**position, **instead}

        def of(node: UOp) -> Any:
            if node not in known:
                known[node] = _as_type(self._compute(node, of, position), node.dtype)
            return known[node]

        with np.errstate(all="ignore"):
            for node in value.toposort(lambda node: node.op not in (Ops.REDUCE, Ops.RANGE, Ops.PARAM)):
                of(node)  # in order, so that a deep expression needs no deep recursion
            return np.broadcast_to(of(value), np.broadcast_shapes((1,), *(each.shape for each in position.values())))

    def _compute(self, node: UOp, of: Callable[[UOp], Any], position: Position) -> Any:
        if node.op is Ops.CONST:
            return -1 if node.arg is Invalid else node.arg
        if node.op is Ops.PARAM:
            return self._variables[node.arg.name]
        if node.op is Ops.INDEX:
            numbers, address = self._buffers[compared.slot(node)], of(node.src[1])
            return np.where(address < 0, 0, numbers.take(address, mode="clip"))
        if node.op is Ops.REDUCE:
            return self._reduced(node, position)
        if node.op is Ops.BITCAST:
            return np.asarray(of(node.src[0])).astype(node.src[0].dtype.fmt).view(node.dtype.fmt)
        return _ARITHMETIC[node.op](*map(of, node.src))

    def _reduced(self, reduction: UOp, position: Position) -> np.ndarray:
        """The terms are taken one after another, as a plain loop does."""
        axes = reduction.src[1:]
        sizes = [self._size(axis) for axis in axes]
        inner = {axis: each[..., None] for axis, each in position.items()}
        inner.update(zip(axes, np.unravel_index(np.arange(math.prod(sizes)), sizes)))
        combine: Any = _ARITHMETIC[reduction.arg[0]]
        return combine.accumulate(self.at(reduction.src[0], inner), axis=-1)[..., -1]

    def _size(self, axis: UOp) -> int:
        return max(1, inspection.evaluate(axis.src[0], {}, self._variables))


def _as_type(numbers: Any, dtype: DType) -> np.ndarray:
    if dtype == dtypes.bfloat16:
        bits = np.asarray(numbers, np.float32).view(np.uint32)
        return ((bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) & np.uint32(0xFFFF0000)).view(np.float32)
    return np.asarray(numbers).astype(_numpy_type(dtype), copy=False)


@functools.cache
def _numpy_type(dtype: DType) -> np.dtype:
    return np.dtype({dtypes.weakint: "int64", dtypes.weakfloat: "float32"}.get(dtype, dtype.fmt))
