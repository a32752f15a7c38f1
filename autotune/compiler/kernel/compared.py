"""Which of a kernel's floats a program may compare with another kernel's, so that their last bit matters.

The gradient of a maximum, an argmax and a sort all work a value out a second time, and look for it among another
kernel's results. One kernel cannot tell whether that will happen, so its structure decides: see docs/checks.md.
"""

from __future__ import annotations

from tinygrad.dtype import dtypes
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import UOp


class Compared:
    def __init__(self, ast: UOp) -> None:
        nodes = _values(ast)
        clips = {node.src[0] for node in nodes if _is_clip(node)}
        self.comparisons = [node for node in nodes if _compares_two_tensors(node) and node not in clips]
        self.maxima = [node for node in nodes if _is_float_reduction(node) and node.arg[0] is Ops.MAX]
        self.stored = UOp.sink(*(node.src[1] for node in nodes if node.op is Ops.STORE))
        # What lies between the output and the first sum, maximum or comparison on each path down from it.
        ends = {*self.comparisons, *(node for node in nodes if _is_float_reduction(node))}
        above = self.stored.toposort(lambda node: node not in ends and node.op is not Ops.INDEX)
        reached = [source for node in above for source in node.src if source in ends]
        # Whether the output must have the default's bits. It need not if a sum's order can show in it.
        self.is_exact = not any(map(is_float_sum, reached))
        # The nodes that should round as the default's do: all but those that only such a sum uses.
        roots = [*self.comparisons, *(node for node in reached if not is_float_sum(node))]
        self.kept = {*above, *_values(UOp.sink(*roots))}
        self.has_floats = any(dtypes.is_float(node.dtype) for node in nodes)
        self.slots_under_a_root = set(map(slot, loads(*(node for node in nodes if node.op in (Ops.SQRT, Ops.LOG2)))))

    def roundings(self) -> int:
        """How many operations round on the way to a compared float. Fewer than two can round in only one way."""
        nodes = self.kept if self.is_exact else _values(UOp.sink(*self.comparisons))
        return sum(2 if is_float_sum(node) else _rounds(node) for node in nodes)

    def rounds_one_way(self) -> bool:
        """Whether the output's bits follow from the AST alone: nothing can be fused, regrouped or approximated."""
        rounding = [node for node in self.kept if _rounds(node) and not _is_lossless(node)]
        if not self.is_exact or any(map(is_float_sum, self.kept)) or (rounding and self.comparisons):
            return False
        if len(rounding) == 1 and rounding[0] in self.stored.src:
            return rounding[0].op in (Ops.ADD, Ops.MUL, Ops.SQRT, Ops.CAST)

        def has(op: Ops, value: UOp) -> bool:
            return any(node.op is op and node in rounding for node in _values(value))

        def is_plain(node: UOp) -> bool:
            """tinygrad prints `a + (b + c)` without its parentheses, and a compiler fuses a product with a sum."""
            is_in_order = node.op is Ops.SQRT or (node.op in (Ops.ADD, Ops.MUL) and not has(node.op, node.src[1]))
            return node.dtype == dtypes.float32 and is_in_order and not (node.op is Ops.ADD and has(Ops.MUL, node))

        return all(map(is_plain, rounding))

    def compared_slots(self) -> set[int]:
        """The buffers that compared floats are made from."""
        return set(map(slot, loads(self.stored) if self.is_exact else loads(*self.comparisons)))


def loads(*values: UOp) -> list[UOp]:
    return [node for node in _values(UOp.sink(*values)) if _is_load(node)]


def slot(load: UOp) -> int:
    return load.buf_uop.arg.slot


def _values(root: UOp) -> list[UOp]:
    """Its nodes in order, without the arithmetic of addresses."""
    inner = root.toposort(lambda node: node.op is not Ops.INDEX)
    return [*dict.fromkeys(source for node in inner for source in node.src if source.op is Ops.INDEX), *inner]


def _compares_two_tensors(node: UOp) -> bool:
    """Not a value with a constant, nor with a function of itself, as `isnan` and `round` do."""
    if node.op not in GroupOp.Comparison or not dtypes.is_float(node.src[0].dtype):
        return False
    left, right = ({*loads(side), *filter(_is_float_reduction, _values(side))} for side in node.src)
    return bool(left and right) and left != right


def _is_clip(node: UOp) -> bool:
    """It gives one of the two values that it compares, so where they are close it hardly matters which."""

    def uncast(value: UOp) -> UOp:
        return uncast(value.src[0]) if value.op is Ops.CAST else value

    return node.op is Ops.WHERE and set(map(uncast, node.src[1:])) == set(map(uncast, node.src[0].src))


def _is_load(node: UOp) -> bool:
    return node.op is Ops.INDEX and len(node.src) == 2 and node.src[0].op is Ops.PARAM


def _is_float_reduction(node: UOp) -> bool:
    return node.op is Ops.REDUCE and dtypes.is_float(node.dtype)


def is_float_sum(node: UOp) -> bool:
    """A product of many terms counts as one."""
    return _is_float_reduction(node) and node.arg[0] is not Ops.MAX


def _is_lossless(node: UOp) -> bool:
    if node.op is Ops.CAST:
        return node.src[0].dtype.itemsize < node.dtype.itemsize and node.dtype.itemsize >= 4
    return node.op is Ops.MUL and node.src[1].op is Ops.CONST and node.src[1].arg == -1


def _rounds(node: UOp) -> bool:
    return dtypes.is_float(node.dtype) and node.op in {*GroupOp.ALU, Ops.CAST} and node.op not in (Ops.WHERE, Ops.MAX)
