"""Which line of the user's program or node of an ONNX model a kernel comes from, and whether it computes a gradient.

tinygrad's schedule keeps neither. So each node is marked as a tensor operation makes it, and every rewrite of the graph
hands the marks on to the nodes that it makes, until the graph is cut into kernels. A mark is an attribute of its node:
it changes no kernel, and is not pickled.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Container, Mapping
from types import FrameType
from typing import Any, NamedTuple

import tinygrad
from tinygrad import Tensor
from tinygrad.dtype import dtypes
from tinygrad.mixin import gradient
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import KernelInfo, RewriteContext, UOp, UOpMetaClass

from autotune.compiler.kernel import onnx_nodes

_MARK = "_autotune_line"
_LIBRARIES = os.path.dirname(tinygrad.__file__), os.path.abspath(os.path.join(__file__, "..", "..", ".."))
_MOST_NAME = 100


class Line(NamedTuple):
    place: str = ""  # as in `train.py:31`, or the name of an ONNX node
    backward: bool = False


_UNKNOWN = Line()


def of_kernel(ast: UOp) -> Line:
    return _mark_of(ast) or _UNKNOWN


def start_marking() -> None:
    """From now on in this process. Kernels of tensors that were made earlier stay unknown."""
    marker = _Marker()
    for owner, name, wrap in (
        (Tensor, "_apply_uop", marker.marking_operations),
        (gradient, "compute_gradient", marker.marking_gradients),
        (RewriteContext, "walk_rewrite", marker.handing_marks_on),
        (RewriteContext, "unified_rewrite", marker.handing_marks_on),
    ):
        setattr(owner, name, wrap(getattr(owner, name)))


class _Marker:
    def __init__(self) -> None:
        self._has_marked = False  # a built-in model has no line, and so pays for no search for one

    def marking_operations(self, apply: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(apply)
        def apply_and_mark(first: Tensor, function: Any, *others: Tensor, **options: Any) -> Tensor:
            result = apply(first, function, *others, **options)
            if place := _users_line(sys._getframe(1)):
                self._has_marked = True
                _mark_new(result.uop, Line(place), {each.uop for each in (first, *others)})
            return result

        return apply_and_mark

    def marking_gradients(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compute)
        def compute_and_mark(*args: Any, **options: Any) -> Any:
            self._has_marked = True
            module: Any = gradient
            maker: Any = UOpMetaClass
            rules, make = module.pm_gradient, maker.__call__
            module.pm_gradient = watched = _WatchedRules(rules)

            def make_and_mark(*fields: Any, **named: Any) -> UOp:
                node = make(*fields, **named)
                vars(node).setdefault(_MARK, watched.line)
                return node

            maker.__call__ = make_and_mark
            try:
                return compute(*args, **options)
            finally:
                module.pm_gradient, maker.__call__ = rules, make

        return compute_and_mark

    def handing_marks_on(self, rewrite: Callable[[RewriteContext, UOp], UOp]) -> Callable[..., UOp]:
        @functools.wraps(rewrite)
        def rewrite_and_mark(context: RewriteContext, root: UOp) -> UOp:
            result = rewrite(context, root)
            if self._has_marked and result is not root and root.dtype != dtypes.weakint:
                with contextlib.suppress(Exception):  # a report can do without a line, and the program must go on
                    _hand_on(root, context.replace)
            return result

        return rewrite_and_mark


class _WatchedRules:
    """Stands in for tinygrad's table of derivatives, to see which operation it is working on."""

    def __init__(self, rules: Any) -> None:
        self._rules, self.line = rules, Line(backward=True)

    def rewrite(self, node: UOp, ctx: UOp) -> Any:
        self.line = (_mark_of(node) or _UNKNOWN)._replace(backward=True)
        return self._rules.rewrite(node, ctx=ctx)


def _users_line(frame: FrameType | None) -> str:
    while frame is not None:
        if name := onnx_nodes.name_in(frame):
            return name[-_MOST_NAME:]
        if name := _users_file(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


@functools.cache
def _users_file(path: str) -> str:
    """Its name without its folder. Empty for code that has no file, and for tinygrad's, Python's and our own."""
    is_python = path.startswith(os.path.dirname(os.__file__) + os.sep) and "-packages" not in path
    if is_python or path.startswith(("<", *(folder + os.sep for folder in _LIBRARIES))):
        return ""
    return os.path.basename(path).encode(errors="replace").decode()[-_MOST_NAME:]


def _mark_of(node: UOp) -> Line | None:
    return vars(node).get(_MARK)


def _mark_new(root: UOp, line: Line, older: Container[UOp]) -> None:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if not (
            node in older or _MARK in vars(node) or node.op in (Ops.CALL, Ops.SINK) or node.dtype == dtypes.weakint
        ):
            vars(node)[_MARK] = line
            waiting += node.src


def _hand_on(root: UOp, replaced: Mapping[UOp, UOp]) -> None:
    """Whatever a rewrite has made in place of a node gets that node's mark."""
    if _is_kernel(root):  # its variables are being renamed, or it is being compiled
        if line := _mark_of(root):
            vars(replaced[root]).setdefault(_MARK, line)
        return
    older: set[UOp] = set()
    for old in root.toposort(lambda node: node.dtype != dtypes.weakint, enter_calls=False):
        if (new := replaced.get(old, old)) is not old:
            if old.op is new.op is Ops.AFTER:
                _mark_kernels(old, new)
            if line := _mark_of(_rebuilt_as(new, old, replaced)):
                _mark_new(new, line, older)
        older.add(new)


def _rebuilt_as(new: UOp, old: UOp, replaced: Mapping[UOp, UOp]) -> UOp:
    """Where a rewrite has dropped a node such as a reshape, what took its place is really the source beneath it."""
    source = old
    while source.op is not new.op and source.src and source.src[0] not in replaced:
        source = source.src[0]
    return source if source.op is new.op else old


def _mark_kernels(before: UOp, after: UOp) -> None:
    """Where the stores to a buffer have just become calls. A kernel that several lines share keeps the first."""
    for stores, call in zip(before.src[1:], after.src[1:]):
        is_new = stores.op is not Ops.CALL and call.op is Ops.CALL and _is_kernel(call.src[0])
        if is_new and (line := _main_line(stores) or _mark_of(before)):
            vars(call.src[0]).setdefault(_MARK, line)


def _main_line(stores: UOp) -> Line | None:
    """A kernel fuses many operations. It goes by its longest reduction, or else by its last operation."""
    nodes = stores.toposort(lambda node: node.op not in (Ops.AFTER, Ops.INDEX) and node.dtype != dtypes.weakint)
    if reductions := [node for node in nodes if node.op is Ops.REDUCE]:
        return _mark_of(max(reductions, key=lambda node: math.prod(axis.vmax + 1 for axis in node.src[0].ranges)))
    computed = (node for node in reversed(nodes) if node.op in GroupOp.ALU or node.op is Ops.CAST)
    return next(filter(None, map(_mark_of, computed)), None)


def _is_kernel(node: UOp) -> bool:
    return node.op is Ops.SINK and isinstance(node.arg, KernelInfo)
