"""Evaluate a kernel's index arithmetic at many positions at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tinygrad.dtype import Invalid
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

ARITHMETIC: dict[Ops, Callable[..., Any]] = {
    Ops.ADD: np.add, Ops.MUL: np.multiply, Ops.FLOORDIV: np.floor_divide, Ops.FLOORMOD: np.mod, Ops.MAX: np.maximum,
    Ops.CMPLT: np.less, Ops.CMPNE: np.not_equal, Ops.CMPEQ: np.equal, Ops.AND: np.bitwise_and, Ops.OR: np.bitwise_or,
    Ops.XOR: np.bitwise_xor, Ops.WHERE: np.where, Ops.CAST: np.asarray,
}  # fmt: skip
_LEAVES = Ops.CONST, Ops.RANGE, Ops.PARAM


def can_evaluate(index: UOp) -> bool:
    return all(node.op in ARITHMETIC or node.op in _LEAVES for node in _in_order(index))


def evaluate(index: UOp, position: Mapping[UOp, np.ndarray], values: Mapping[str, int]) -> np.ndarray:
    """Where a mask leaves a load out, its index is -1. An axis or a variable that is not given is 0."""
    known: dict[UOp, Any] = {}
    for node in _in_order(index):
        if node.op is Ops.CONST:
            known[node] = -1 if node.arg is Invalid else node.arg
        elif node.op is Ops.RANGE:
            known[node] = position.get(node, 0)
        elif node.op is Ops.PARAM:
            known[node] = values.get(node.arg.name, 0)
        else:
            known[node] = ARITHMETIC[node.op](*(known[source] for source in node.src))
    return np.asarray(known[index], np.int64)


def _in_order(index: UOp) -> list[UOp]:
    """Its nodes, sources first, without those that give an axis its length."""
    inner = index.toposort(lambda node: node.op not in _LEAVES)
    return [*{source: None for node in inner for source in node.src if source.op in _LEAVES}, *inner] or [index]
