"""Find the sums that a program works out twice, in two different kernels, and then compares.

A tuned kernel may add a sum's terms in any order, since tinygrad stores a sum once for all of its users. That holds
within one realize. But a program may realize a pooling first and its gradient later. The gradient then works the
layer out again, fused in another way, and looks for the stored maximum in it. Both kernels have to run the default.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator

from tinygrad import Tensor, tensor
from tinygrad.dtype import dtypes
from tinygrad.engine.realize import get_call_arg_uops
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import capture, compared
from autotune.compiler.kernel.compared import Compared

_EQUALITIES = Ops.CMPNE, Ops.CMPEQ
_Sums = frozenset[UOp]  # kernels, whose sums a value depends on


class RecomputedSums:
    def __init__(self) -> None:
        self.kernels: set[UOp] = set()  # those that must run the default from now on
        self._met: set[UOp] = set()

    def look_at(self, linear: UOp) -> None:
        """Call it with each schedule, before that is compiled. A kernel that runs both times agrees with itself."""
        if not (new := _kernels(linear) - self._met):
            return
        self._met |= new
        flow = _Flow(linear)
        self.kernels |= flow.behind_one_side(_EQUALITIES) & new
        waiting, buffers = _waiting_to_compare({buffer for buffer, sums in flow.behind.items() if sums})
        if waiting:
            later = capture.schedule_of(waiting)[0]
            self.kernels |= {kernel for buffer in buffers for kernel in flow.behind[buffer]} - _kernels(later)
            self.kernels |= _Flow(later).behind_one_side(GroupOp.Comparison) - _kernels(linear)


class _Flow:
    """Which sums lie behind each buffer that a schedule writes, and behind each side of its comparisons."""

    def __init__(self, linear: UOp) -> None:
        self.behind: dict[UOp, _Sums] = {}
        self._one_sided: list[tuple[Ops, _Sums]] = []
        for call in (each for each in linear.src if each.op is Ops.CALL):
            ast, buffers = call.src[0], get_call_arg_uops(call)
            if ast.op is Ops.SINK:
                self._add_kernel(ast, buffers)
            elif ast.op is Ops.COPY:
                self.behind[buffers[0]] = self._behind_any(buffers[1:])

    def behind_one_side(self, comparisons: Collection[Ops]) -> set[UOp]:
        return {kernel for op, kernels in self._one_sided if op in comparisons for kernel in kernels}

    def _add_kernel(self, ast: UOp, buffers: tuple[UOp, ...]) -> None:
        has_free_sum, read, comparisons = _summary(ast)
        for op, *sides in comparisons:
            left, right = (self._behind_any(buffers[slot] for slot in slots) for slots in sides)
            self._one_sided.append((op, left ^ right))
        sums = self._behind_any(buffers[slot] for slot in read) | ({ast} if has_free_sum else set())
        self.behind |= {buffers[slot]: sums for slot in capture.written_slots(ast)}

    def _behind_any(self, buffers: Iterable[UOp]) -> _Sums:
        return frozenset[UOp]().union(*(self.behind.get(buffer, ()) for buffer in buffers))


@functools.lru_cache(maxsize=1024)
def _summary(ast: UOp) -> tuple[bool, set[int], list[tuple[Ops, set[int], set[int]]]]:
    """Whether a tuned kernel's bits may differ, the slots that it reads, and those on each side of its comparisons."""

    def slots(value: UOp) -> set[int]:
        return set(map(compared.slot, compared.loads(value)))

    found = Compared(ast)
    sides = [(each.op, slots(each.src[0]), slots(each.src[1])) for each in found.comparisons]
    return not found.is_exact, slots(found.stored), sides


def _kernels(linear: UOp) -> set[UOp]:
    return {call.src[0] for call in linear.src if call.op is Ops.CALL and call.src[0].op is Ops.SINK}


def _waiting_to_compare(written: set[UOp]) -> tuple[list[Tensor], set[UOp]]:
    """The unrealized tensors that will compare one of these buffers with a sum, and those buffers."""
    if not written:
        return [], set()
    alive = [each for reference in list(tensor.all_tensors) if (each := reference()) is not None]
    found = dict(_comparisons_with(written, UOp.sink(*(each.uop for each in alive))))
    waiting = [each for each in alive if not found.keys().isdisjoint(each.uop.toposort())] if found else []
    return waiting, set().union(*found.values())


def _comparisons_with(written: set[UOp], graph: UOp) -> Iterator[tuple[UOp, set[UOp]]]:
    if written.isdisjoint(nodes := graph.toposort()):
        return
    for node in (each for each in nodes if each.op in GroupOp.Comparison and dtypes.is_float(each.src[0].dtype)):
        if all(side.base.op is not Ops.CONST for side in node.src):
            left, right = (side.toposort().keys() for side in node.src)
            for stored, other in ((left - right, right - left), (right - left, left - right)):
                if stored & written and any(map(compared.is_float_sum, other)):
                    yield node, stored & written
