"""Take the carries out of a padded load's address.

In a strided convolution tinygrad often carries from the column into the row, and from the row into the channel. Such a
division has one value wherever the load's mask holds, which shows when it is worked out at each of those positions.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence

from tinygrad.dtype import Invalid
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

FUNCTIONS: dict[Ops, Callable[[int, int], int]] = {
    Ops.ADD: operator.add,
    Ops.MUL: operator.mul,
    Ops.FLOORDIV: lambda a, b: a // (b or 1),
    Ops.FLOORMOD: lambda a, b: a % (b or 1),
    Ops.CMPLT: operator.lt,
    Ops.CMPNE: operator.ne,
    Ops.AND: operator.and_,
    Ops.OR: operator.or_,
}
_MOST_POSITIONS = 1 << 16


def without_carries(ast: UOp) -> UOp:
    """The same kernel. It is the very same node if it has none."""
    masked = (node for node in ast.toposort() if node.op is Ops.WHERE and node.src[2].arg is Invalid)
    addresses = {source for node in ast.toposort() if node.op is Ops.INDEX for source in node.src[1:]}
    changed = {old: new for old in masked if old in addresses and (new := _address(old)) is not old}
    return ast.substitute(changed, walk=True) if changed else ast


def _address(masked: UOp) -> UOp:
    mask, offset, invalid = masked.src
    done: dict[UOp, UOp] = {}
    for old in offset.toposort():
        done[old] = node = old.replace(src=tuple(done[source] for source in old.src))
        if node.op in (Ops.FLOORDIV, Ops.FLOORMOD) and node.src[1].op is Ops.CONST and node.src[1].arg > 0:
            dividend, divisor = node.src
            if (quotient := _only_quotient(dividend, divisor.arg, mask)) is not None:
                done[old] = node.const_like(quotient) if node.op is Ops.FLOORDIV else dividend - quotient * divisor.arg
    return masked.replace(src=(mask, done[offset], invalid))


def _only_quotient(dividend: UOp, divisor: int, mask: UOp) -> int | None:
    """None if it has several where the mask holds, or if that is too much work to find out."""
    axes = sorted(dividend.ranges, key=lambda axis: axis.vmax)
    lengths = [int(axis.vmax) + 1 for axis in axes]
    if not _is_arithmetic(dividend) or len(axes) > 2 or math.prod(lengths) > _MOST_POSITIONS:
        return None
    usable = (test for test in mask.split_uop(Ops.AND) if set(test.ranges) <= set(axes) and _is_arithmetic(test))
    value, tests, found = _function(dividend, axes), [_function(test, axes) for test in usable], None
    for position in itertools.product(*map(range, lengths)):
        if (quotient := value(position) // divisor) != found and all(test(position) for test in tests):
            if found is not None:
                return None
            found = quotient
    return found


def _is_arithmetic(root: UOp) -> bool:
    """On whole numbers and axes of fixed lengths alone."""
    return all(
        node.op in FUNCTIONS or node.op is Ops.RANGE or (node.op is Ops.CONST and isinstance(node.arg, int))
        for node in root.toposort()
    )


def _function(node: UOp, axes: Sequence[UOp]) -> Callable[[Sequence[int]], int]:
    """Its value, from a position along each axis."""
    if node.op is Ops.RANGE:
        return operator.itemgetter(axes.index(node))
    if node.op is Ops.CONST:
        return lambda _: node.arg
    apply, (left, right) = FUNCTIONS[node.op], (_function(source, axes) for source in node.src)
    return lambda position: apply(left(position), right(position))
