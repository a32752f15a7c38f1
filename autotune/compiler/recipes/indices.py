"""Take divisions out of a kernel's index arithmetic, so that its loads have plain strides.

tinygrad bounds an axis by a number. That cannot show `(n * a + b) % n` to be `b` where `b` is an axis of symbolic
length `n`. Here an axis is bounded by its own length, and indices are polynomials.
"""

from __future__ import annotations

from collections import Counter

from tinygrad import codegen
from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, UOp, graph_rewrite

from autotune.compiler.recipes.carries import without_carries

Polynomial = dict[tuple[int, ...], int]  # each product of unknowns, by their sorted numbers, with its coefficient
_ONE: Polynomial = {(): 1}


def tidied(ast: UOp) -> UOp:
    """The same kernel. It is the very same node if there was nothing to take out."""
    if (solved := _Solver().rewrite(ast)) is not ast:
        ast = _simplified(solved)
    if (carried := without_carries(ast)) is not ast:
        ast = _simplified(carried)
    splits = {}
    for node in (each for each in ast.toposort() if each.op is Ops.FLOORDIV and each.src[0].op is Ops.RANGE):
        (axis, divisor), length = node.src, node.src[0].src[0]
        is_output = axis.arg[-1] is not AxisType.REDUCE
        if is_output and divisor.op is length.op is Ops.CONST and divisor.arg > 1 and length.arg % divisor.arg == 0:
            outer, inner = (
                axis.replace(src=(length.const_like(count),), arg=(*axis.arg[:-1], at, axis.arg[-1]))
                for at, count in enumerate((length.arg // divisor.arg, divisor.arg))
            )
            splits[axis] = outer * divisor + inner
    return _simplified(ast.substitute(splits)) if splits else ast


def solved(root: UOp) -> UOp:
    """With its indices free of the divisions that can be worked out. Nothing else changes."""
    return _Solver().rewrite(root)


def _simplified(ast: UOp) -> UOp:
    return graph_rewrite(ast, codegen.sym + codegen.pm_flatten_range)


class _Solver:
    def __init__(self) -> None:
        self._unknowns: list[UOp] = []
        self._bounds: dict[UOp, tuple[int, int]] = {}  # those that are tighter than tinygrad's

    def rewrite(self, ast: UOp) -> UOp:
        done: dict[UOp, UOp] = {}
        for old in ast.toposort():
            done[old] = node = old.replace(src=tuple(done[source] for source in old.src))
            is_index = node.dtype == dtypes.weakint and node.op in (Ops.FLOORDIV, Ops.FLOORMOD, Ops.MAX)
            if is_index and (solved := self._solve(node)) is not None:
                done[old] = self._node(solved)
            elif self._always_holds(node):
                done[old] = node.const_like(True)
        return done[ast]

    def _always_holds(self, node: UOp) -> bool:
        """Of a comparison with a symbolic length."""
        if node.op is not Ops.CMPLT or any(each.dtype != dtypes.weakint for each in node.src):
            return False
        if node.src[1].op is Ops.CONST or node.src[1].ranges:
            return False
        left, right = map(self._polynomial, node.src)
        return self._is_at_least(_less(right, _ONE), left)

    def _solve(self, node: UOp) -> Polynomial | None:
        left, right = map(self._polynomial, node.src)
        if node.op is Ops.MAX:
            return next((a for a, b in ((left, right), (right, left)) if self._is_at_least(a, b)), None)
        if not right:
            return None
        for quotient in ({}, _leading_quotient(left, right)):
            rest = _less(left, _times(quotient, right))
            if self._is_at_least(rest, {}) and self._is_at_least(_less(right, _ONE), rest):
                return quotient if node.op is Ops.FLOORDIV else rest
        if node.op is Ops.FLOORDIV and self._is_at_least(left, {}) and self._is_at_least(_less({}, right), left):
            self._bounds[node] = -1, 0
        return None

    def _is_at_least(self, left: Polynomial, right: Polynomial) -> bool:
        """Whether that can be shown. One unknown after another is put at the end where the difference is least."""
        difference = _less(left, right)
        if not (present := {number for product in difference for number in product}):
            return difference.get((), 0) >= 0
        number = max(present, key=lambda each: (self._unknowns[each].op is Ops.RANGE, each))
        slope = {_without(product, (number,)): factor for product, factor in difference.items() if number in product}
        rest = {product: -factor for product, factor in difference.items() if number not in product}
        least, greatest = self._ends(self._unknowns[number])
        if self._is_at_least(slope, {}):
            return self._is_at_least(_times(slope, least), rest)
        return self._is_at_least({}, slope) and self._is_at_least(_times(slope, greatest), rest)

    def _ends(self, unknown: UOp) -> tuple[Polynomial, Polynomial]:
        if unknown.op is Ops.RANGE:
            return {}, _less(self._polynomial(unknown.src[0]), _ONE)
        least, greatest = self._bounds.get(unknown) or (int(unknown.vmin), int(unknown.vmax))
        return {(): least}, {(): greatest}

    def _polynomial(self, node: UOp) -> Polynomial:
        if node.op is Ops.CONST and isinstance(node.arg, int):
            return _less({(): node.arg}, {})
        if node.op in (Ops.ADD, Ops.MUL) and node.dtype == dtypes.weakint:
            left, right = map(self._polynomial, node.src)
            return _less(left, _less({}, right)) if node.op is Ops.ADD else _times(left, right)
        if node not in self._unknowns:
            self._unknowns.append(node)
        return {(self._unknowns.index(node),): 1}

    def _node(self, polynomial: Polynomial) -> UOp:
        total = UOp.const(0)
        for product, factor in sorted(polynomial.items()):
            term = UOp.const(factor)
            for number in product:
                term = self._unknowns[number] * term
            total = total + term
        return total


def _leading_quotient(dividend: Polynomial, divisor: Polynomial) -> Polynomial:
    """The terms of the dividend that the divisor's highest term divides, each divided by it."""
    leading = max(divisor, key=lambda product: (len(product), product))
    return {
        _without(product, leading): factor // divisor[leading]
        for product, factor in dividend.items()
        if Counter(leading) <= Counter(product) and factor % divisor[leading] == 0
    }


def _without(product: tuple[int, ...], part: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted((Counter(product) - Counter(part)).elements()))


def _less(left: Polynomial, right: Polynomial) -> Polynomial:
    factors = {product: left.get(product, 0) - right.get(product, 0) for product in (*left, *right)}
    return {product: factor for product, factor in factors.items() if factor}


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    factors = Counter[tuple[int, ...]]()
    for ours, our_factor in left.items():
        for theirs, their_factor in right.items():
            factors[tuple(sorted(ours + theirs))] += our_factor * their_factor
    return _less(dict(factors), {})
