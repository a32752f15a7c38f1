"""Find the groups in a step's calls, and put one call in the place of each. It comes before tinygrad plans memory.

A fusion is a module with the functions of `Fusion`, and a line in FUSIONS. A kind of recipe makes its code.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Protocol

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp, buffers

from autotune.compiler.kernel import attention, codec, groups
from autotune.errors import FormatError


class Fusion(Protocol):
    def is_anchor(self, ast: UOp) -> bool:
        """A quick test for a kernel that each of its groups has. Groups are looked for only around those."""

    def may_be_made_of(self, members: Sequence[UOp]) -> bool:
        """Another quick test, which spares the work of joining most kernels that are no group."""

    def is_worth_fusing(self, group: UOp) -> bool: ...


FUSIONS: dict[str, Fusion] = {"attention": attention}
_MOST_BEFORE = 3  # members that lead up to an anchor


def merged(linear: UOp, held: Container[UOp], takes: Callable[[str], bool]) -> UOp:
    """The same step with its groups, on the devices that it `takes`. `held` buffers outlive the step."""
    anchors = [(at, name) for at, call in enumerate(linear.src) for name in _anchored(call)]
    anchors = [(at, name) for at, name in anchors if isinstance(on := linear.src[at].device, str) and takes(on)]
    if not anchors:
        return linear
    step, instead = _Step(linear.src, held), dict[int, UOp | None]()
    for anchor, name in anchors:
        for members in step.runs_around(anchor):
            if instead.keys().isdisjoint(members) and (call := step.as_one_call(name, members)) is not None:
                instead |= dict.fromkeys(members) | {members[-1]: call}
                break
    calls = (instead.get(at, call) for at, call in enumerate(linear.src))
    return linear.replace(src=tuple(call for call in calls if call is not None))


def _anchored(call: UOp) -> tuple[str, ...]:
    return _fusions_anchored_by(call.src[0]) if call.op is Ops.CALL and call.src[0].op is Ops.SINK else ()


@functools.lru_cache(maxsize=4096)
def _fusions_anchored_by(ast: UOp) -> tuple[str, ...]:
    return tuple(name for name, fusion in FUSIONS.items() if not groups.is_group(ast) and fusion.is_anchor(ast))


class _Step:
    """A call is named by its place in the step."""

    def __init__(self, calls: Sequence[UOp], held: Container[UOp]) -> None:
        self._calls, self._held = calls, held
        self._users: defaultdict[object, list[int]] = defaultdict(list)  # by each piece of memory
        for at, call in enumerate(calls):
            for memory in {memory for argument in call.src[1:] for memory in _memory(argument)}:
                self._users[memory].append(at)

    def runs_around(self, anchor: int) -> Iterator[list[int]]:
        """Sets of calls with this one among them, of whose results only the last is read by any other call."""
        first: int | None = anchor
        for _ in range(1 + _MOST_BEFORE):
            if first is None:
                return
            yield from (members for members in self._runs_from(first) if anchor in members[:-1])
            first = self._writer_of_largest_input(first)

    def as_one_call(self, name: str, members: Sequence[int]) -> UOp | None:
        """None if they are not this fusion's, or cannot all wait until the last of them runs."""
        calls = [self._calls[at] for at in members]
        slots = {call.src[1]: ~at for at, call in enumerate(calls[:-1])}
        outside = [each for call in (calls[-1], *calls[:-1]) for each in call.src[1:] if each not in slots]
        slots |= {each: slot for slot, each in enumerate(dict.fromkeys(outside))}
        group = _group(name, tuple((call.src[0], tuple(slots[each] for each in call.src[1:])) for call in calls))
        if group is None or any(self._is_overwritten(at, members[-1], slots) for at in members):
            return None
        return calls[-1].replace(src=(group, *dict.fromkeys(outside)))

    def _runs_from(self, first: int) -> Iterator[list[int]]:
        members, readers = [first], set[int]()
        while len(members) < groups.MOST_MEMBERS and self._writes_an_intermediate(members[-1]):
            readers |= set(self._users[self._calls[members[-1]].src[1]][1:])
            if not readers or not self._is_a_kernel(following := min(readers)):
                return
            readers.remove(following)
            members = [*members, following]
            if not readers:
                yield members

    def _writer_of_largest_input(self, at: int) -> int | None:
        inputs = [each for each in self._calls[at].src[2:] if each in self._users]
        written = [each for each in inputs if self._writes_an_intermediate(self._users[each][0], each)]
        return self._users[max(written, key=UOp.max_numel)][0] if written else None

    def _is_a_kernel(self, at: int) -> bool:
        call = self._calls[at]
        return call.op is Ops.CALL and call.src[0].op is Ops.SINK and not any(x.is_bound_var for x in call.src[1:])

    def _writes_an_intermediate(self, at: int, wanted: UOp | None = None) -> bool:
        """Whether its first buffer starts its life here, and ends it within the step."""
        if not self._is_a_kernel(at) or (output := self._calls[at].src[1]).op is not Ops.BUFFER:
            return False
        is_private = output not in self._held and output not in buffers
        return is_private and self._users[output][0] == at and (wanted is None or wanted is output)

    def _is_overwritten(self, member: int, last: int, slots: dict[UOp, int]) -> bool:
        """Whether a call up to the last member, which included, may write to what this member reads."""
        read = {memory for each in self._calls[member].src[2:] if slots[each] >= 0 for memory in _memory(each)}
        users = {at for memory in read for at in self._users[memory] if member < at <= last}
        return any(not read.isdisjoint(_written(self._calls[at])) for at in users)


def _memory(argument: UOp) -> list[object]:
    """What an argument is a view of. Two of tinygrad's buffers may be views of one."""
    roots = (argument,) if argument.op is Ops.BUFFER else argument.toposort()
    found = (node for node in roots if node.op in (Ops.BUFFER, Ops.PARAM))
    return [getattr(buffers.get(node), "base", node) for node in found]


def _written(call: UOp) -> Iterator[object]:
    is_known = call.op is Ops.CALL and call.src[0].op is Ops.SINK and _writes_only_its_first_buffer(call.src[0])
    return (memory for argument in call.src[1 : 2 if is_known else None] for memory in _memory(argument))


@functools.lru_cache(maxsize=1024)
def _writes_only_its_first_buffer(ast: UOp) -> bool:
    targets = {node.src[0].buf_uop for node in ast.toposort() if node.op is Ops.STORE}
    return codec.is_tunable(ast) and targets == {groups.buffers_of(ast).get(0)}


@functools.lru_cache(maxsize=1024)
def _group(name: str, members: tuple[tuple[UOp, tuple[int, ...]], ...]) -> UOp | None:
    """Each member comes with its slots."""
    asts = [ast for ast, _ in members]
    if FUSIONS[name].may_be_made_of(asts) and all(codec.is_tunable(ast) and not groups.is_group(ast) for ast in asts):
        with contextlib.suppress(FormatError):
            group = groups.joined(name, [groups.Member(codec.encode(ast).data, slots) for ast, slots in members], asts)
            return group if FUSIONS[name].is_worth_fusing(group) else None
    return None
