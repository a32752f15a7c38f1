"""How far from its float64 value a right kernel's result may lie, whatever order it adds in and wherever it rounds.

Each value carries a bound on its error. An infinite bound says that any result may be right, as after a division by
zero or an overflow that depends on the order of the terms. An integer or a bool has an error only where a float
decided it by a hair.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tinygrad.dtype import DType, dtypes
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import packed_bytes, value_arrays
from autotune.compiler.kernel.value_arrays import Float64Evaluator, Position, float_format, is_float

_NONE = np.zeros(())
_MONOTONIC = Ops.EXP2, Ops.LOG2, Ops.SQRT, Ops.RECIPROCAL, Ops.TRUNC
_APPROXIMATED = Ops.EXP2, Ops.LOG2, Ops.SIN
_APPROXIMATION_ULPS = 4
_FLOAT64_MANTISSA = 52


class Bounded(NamedTuple):
    value: np.ndarray
    error: np.ndarray


class ErrorBounds:
    def __init__(self, evaluator: Float64Evaluator, keeps_subnormals: bool) -> None:
        self._evaluator, self._keeps_subnormals = evaluator, keeps_subnormals

    def at(self, value: UOp, position: Position, outside: Mapping[UOp, Bounded] = {}) -> Bounded:
        """`outside` has the reductions that have been worked out around this value."""
        known = {**{axis: Bounded(each, _NONE) for axis, each in position.items()}, **outside}
        with np.errstate(all="ignore"):
            for node in (each for each in value_arrays.steps(value) if each not in outside):
                if node.op is Ops.REDUCE:
                    same = {each: known[each] for each in value_arrays.invariants(node)}
                    runs = [self.at(node.src[0], each, same) for each in self._evaluator.iterations(node, position)]
                    known[node] = self._reduced(node, Bounded(*map(np.concatenate, zip(*runs))))
                elif packed_bytes.is_round_trip(node):
                    known[node] = known[node.src[0].src[0]]
                elif node not in known:
                    known[node] = self._computed(node, [known.get(each, Bounded(_NONE, _NONE)) for each in node.src])
        return Bounded(*(np.broadcast_to(each, value_arrays.shape_of(position)) for each in known[value]))

    def _computed(self, node: UOp, sources: Sequence[Bounded]) -> Bounded:
        value = self._evaluator.computed(node, [each.value for each in sources])
        if node.op in (Ops.CONST, Ops.PARAM):
            return Bounded(value, _NONE)
        if node.op is Ops.WHERE:
            error = _of_a_choice(*sources)
        elif node.op in GroupOp.Comparison:
            error = _of_a_comparison(*sources)
        elif is_float(node.dtype) and node.op not in (Ops.INDEX, Ops.BITCAST):
            error = self._of_a_float(node, value, sources)
        elif node.op is Ops.CAST and is_float(node.src[0].dtype):
            error = _of_a_float_made_whole(node.dtype, sources[0])
        else:
            error = _of_an_integer(node, sources)
        return Bounded(value, error if error.any() else _NONE)

    def _of_a_float(self, node: UOp, value: np.ndarray, sources: Sequence[Bounded]) -> np.ndarray:
        (a, a_error), (b, b_error), size = sources[0], sources[-1], np.abs(value)
        is_open: Any = np.isinf(a_error) | np.isinf(b_error)
        if node.op in _MONOTONIC:
            ends = [self._evaluator.computed(node, [a + sign * a_error]) for sign in (-1, 1)]
            error = np.maximum(*(_distance(end, value) for end in ends))
            is_open = is_open | np.isinf(error) | ((np.abs(a) <= a_error) & (node.op is Ops.RECIPROCAL))
        elif node.op is Ops.MUL:
            error = np.abs(a) * b_error + np.abs(b) * a_error + a_error * b_error
            for at, factor, its_error, other in ((0, a, a_error, b), (1, b, b_error, a)):
                # tinygrad leaves a padding's zeros out of a loop that it unrolls, and multiplies by them in any other.
                may_vanish = (np.abs(factor) <= its_error) & ((its_error > 0) | _is_padded(node.src[at]))
                is_open = is_open | (may_vanish & ~np.isfinite(other))
        elif node.op is Ops.MAX:
            return np.where(np.isnan(a) | np.isnan(b), np.inf, np.maximum(a_error, b_error))
        elif node.op is Ops.ADD:
            error, size = a_error + b_error, np.abs(a) + np.abs(b)  # the compiler may group a chain of sums otherwise
        else:
            error = a_error
        if node.op in _APPROXIMATED:
            size = _APPROXIMATION_ULPS * {Ops.EXP2: size, Ops.LOG2: size + 1, Ops.SIN: np.abs(a) + 1}[node.op]
        rounds = (error != 0) | ~_is_representable(value, node.dtype) | (node.op in _APPROXIMATED)
        error = error + rounds * size * _ulp(node.dtype)
        return np.where(is_open, np.inf, self._within_range(value, error, node.dtype, node.op is Ops.EXP2))

    def _within_range(self, value: np.ndarray, error: np.ndarray, dtype: DType, flushes: bool = False) -> np.ndarray:
        """The error, with what an underflow or an overflow adds to it."""
        (mantissa, top), size = float_format(dtype), np.abs(value)
        least_normal, greatest = 2.0 ** (2 - top), 2.0 ** (top - 1) * (2 - _ulp(dtype))
        is_gradual = self._keeps_subnormals and dtype.itemsize >= 4 and not flushes
        error = error + ((size > 0) & (size < least_normal)) * least_normal * 2.0 ** (-mantissa * is_gradual)
        return np.where(np.isfinite(value), np.where(size + error <= greatest, error, np.inf), 0)

    def _reduced(self, reduction: UOp, terms: Bounded) -> Bounded:
        value, op, dtype = self._evaluator.reduced(reduction, terms.value), reduction.arg[0], reduction.dtype
        inherited = terms.error.sum(0)
        if not is_float(dtype) or not len(terms.value):
            return Bounded(value, inherited if op is not Ops.MUL else np.where(inherited > 0, np.inf, 0))
        if op is Ops.MAX:
            ends = (_distance((terms.value + sign * terms.error).max(0), value) for sign in (-1, 1))
            return Bounded(value, np.maximum(*ends))  # a NaN among the terms makes it infinite
        error = _of_a_sum(terms, value, dtype) if op is Ops.ADD else _of_a_product(terms, value, dtype)
        is_open = np.isinf(inherited) | np.isinf(error)
        return Bounded(value, np.where(is_open, np.inf, self._within_range(value, error, dtype)))


def _of_a_sum(terms: Bounded, total: np.ndarray, dtype: DType) -> np.ndarray:
    """The roundings mostly cancel, as the steps of a random walk do. They can add up where the terms have one sign."""
    (mantissa, top), inherited = float_format(dtype), terms.error.sum(0)
    finite = np.where(np.isfinite(terms.value), terms.value, 0)
    size, count = np.abs(finite).sum(0), np.count_nonzero(finite, axis=0)
    # If each term is a multiple of the last bit of the largest possible partial sum, no order rounds at all.
    in_last_bits = np.ldexp(finite, mantissa + 1 - np.frexp(size)[1])
    rounds = (inherited > 0) | (in_last_bits != np.rint(in_last_bits)).any(0)
    own = _ulp(dtype) * (np.sqrt(count) * size + count * np.abs(finite.sum(0)) / 4)
    return np.where(size < 2.0 ** (top - 1), inherited + rounds * own, np.inf)


def _of_a_product(terms: Bounded, product: np.ndarray, dtype: DType) -> np.ndarray:
    sizes, top = np.abs(terms.value), float_format(dtype)[1]
    greatest = np.where(np.isfinite(sizes), np.maximum(sizes, 1), 1).prod(0)  # that any partial product can be
    least = np.where(sizes > 0, np.minimum(sizes, 1), 1).prod(0)
    roundings = np.count_nonzero(sizes != 1, axis=0) * _ulp(dtype)
    error = (sizes + terms.error).prod(0) * (1 + roundings) - np.abs(product)
    may_underflow = least < 2.0 ** (2 - top)
    is_open = (greatest >= 2.0 ** (top - 1)) | (may_underflow & ~np.isfinite(product))
    return np.where(is_open, np.inf, np.abs(error) + may_underflow * 2.0 ** (2 - top) * greatest)


def _of_a_choice(test: Bounded, chosen: Bounded, otherwise: Bounded) -> np.ndarray:
    error = np.where(test.value, chosen.error, otherwise.error)
    if not test.error.any():
        return error
    apart = _distance(chosen.value.astype(np.float64), otherwise.value.astype(np.float64))
    return np.where(test.error > 0, apart + np.maximum(chosen.error, otherwise.error), error)


def _of_a_comparison(a: Bounded, b: Bounded) -> np.ndarray:
    if not (error := a.error + b.error).any():
        return _NONE
    is_close = np.abs(a.value.astype(np.float64) - b.value) <= error
    return ((error > 0) & (is_close | np.isinf(error))).astype(np.float64)


def _of_a_float_made_whole(dtype: DType, source: Bounded) -> np.ndarray:
    if dtype == dtypes.bool:
        return _of_a_comparison(source, Bounded(_NONE, _NONE))
    low, high = np.trunc(source.value - source.error), np.trunc(source.value + source.error)
    return np.where((low >= dtype.min) & (high < dtype.max), high - low, np.inf)  # C leaves the rest undefined


def _of_an_integer(node: UOp, sources: Sequence[Bounded]) -> np.ndarray:
    """Also of a load, and of a float that is made from bits."""
    error = sum((each.error for each in sources), _NONE)
    if node.op is Ops.BITCAST and is_float(node.src[0].dtype):
        error = error + np.isnan(sources[0].value)
    if node.dtype == dtypes.bool:
        return np.minimum(error, 1)
    return error if node.op in (Ops.ADD, Ops.MAX, Ops.CAST) else np.where(error > 0, np.inf, 0)


def _is_padded(factor: UOp) -> bool:
    while factor.op is Ops.CAST:
        factor = factor.src[0]
    choice = factor.src[1] if factor.op is Ops.INDEX else factor
    return choice.op is Ops.WHERE and all(node.op is not Ops.INDEX for node in choice.src[0].toposort())


def _is_representable(value: np.ndarray, dtype: DType) -> np.ndarray:
    """As far as its mantissa goes. Whether a float64 was rounded cannot be seen."""
    spare_bits = _FLOAT64_MANTISSA - float_format(dtype)[0]
    return (value.view(np.uint64) & np.uint64((1 << spare_bits) - 1) == 0) & (spare_bits > 0)


def _ulp(dtype: DType) -> float:
    return 2.0 ** -float_format(dtype)[0]


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    apart = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(apart), np.inf, apart))
