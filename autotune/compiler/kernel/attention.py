"""Recognise attention in a group: a product, anything elementwise, a softmax over one axis, and a second product."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

_FLOATS = dtypes.float32, dtypes.float16, dtypes.bfloat16
_LEAST_PRODUCTS = 200_000  # with fewer, one pass saves less than its check at the first start costs
_FEWEST_KEYS, _NARROWEST_HEAD, _WIDEST_HEAD = 16, 4, 1024


class Attention(NamedTuple):
    """The nodes of `product = sum(exp2((score - peak) * rate) / total * value)`. The sum is over the keys."""

    store: UOp
    product: UOp
    value: UOp
    total: UOp  # the sum of those exponentials
    peak: UOp  # the greatest score
    rate: UOp
    score: UOp  # any elementwise function of `dot`, with the scale, biases and masks
    dot: UOp  # the sum of `query * key`
    query: UOp
    key: UOp

    @property
    def key_axis(self) -> UOp:
        return self.product.src[1]

    @property
    def dot_axes(self) -> list[UOp]:
        return list(self.dot.src[1:])

    @property
    def value_axes(self) -> list[UOp]:
        """The output axes along which the weights stay the same."""
        return [axis for axis in self.store.ranges if axis not in self.score.ranges]

    @property
    def divides_each_term(self) -> bool:
        """If it does not, the store may divide the whole product by the total."""
        return self.total in self.product.src[0].toposort()

    def multiplications(self) -> int:
        """Of both products, at the largest size."""
        return _volume(self.score.ranges) * (_volume(self.dot_axes) + _volume(self.value_axes))

    def changed(self, change: Callable[[UOp], UOp]) -> Attention:
        """`change` rewrites a SINK of all the nodes, and keeps their order."""
        return Attention(*change(UOp(Ops.SINK, src=tuple(self))).src)


def is_anchor(ast: UOp) -> bool:
    """Whether this kernel may find a softmax's greatest score: its one reduction is a maximum along one axis."""
    reductions = [(node.arg[0], len(node.src) - 1) for node in ast.toposort() if node.op is Ops.REDUCE]
    return reductions == [(Ops.MAX, 1)]


def may_be_made_of(members: Sequence[UOp]) -> bool:
    """The dot product comes first, then the peak, and then the total and the second product."""
    reductions = [node.arg[0] for ast in members for node in ast.toposort() if node.op is Ops.REDUCE]
    is_in_order = reductions == [Ops.ADD, Ops.MAX, Ops.ADD, Ops.ADD]
    return is_in_order and any(node.op is Ops.EXP2 for ast in members for node in ast.toposort())


def is_worth_fusing(group: UOp) -> bool:
    if (found := recognised(group)) is None:
        return False
    heads = _volume(found.dot_axes), _volume(found.value_axes)
    is_large = found.multiplications() >= _LEAST_PRODUCTS and _volume([found.key_axis]) >= _FEWEST_KEYS
    return is_large and min(heads) >= _NARROWEST_HEAD and max(heads) <= _WIDEST_HEAD


@functools.lru_cache(maxsize=64)
def recognised(group: UOp) -> Attention | None:
    [store] = (node for node in group.toposort() if node.op is Ops.STORE)
    outermost = [node for node in _reductions(store) if set(node.ranges) == set(store.ranges)]
    if len(outermost) != 1 or not _is_sum(product := outermost[0]) or len(product.src) != 2:
        return None
    factors = list(_factors(product.src[0]))
    weights = [each for each in factors if each.op is Ops.EXP2 and _reductions(each)]
    divisors = [_uncast(each.src[0]) for each in factors if each.op is Ops.RECIPROCAL and _reductions(each)]
    values = [each for each in factors if not _reductions(each)]
    if len(weights) != 1 or len(divisors) > 1 or not values or len(factors) != 1 + len(divisors) + len(values):
        return None
    if (exponent := _exponent(weights[0])) is None:
        return None
    (score, peak, rate), keys = exponent, product.src[1]
    totals = divisors or [each for each in _reductions(store) if each not in (product, peak)]
    if len(dots := _reductions(score)) != 1 or len(totals) != 1 or not _is_sum(dots[0]) or not _is_sum(totals[0]):
        return None
    [dot], [total] = dots, totals
    sides = list(_uncast(dot.src[0]).split_uop(Ops.MUL))
    of_queries, of_keys = ([each for each in sides if (keys in each.ranges) == wanted] for wanted in (False, True))
    if not of_queries or not of_keys or _reductions(dot.src[0]) or {*_reductions(store)} - {product, peak, total}:
        return None
    found = Attention(
        store, product, _product(values), total, peak, rate, score, dot, _product(of_queries), _product(of_keys)
    )
    return found if _is_a_softmax(found) and _has_plain_axes(found, values) else None


def _is_a_softmax(found: Attention) -> bool:
    """Whether the peak and the total are of the very scores that weigh the values."""

    def is_the_score(other: UOp, reduction: UOp) -> bool:
        dots = _reductions(other)
        if len(dots) != 1 or len(reduction.src) != 2 or len(dots[0].src) != len(found.dot.src):
            return False
        axes = dict(zip((reduction.src[1], *dots[0].src[1:]), (found.key_axis, *found.dot_axes)))
        are_alike = all(theirs.op is Ops.RANGE and theirs.src == ours.src for theirs, ours in axes.items())
        return are_alike and other.substitute(axes, walk=True) is found.score

    summed = _exponent(_uncast(found.total.src[0]))
    if summed is None or summed[1:] != (found.peak, found.rate):
        return False
    return is_the_score(summed[0], found.total) and is_the_score(_unwidened(found.peak.src[0]), found.peak)


def _has_plain_axes(found: Attention, values: Iterable[UOp]) -> bool:
    """Each key has a row of values, and the heads' lengths are known. Dropout, for one, is a factor with no row."""
    across = set(found.value_axes)
    has_rows = all(found.key_axis not in each.ranges or across & set(each.ranges) for each in values)
    has_heads = all(axis.op is Ops.RANGE and axis.src[0].op is Ops.CONST for axis in (*across, *found.dot_axes))
    sums_all = all(axis in found.dot.src[0].ranges for axis in found.dot_axes)
    are_floats = all(each.dtype in _FLOATS for each in (found.query, found.key, found.value, found.score))
    return has_rows and has_heads and sums_all and are_floats


def _exponent(weight: UOp) -> tuple[UOp, UOp, UOp] | None:
    """The score, the peak and the rate of `exp2((score - peak) * rate)`."""
    if weight.op is not Ops.EXP2 or (scaled := _scaled(weight.src[0])) is None or not 0 < scaled[1].arg < math.inf:
        return None
    if (difference := _uncast(scaled[0])).op is not Ops.ADD:
        return None
    for score, other in (difference.src, difference.src[::-1]):
        if (negated := _scaled(other)) and negated[1].arg == -1:
            peak = _unwidened(negated[0])
            if peak.op is Ops.REDUCE and peak.arg[0] is Ops.MAX:
                return _unwidened(score), peak, scaled[1]
    return None


def _scaled(node: UOp) -> tuple[UOp, UOp] | None:
    """What it multiplies by a constant, and that constant."""
    return (node.src[0], node.src[1]) if node.op is Ops.MUL and node.src[1].op is Ops.CONST else None


def _factors(term: UOp) -> Iterator[UOp]:
    """Those with no reduction in them stay whole."""
    if not _reductions(term):
        yield term
    elif (bare := _uncast(term)).op is Ops.MUL:
        yield from (factor for source in bare.src for factor in _factors(source))
    else:
        yield bare


def _reductions(value: UOp) -> list[UOp]:
    """The outermost ones in it."""
    above = value.toposort(lambda node: node.op is not Ops.REDUCE)
    sources = (source for node in above for source in node.src) if above else (value,)
    return list(dict.fromkeys(each for each in sources if each.op is Ops.REDUCE))


def _is_sum(node: UOp) -> bool:
    return node.op is Ops.REDUCE and node.arg[0] is Ops.ADD and node.dtype in _FLOATS


def _uncast(node: UOp) -> UOp:
    """Without its casts between floats, which one pass has no need to round to."""
    is_cast = node.op is Ops.CAST and node.dtype in _FLOATS and node.src[0].dtype in _FLOATS
    return _uncast(node.src[0]) if is_cast else node


def _unwidened(node: UOp) -> UOp:
    is_widened = node.op is Ops.CAST and node.dtype == dtypes.float32 and node.src[0].dtype in _FLOATS
    return _unwidened(node.src[0]) if is_widened else node


def _product(factors: Iterable[UOp]) -> UOp:
    return functools.reduce(operator.mul, factors)


def _volume(axes: Iterable[UOp]) -> int:
    return math.prod(int(axis.vmax) + 1 for axis in axes)
