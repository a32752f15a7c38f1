"""Terms that a sum leaves out. Multiplying by a zero in their place gives NaN where the other factor is infinite."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator

from tinygrad.dtype import Invalid, dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel.inspection import Upcasts, evaluate


def unmasked(term: UOp) -> tuple[UOp, list[UOp]]:
    """A term without its mask, and the tests that make up that mask."""
    if term.op is Ops.WHERE and term.src[2].op is Ops.CONST and term.src[2].arg == 0:
        return term.src[1], list(term.src[0].split_uop(Ops.AND))
    return term, []


def masked(value: UOp, tests: Iterable[UOp]) -> UOp:
    value, own = unmasked(value)
    tests = dict.fromkeys([*own, *tests])
    return functools.reduce(operator.and_, tests).where(value, value.const_like(0)) if tests else value


def like_the_default(ast: UOp, upcasts: Callable[[], Upcasts]) -> UOp:
    """A simplified kernel, with a mask on the terms that tinygrad's default drops.

    A padded convolution multiplies its weights by the padding's zeros. But the default unrolls a small image whole, and
    tinygrad then takes each such product for zero, whatever the weight. So it does with the zeros between a transposed
    convolution's pixels, where it unrolls enough outputs and taps to know which those are.
    """
    ast = ast.substitute({node: node.src[1] for node in ast.toposort() if _masks_nothing(node)}, walk=True)
    sums = (node for node in ast.toposort() if node.op is Ops.REDUCE and node.arg[0] is Ops.ADD)
    padded = {total: tests for total in sums if dtypes.is_float(total.dtype) and (tests := list(_padding(total)))}
    changed = {
        total: total.replace(src=(masked(total.src[0], known), *total.src[1:]))
        for total, tests in padded.items()
        if (known := [test for test in tests if _is_known(test, upcasts())])
    }
    return ast.substitute(changed, walk=True)


def _masks_nothing(node: UOp) -> bool:
    """tinygrad leaves `not (a and b) or b` around the terms of a convolution that is transposed along one axis."""
    if node.op is not Ops.WHERE or node.src[2].arg is not Invalid or node.src[0].op is not Ops.OR:
        return False
    negated, other = node.src[0].src
    is_negation = negated.op is Ops.CMPNE and negated.src[1].arg is True
    return is_negation and set(other.split_uop(Ops.AND)) <= set(negated.src[0].split_uop(Ops.AND))


def _is_known(test: UOp, upcasts: Upcasts) -> bool:
    """Whether it is the same in every turn of the loops that the default leaves."""
    left = {axis: turns for axis in test.ranges if (turns := upcasts.get(axis.arg[:-1])) != 1}
    if not left or test.op is not Ops.CMPLT or test.src[0].op is not Ops.FLOORMOD:
        return not left
    dividend, divisor = test.src[0].src
    if divisor.op is not Ops.CONST or any(node.op in (Ops.FLOORDIV, Ops.FLOORMOD) for node in dividend.toposort()):
        return False
    steps = ({axis: (int(axis.vmax) + 1) // turns if turns else 1} for axis, turns in left.items())
    return all((evaluate(dividend, step, {}) - evaluate(dividend, {}, {})) % divisor.arg == 0 for step in steps)


def _padding(total: UOp) -> Iterator[UOp]:
    """The tests that make a factor of a sum's product zero, for some of its terms."""
    product = total.src[0].src[0] if total.src[0].op is Ops.CAST else total.src[0]
    for factor in product.split_uop(Ops.MUL) if product.op is Ops.MUL else ():
        tests = filter(_is_of_position, unmasked(factor.src[0] if factor.op is Ops.CAST else factor)[1])
        yield from (test for test in tests if any(axis in test.ranges for axis in total.src[1:]))


def _is_of_position(test: UOp) -> bool:
    return all(node.op not in (Ops.INDEX, Ops.PARAM) for node in test.toposort())
