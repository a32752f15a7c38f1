"""On a GPU, write a convolution's gradient again for the channels whose weights are not all finite.

There a mask on each product would cost more than the product, and would rule out tensor cores. So the kernel multiplies
by zeros, and two small kernels follow it. One looks at the weights. The other does nothing if they are finite.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, UOp

from autotune.compiler.recipes import gpu_repair
from autotune.compiler.recipes.loops import KernelLoops, unravelled, volume
from autotune.compiler.recipes.rewrites.rewriting import Rewrite, offset_along

_GROUPS = 4  # that share a channel's outputs


def suits(loops: KernelLoops) -> bool:
    """A kernel that reads its own output cannot run twice."""
    return loops.renderer.has_local and loops.store.src[0].buf_uop not in loops.store.src[1].toposort()


def add(loops: KernelLoops, rewrite: Rewrite, weights: Sequence[UOp], exact: UOp, numbers: Iterator[int]) -> None:
    """`exact` is the kernel's store, with a mask on each product."""
    channels = loops.outputs_of(UOp.sink(*weights))
    threads = gpu_repair.threads(loops.renderer)
    counts, start = rewrite.new_scratch(dtypes.int32, volume(channels) * threads), offset_along(channels) * threads

    def grid(groups: int) -> tuple[dict[UOp, UOp], UOp]:
        """A thread's channel, and its number among that channel's threads."""
        group, thread = gpu_repair.grid(gpu_repair.count(channels) * groups, loops.renderer, numbers)
        return unravelled(group // groups, channels), group % groups * threads + thread

    def turns(axes: Sequence[UOp], among: int) -> UOp:
        return ((gpu_repair.count(axes) + (among - 1)) // among).simplify()

    def at(number: UOp, axes: Sequence[UOp]) -> dict[UOp, UOp]:
        """A number past the end gives the first position."""
        return unravelled((number < gpu_repair.count(axes)).where(number, 0), axes)

    channel, thread = grid(1)
    found = []
    for weight in weights:
        axes = sorted((axis for axis in weight.ranges if axis not in channels), key=lambda axis: axis.arg[:-1])
        turn = UOp.range(turns(axes, threads), next(numbers), AxisType.REDUCE)
        number = turn * threads + thread
        is_odd = gpu_repair.is_not_finite(weight.substitute(channel | at(number, axes), walk=True))
        found.append(is_odd.cast(dtypes.int32).reduce(turn, arg=Ops.ADD))
    own = counts.index(start.substitute(channel, walk=True) + thread)
    rewrite.add_repair(own.store(functools.reduce(operator.add, found)))

    channel, thread = grid(_GROUPS)
    other = UOp.range(threads, next(numbers), AxisType.REDUCE)
    is_needed = counts.index(start.substitute(channel, walk=True) + other).reduce(other, arg=Ops.ADD) > 0
    axes = [axis for axis in loops.outputs if axis not in channels]
    turn = gpu_repair.loop_if(is_needed, turns(axes, _GROUPS * threads), AxisType.LOOP, numbers)
    number = turn * (_GROUPS * threads) + thread
    place, value = exact.substitute(channel | at(number, axes), walk=True).src
    exists = (number < gpu_repair.count(axes)) & place.src[1].get_valid()
    rewrite.add_repair(place.src[0].index(place.src[1].get_idx().valid(exists)).store(value), turn)
