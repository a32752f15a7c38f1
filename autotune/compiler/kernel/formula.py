"""What a kernel's outputs should be, worked out from its AST at any few of them.

An output is named by its number: outputs are counted along the kernel's axes, with the one of the least stride last.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import index_arrays, sparse_reductions, value_arrays
from autotune.compiler.kernel.error_bounds import Bounded, ErrorBounds
from autotune.compiler.kernel.identities import identity
from autotune.compiler.kernel.value_arrays import Evaluator, Float64Evaluator, Position, Read

_AFFINE = Ops.ADD, Ops.MUL, Ops.CONST, Ops.RANGE, Ops.PARAM, Ops.CAST


def with_plain_terms(ast: UOp) -> UOp:
    """A simplified kernel, in which a term that is marked as invalid is one that leaves its reduction as it is."""
    terms = {node: node.src[0] for node in ast.toposort() if node.op is Ops.REDUCE}
    plain = {
        node: node.replace(src=(term.replace(src=(*term.src[:2], term.const_like(identity(node)))), *node.src[1:]))
        for node, term in terms.items()
        if term.op is Ops.WHERE and term.src[2].is_invalid
    }
    return ast.substitute(plain) if plain else ast


def only_store(ast: UOp) -> UOp | None:
    """Of a simplified kernel. None if it has several, or one whose places or values cannot be worked out here."""
    stores = [node for node in ast.toposort() if node.op is Ops.STORE]
    if len(stores) != 1 or len(stores[0].src) != 2 or not all(map(value_arrays.can_evaluate, stores[0].src)):
        return None
    address = stores[0].src[0].src[1]
    return stores[0] if index_arrays.can_evaluate(address) and address.get_idx() is address else None


class Formula:
    """A kernel's store, for one value of each variable."""

    def __init__(self, store: UOp, variables: Mapping[str, int], keeps_subnormals: bool) -> None:
        self._variables, self._keeps_subnormals = variables, keeps_subnormals
        self._address, self._value = store.src[0].src[1], store.src[1]
        self._first = int(index_arrays.evaluate(self._address, {}, variables))
        self._strides = {axis: self._address_at({axis: np.ones((), int)}) - self._first for axis in store.ranges}
        self._axes = sorted(store.ranges, key=lambda axis: -self._strides[axis])
        counter = Evaluator(value_arrays.reading({}), variables)
        self.shape = tuple(map(counter.size, self._axes)) or (1,)
        self.count = math.prod(self.shape)
        self.operations = max(1, counter.operations(self._value))  # for one output

    @functools.cached_property
    def places(self) -> slice | np.ndarray:
        """Where the outputs lie in their buffer, in order."""
        is_affine = all(node.op in _AFFINE for node in self._address.toposort(lambda node: node.op is not Ops.RANGE))
        dense = [math.prod(self.shape[at + 1 :]) for at in range(len(self._axes))]
        if is_affine and dense == [self._strides[axis] for axis in self._axes]:
            return slice(self._first, self._first + self.count)
        position = dict(zip(self._axes, np.indices(self.shape, sparse=True)))
        return np.broadcast_to(self._address_at(position), self.shape).ravel()

    def values(self, read: Read, outputs: np.ndarray, keeps_nans: bool = False) -> np.ndarray:
        """Floats in float64, and the rest exactly. A maximum that `keeps_nans` is NaN if its first term is."""
        return (_Unrolled if keeps_nans else Float64Evaluator)(read, self._variables).at(
            self._value, self._position(outputs)
        )

    def bounded_values(self, read: Read, outputs: np.ndarray) -> Bounded:
        """The same, each with how far off a right kernel may be. It takes several times as long."""
        bounds = ErrorBounds(Float64Evaluator(read, self._variables), self._keeps_subnormals)
        return bounds.at(self._value, self._position(outputs))

    def rounded_values(self, read: Read, outputs: np.ndarray) -> np.ndarray:
        """With every operation rounded to its type."""
        return Evaluator(read, self._variables).at(self._value, self._position(outputs))

    def values_less_a_term(self, read: Read, outputs: np.ndarray, reduction: UOp) -> np.ndarray:
        """As a kernel would give them that drops one of this reduction's terms, at random for each output."""
        return _Forgetful(read, self._variables, reduction).at(self._value, self._position(outputs))

    def scattered_to(self, read: Read, count: int, rng: np.random.Generator) -> np.ndarray:
        """Outputs that some terms of its scatters go to, the first and last among them. Few others may get any."""
        evaluator, found = Evaluator(read, self._variables), [np.zeros(0, int)]
        reductions = (node for node in value_arrays.in_order(self._value) if node.op is Ops.REDUCE)
        for scatter in filter(None, map(sparse_reductions.scatter, reductions)):
            sizes = {axis: max(1, evaluator.size(axis)) for axis in (*self._axes, *scatter.total.src[1:])}
            position = {axis: np.r_[0, size - 1, rng.integers(0, size, count)] for axis, size in sizes.items()}
            position[scatter.axis] = evaluator.at(scatter.target, position).clip(0, sizes[scatter.axis] - 1)
            found.append(np.ravel_multi_index([position[axis] for axis in self._axes], self.shape))
        return np.concatenate(found)

    def _position(self, outputs: np.ndarray) -> Position:
        return dict(zip(self._axes, np.unravel_index(outputs, self.shape)))

    def _address_at(self, position: Position) -> np.ndarray:
        return index_arrays.evaluate(self._address, position, self._variables)


class _Unrolled(Float64Evaluator):
    def reduced(self, reduction: UOp, terms: np.ndarray) -> np.ndarray:
        value = super().reduced(reduction, terms)
        return np.where(np.isnan(terms[0]), terms[0], value) if reduction.arg[0] is Ops.MAX and len(terms) else value


class _Forgetful(Float64Evaluator):
    def __init__(self, read: Read, variables: Mapping[str, int], reduction: UOp) -> None:
        super().__init__(read, variables)
        self._reduction = reduction

    def reduced(self, reduction: UOp, terms: np.ndarray) -> np.ndarray:
        if reduction is self._reduction and len(terms):
            dropped = np.random.default_rng(0).integers(0, len(terms), (1, *terms.shape[1:]))
            np.put_along_axis(terms, dropped, identity(reduction), axis=0)
        return super().reduced(reduction, terms)
