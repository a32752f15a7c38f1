"""Name a kernel for people. A schedule carries no op names, so the label is read from the AST."""

from __future__ import annotations

import math

from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, UOp

from autotune.compiler.kernel import groups

_FUNCTIONS = {Ops.EXP2: "exp", Ops.LOG2: "log", Ops.SQRT: "sqrt", Ops.SIN: "sin", Ops.THREEFRY: "random"}


def label(ast: UOp) -> str:
    if groups.is_group(ast):
        return str(ast.arg.name)
    nodes = ast.toposort()
    parts = [_reduction(node) for node in nodes if node.op is Ops.REDUCE] or ["elementwise"]
    parts += [_FUNCTIONS[node.op] for node in nodes if node.op in _FUNCTIONS]
    return "+".join(dict.fromkeys(parts))


def shape(ast: UOp) -> str:
    """The output's axes, then the reduced ones, as in `128x768 / 3072`."""
    ranges = sorted((node for node in ast.toposort() if node.op is Ops.RANGE), key=lambda node: node.arg[:-1])
    if groups.is_group(ast):  # of its reductions, only the last
        last = [node for node in ast.toposort() if node.op is Ops.REDUCE][-1:]
        ranges = [node for node in ranges if node.arg[-1] is not AxisType.REDUCE or any(node in x.src for x in last)]
    kept = "x".join(_size(node) for node in ranges if node.arg[-1] not in (AxisType.REDUCE, AxisType.DEVICE)) or "1"
    reduced = "x".join(_size(node) for node in ranges if node.arg[-1] is AxisType.REDUCE)
    return f"{kept} / {reduced}" if reduced else kept


def _size(axis: UOp) -> str:
    return str(axis.src[0].arg) if axis.src[0].op is Ops.CONST else f"<={axis.src[0].vmax}"


def _reduction(node: UOp) -> str:
    if node.arg[0] is not Ops.ADD:
        return "max" if node.arg[0] is Ops.MAX else "product"
    body = node.src[0]
    while body.op is Ops.CAST:
        body = body.src[0]
    if body.op is Ops.WHERE and any(part.op is Ops.INDEX for part in body.src[0].toposort()):
        return "gather"
    if body.op is not Ops.MUL or body.src[0] is body.src[1]:
        return "sum"
    left, right = (set(side.ranges) for side in body.src)
    if left == right or not left or not right:
        return "sum"
    # A product's weight gradient reduces over two axes too, the batch and the tokens, but slides no window.
    if len(node.src) > 3 or (len(node.src) == 3 and any(map(_slides, body.toposort()))):
        return "conv"
    return "matmul" if left - right and right - left else "matvec"


def _slides(node: UOp) -> bool:
    """Whether it is a load that comes to the same element from several positions of its axes."""
    if node.op is not Ops.INDEX or node.src[0].op is not Ops.PARAM:
        return False
    return math.prod(int(axis.vmax) + 1 for axis in node.ranges) > node.src[0].max_numel()
