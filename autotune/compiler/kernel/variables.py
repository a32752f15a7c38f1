"""The values that a symbolic kernel's variables can have together."""

from __future__ import annotations

import bisect
from dataclasses import replace

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp


def bounds(ast: UOp) -> dict[str, tuple[int, int]]:
    """Each one's least and greatest value, such that the kernel stays inside its buffers with all at their greatest.

    A position and a length may each reach the end of a cache, though never both at once. The wider of them gives way.
    """
    allowed = {variable: values(variable) for variable in ast.variables()}
    if len(allowed) > 1:
        widest = max(allowed, key=lambda variable: len(allowed[variable]))
        fitting = bisect.bisect_left(allowed[widest], True, key=lambda high: _overruns(ast, widest, high))
        allowed[widest] = allowed[widest][: fitting or None]
    return {variable.expr: (its[0], its[-1]) for variable, its in allowed.items()}


def values(variable: UOp) -> range:
    step = variable.arg.multiple_of or 1
    return range(-(-int(variable.vmin) // step) * step, int(variable.vmax) + 1, step)


def _overruns(ast: UOp, variable: UOp, high: int) -> bool:
    narrower = {variable: variable.replace(arg=replace(variable.arg, vmin_vmax=(variable.vmin, high)))}
    places = (node for node in ast.toposort() if node.op is Ops.INDEX and len(node.src) == 2)
    unmasked = (each.src for each in places if each.src[0].op is Ops.PARAM and each.src[1].op is not Ops.WHERE)
    return any(
        address.substitute(narrower).vmax >= buffer.max_numel()
        for buffer, address in unmasked
        if variable in address.toposort()
    )
