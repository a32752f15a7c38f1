"""Keep a maximum's NaN wherever tinygrad's default keeps it.

tinygrad's `max(a, b)` is `a < b ? b : a`. A loop starts from minus infinity, and so drops every NaN. The default
unrolls a small window whole, and then starts from its first element, so the result is NaN whenever that element is.
Along a short axis it unrolls the outputs too, and then starts from the first element after the padding.
A candidate that loops over such a window is given the same rules.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator

from tinygrad.codegen.opt.postrange import apply_opts
from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, UOp

from autotune.compiler.kernel import flags, groups, inspection
from autotune.compiler.opts import with_opts
from autotune.model.candidate import Opts
from autotune.model.kernel import Flags

_LARGEST_WINDOW = 128  # tinygrad's heuristic unrolls no more terms than this
_SHORT_AXIS = 7  # and no longer axis of outputs that has padding


def default_keeps_them(kernel: UOp, renderer: Renderer) -> bool:
    if groups.is_group(kernel):  # its default is its members', and its own AST has none
        return False
    return any(_terms(each) <= _LARGEST_WINDOW for each in _maxima(kernel)) and _unrolls(
        kernel, renderer, flags.current()
    )


def with_opts_keeping_them(kernel: UOp, opts: Opts, renderer: Renderer) -> UOp:
    """As `with_opts`. The opts are applied first, so that they find the axes that they were made for."""
    plain = with_opts(kernel, opts)
    applied = apply_opts(inspection.simplified(plain), renderer)
    return plain if (kept := keeping_them(applied)) is applied else kept


def keeping_them(ast: UOp) -> UOp:
    """Raises ValueError if a window's first element cannot be worked out apart from the others."""
    unused = itertools.count(1 + max((node.arg[0] for node in ast.toposort() if node.op is Ops.RANGE), default=0))
    changed: dict[UOp, UOp] = {}
    for window in _maxima(ast):
        bounds = _bounds_of_short_axes(window)
        if _is_unrolled(window) and all(map(_is_constant_once_unrolled, bounds)):
            continue
        at_the_start = {axis: axis.const_like(0) for axis in _axes(window)}
        for inner in window.src[0].toposort():
            if inner.op in (Ops.REDUCE, Ops.WMMA) and at_the_start.keys() & inner.ranges.keys():
                if inner.op is Ops.WMMA or any(axis.arg[-1] is AxisType.GROUP_REDUCE for axis in _axes(inner)):
                    raise ValueError("it would turn a window of NaNs into minus infinity")
                at_the_start |= {axis: axis.replace(arg=(next(unused), axis.arg[-1])) for axis in _axes(inner)}
        first = window.src[0].substitute(at_the_start, walk=True)
        along = sorted({*UOp.sink(*bounds).ranges} & {*_axes(window)}, key=lambda axis: axis.arg[:-1])
        every_tap = list(itertools.product(*(range(int(axis.vmax) + 1) for axis in along))) if along else []
        for taps in reversed(every_tap):
            here = at_the_start | {axis: axis.const_like(tap) for axis, tap in zip(along, taps)}
            is_inside = functools.reduce(operator.and_, bounds).substitute(here, walk=True)
            first = is_inside.where(window.src[0].substitute(here, walk=True), first)
        changed[window] = first.ne(first).where(first, window)
    return ast.substitute(changed, walk=True)


def _bounds_of_short_axes(window: UOp) -> list[UOp]:
    """The conditions under which a term is no padding, for those axes whose outputs the default unrolls."""
    term, conditions = window.src[0], list[UOp]()
    while term.op is Ops.WHERE and term.src[2].vmax == -math.inf:
        conditions += term.src[0].split_uop(Ops.AND)
        term = term.src[1]

    def is_short(condition: UOp) -> bool:
        outputs = [axis for axis in condition.ranges if axis not in _axes(window)]
        is_a_bound = not any(node.op is Ops.INDEX for node in condition.toposort())
        return is_a_bound and 1 < math.prod(int(axis.vmax) + 1 for axis in outputs) <= _SHORT_AXIS

    return list(filter(is_short, conditions)) if _terms(window) <= _LARGEST_WINDOW else []


def _is_constant_once_unrolled(bound: UOp) -> bool:
    return all(axis.arg[-1] in (AxisType.UPCAST, AxisType.UNROLL) or axis.vmax == 0 for axis in bound.ranges)


@functools.lru_cache(maxsize=64)
def _unrolls(kernel: UOp, renderer: Renderer, _flags: Flags) -> bool:
    return any(map(_is_unrolled, _maxima(apply_opts(inspection.simplified(with_opts(kernel, None)), renderer))))


def _maxima(ast: UOp) -> list[UOp]:
    reductions = (node for node in ast.toposort() if node.op is Ops.REDUCE)
    return [node for node in reductions if node.arg[0] is Ops.MAX and dtypes.is_float(node.dtype)]


def _axes(reduction: UOp) -> list[UOp]:
    return list(UOp.sink(*reduction.src[1:]).ranges)


def _terms(reduction: UOp) -> int:
    return math.prod(int(axis.vmax) + 1 for axis in _axes(reduction))


def _is_unrolled(reduction: UOp) -> bool:
    return all(axis.arg[-1] is AxisType.UNROLL or axis.vmax == 0 for axis in _axes(reduction))
