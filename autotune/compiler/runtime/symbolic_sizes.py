"""Simplify each symbolic size once. While tinygrad traces a model, it does so again for every operation of every layer.

That is much of the wait before a language model's first tokens, and before its second turn, which TinyJit traces again.
"""

from __future__ import annotations

import contextlib

from tinygrad.dtype import dtypes
from tinygrad.helpers import IMAGE
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import capture

_MOST_SIZES = 20_000
_TYPES = dtypes.weakint, dtypes.bool, dtypes.void
_OPS = {*GroupOp.ALU, Ops.CONST, Ops.CAST, Ops.STACK, Ops.SINK}


def remember(undo: contextlib.ExitStack) -> None:
    simplify, known = UOp.simplify, dict[UOp, UOp]()

    def simplify_once(node: UOp, tracked: bool = False) -> UOp:
        if tracked or IMAGE or node.op is Ops.CONST:  # IMAGE is the one setting that its rules read
            return simplify(node, tracked)
        if (found := known.get(node)) is None:
            found = simplify(node)
            if _is_a_size(node):
                if len(known) >= _MOST_SIZES:
                    known.clear()
                known[node] = found
        return found

    capture.patch(undo, UOp, "simplify", simplify_once)


def _is_a_size(node: UOp) -> bool:
    """It is made of numbers and variables alone, so remembering it keeps no buffer alive."""
    waiting, seen = [node], {node}
    while waiting:
        if (each := waiting.pop()).is_variable or each.is_bound_var or (each.op is Ops.PARAM and each.arg.vmin_vmax):
            continue
        if each.op not in _OPS or each.dtype not in _TYPES:
            return False
        waiting += (new := set(each.src) - seen)
        seen |= new
    return True
