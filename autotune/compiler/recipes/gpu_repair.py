"""Work a sum out again term by term, on the threads that have met an extreme number. The others skip the loop.

tinygrad lets a loop's length depend on loaded values, but not on another loop's axis. So a kernel that repairs a sum
takes its position from the device's own indices from the start.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence

from tinygrad.codegen.gpudims import pm_add_gpudims
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.renderer import Estimates, Renderer
from tinygrad.uop.ops import AxisType, KernelInfo, UOp, graph_rewrite

from autotune.compiler.recipes.loops import KernelLoops, unravelled

_SIZE_BITS, _INFINITY = 0x7FFFFFFF, 0x7F800000
_FIRST_REGISTER = 1000  # beyond those of a kernel's sums
_THREADS = 64  # in a workgroup of a kernel that only repairs


def device_indices(axes: Sequence[UOp], renderer: Renderer) -> list[UOp]:
    """What tinygrad would put in the place of these global and local axes."""
    real = [axis for axis in axes if axis.vmax > 0]
    found = dict(zip(real, graph_rewrite(UOp.sink(*real, arg=KernelInfo()), pm_add_gpudims, ctx=renderer).src))
    return [found.get(axis, UOp.const(0)) for axis in axes]


def threads(renderer: Renderer) -> int:
    return min((_THREADS, *(renderer.local_max or ())[:1]))


def grid(groups: UOp, renderer: Renderer, numbers: Iterator[int]) -> list[UOp]:
    """The index of a workgroup among so many, and of a thread in it."""
    group = UOp.range(groups.simplify(), next(numbers), AxisType.GLOBAL)
    return device_indices([group, UOp.range(threads(renderer), next(numbers), AxisType.LOCAL)], renderer)


def count(axes: Iterable[UOp]) -> UOp:
    """How many positions they have. It may be symbolic."""
    return functools.reduce(operator.mul, (axis.src[0] for axis in axes), UOp.const(1)).simplify()


def is_not_finite(number: UOp) -> UOp:
    """By its bits, so that no simplifier can take the answer for granted."""
    return (number.cast(dtypes.float32).bitcast(dtypes.uint32) & _SIZE_BITS) >= _INFINITY


def loop_if(is_needed: UOp, length: UOp, kind: AxisType, numbers: Iterator[int]) -> UOp:
    """An axis that has this length where it is needed, and otherwise none."""
    # tinygrad takes a sum's result for a vector of one number, which cannot be a length until it has been stored.
    flag = UOp.placeholder((1,), dtypes.uint32, _FIRST_REGISTER + next(numbers), AddrSpace.REG)
    flag = flag.after(flag.index(0).store(is_needed.cast(flag.dtype))).index(0)
    return UOp.range(flag.ne(0).where(length, 0), next(numbers), kind)


def redone(quick: UOp, is_needed: UOp, plain: UOp, numbers: Iterator[int]) -> UOp:
    """The sum `plain` where it is needed, and otherwise `quick`.

    Its axes become one loop. A compiler would unroll inner ones, and take more registers than the rest of the kernel.
    """
    axes = sorted(plain.src[1:], key=lambda axis: axis.arg[:-1])
    term = loop_if(is_needed, count(axes), AxisType.REDUCE, numbers)
    total = plain.replace(src=(plain.src[0].substitute(unravelled(term, axes), walk=True), term))
    return is_needed.where(total.cast(quick.dtype), quick)


def estimates(loops: KernelLoops) -> Estimates:
    """tinygrad cannot count the work of such a loop, so the kernel says what it does without it."""
    moved = sum(each.max_numel() * each.dtype.itemsize for each in loops.buffers)
    return Estimates(loops.operations(), moved, moved)
