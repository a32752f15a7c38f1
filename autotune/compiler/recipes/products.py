"""Find the matrix product in a sum, by the axes that its factors vary with. A convolution is one too."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes import masks
from autotune.compiler.recipes.loops import KernelLoops, volume, working_type

_Product = TypeVar("_Product")


@dataclass(frozen=True)
class Operand:
    value: UOp  # any expression, in the sum's working type
    axes: tuple[UOp, ...]  # the output axes that the other operand does not vary with


@functools.lru_cache(maxsize=64)
def operands(loops: KernelLoops, total: UOp) -> tuple[Operand, Operand] | None:
    """The two sides of a product. The first has the innermost of their output axes.

    A mask around the product becomes zeros in a side. That gives the same sum, unless it gives NaN.
    """
    if total.arg[0] is not Ops.ADD:
        return None
    product, tests = masks.unmasked(total.src[0])
    factors = {at: (each, set(loops.outputs_of(each))) for at, each in enumerate(factors_of(loops, product, total))}
    spans = [axes for _, axes in factors.values()]
    widest = [
        axes for at, axes in enumerate(spans) if axes not in spans[:at] and not any(axes < other for other in spans)
    ]
    if len(widest) != 2:
        return None
    groups: tuple[list[UOp], list[UOp]] = [], []
    for factor, axes in factors.values():
        groups[not axes <= widest[0]].append(factor.cast(working_type(total)))
    values = [functools.reduce(operator.mul, group) for group in groups]
    for test in tests:
        if not (fitting := [at for at, axes in enumerate(widest) if set(loops.outputs_of(test)) <= axes]):
            return None
        for at in [at for at in fitting if test in values[at].toposort()] or fitting[:1]:
            values[at] = masks.masked(values[at], [test])
    sides = [
        Operand(value, tuple(axis for axis in loops.outputs if axis in ours - theirs))
        for value, ours, theirs in zip(values, widest, widest[::-1])
    ]
    first, second = sorted(sides, key=lambda side: -loops.outputs.index(side.axes[-1]))
    return first, second


def like_the_heaviest(
    loops: KernelLoops, read: Callable[[UOp], _Product | None], axes_of: Callable[[_Product], object]
) -> dict[UOp, _Product]:
    """The heaviest sum that can be read as a product, and the others that have its axes. Those can share its loops."""
    found = {total: product for total in loops.heaviest_first if (product := read(total))}
    axes = list(map(axes_of, found.values()))
    return {total: product for (total, product), own in zip(found.items(), axes) if own == axes[0]}


def matrix_products(loops: KernelLoops, side: int) -> dict[UOp, tuple[Operand, Operand]]:
    """Each has the operand of this side first."""
    found = like_the_heaviest(loops, functools.partial(operands, loops), lambda pair: [each.axes for each in pair])
    return {total: (pair[side], pair[1 - side]) for total, pair in found.items()}


def _reuse(loops: KernelLoops, total: UOp) -> int:
    """How many outputs share each element of a product's larger operand. It is 1 for any other sum."""
    return min((volume(side.axes) for side in operands(loops, total) or ()), default=1)


def suits_plain_vectors(loops: KernelLoops, total: UOp) -> float:
    """From 0 to 1. A product wants tiles, and a sum inside another wants a part of its own."""
    inner = (node for node in total.src[0].toposort() if node.op is Ops.REDUCE and node not in loops.sums)
    return 0.02 if list(inner) else 1 / _reuse(loops, total)


def factors_of(loops: KernelLoops, node: UOp, total: UOp) -> list[UOp]:
    """It is taken apart only as far as it varies with all of the sum's output axes."""
    is_product = node.op is Ops.MUL or (node.op is Ops.CAST and _only_widens(node.src[0], node))
    if is_product and loops.outputs_of(node) == loops.outputs_of(total):
        return [factor for source in node.src for factor in factors_of(loops, source, total)]
    return [node]


def _only_widens(before: UOp, after: UOp) -> bool:
    return dtypes.is_float(before.dtype) and before.dtype.itemsize < after.dtype.itemsize
