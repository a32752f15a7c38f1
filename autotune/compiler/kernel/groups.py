"""A group: several kernels of one step, as one kernel that takes only their outside buffers.

Its AST is the last member's, with each load of an intermediate replaced by the value that was stored there. So whatever
reads a kernel can read a group. That AST is never compiled: a group runs on a recipe, or as its members one by one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tinygrad.dtype import AddrSpace
from tinygrad.helpers import all_int
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, KernelInfo, UOp

from autotune.errors import FormatError

MOST_MEMBERS = 8
_FIRST_INNER_AXIS = 100  # beyond any kernel's own
_MOST_INLINED = 32  # copies of members


class Member(NamedTuple):
    data: bytes  # its kernel, encoded
    # For each of its buffers, the group's slot, or `~n` for the intermediate that member n writes. It writes the first.
    slots: tuple[int, ...]


@dataclass(frozen=True)
class GroupInfo(KernelInfo):
    """Its name is its fusion's, as in `attention`."""

    members: tuple[Member, ...] = ()


def is_group(ast: UOp) -> bool:
    return isinstance(ast.arg, GroupInfo)


def buffers_of(ast: UOp) -> dict[int, UOp]:
    """By slot."""
    params = (node for node in ast.toposort() if node.op is Ops.PARAM)
    return {each.arg.slot: each for each in params if each.arg.addrspace is not AddrSpace.ALU}


def joined(name: str, members: Sequence[Member], asts: Sequence[UOp]) -> UOp:
    """The group of these members, given their ASTs too. Raises FormatError if they do not make one."""
    asts = list(map(_with_flat_indices, asts))
    last = split_outputs(_only_store(asts[-1]).sink()).src[0]
    store = _Inliner(members, asts, _outside_buffers(members, asts)).inlined(len(asts) - 1, last, {})
    group = store.end(*sorted(store.ranges, key=lambda axis: axis.arg[:-1])).sink(
        arg=GroupInfo(name, members=tuple(members))
    )
    takes_all = buffers_of(group).keys() == {slot for each in members for slot in each.slots if slot >= 0}
    if not takes_all or set(group.variables()) != {each for ast in asts for each in ast.variables()}:
        raise FormatError("its result does not depend on all of its members")
    return group


def split_outputs(root: UOp) -> UOp:
    """Cut in two each output axis that an index divides, such as the heads that share their keys."""
    while found := [node for node in root.toposort() if _divides_an_output(node)]:
        axis, divisor = min(found, key=lambda node: node.src[1].arg).src
        outer, inner = (
            axis.replace(src=(axis.src[0].const_like(count),), arg=(*axis.arg[:-1], at, axis.arg[-1]))
            for at, count in enumerate((axis.src[0].arg // divisor.arg, divisor.arg))
        )
        whole = outer * divisor + inner
        users = (node for node in found if node.src[0] is axis)
        divided = {node: _simplified(node.replace(src=(whole, node.src[1]))) for node in users}
        root = root.substitute({axis: whole, **divided}, walk=True)
    return root


def _divides_an_output(node: UOp) -> bool:
    if node.op not in (Ops.FLOORDIV, Ops.FLOORMOD) or node.src[0].op is not Ops.RANGE:
        return False
    (axis, divisor), length = node.src, node.src[0].src[0]
    is_known = axis.arg[-1] is not AxisType.REDUCE and divisor.op is length.op is Ops.CONST
    return is_known and 1 < divisor.arg < length.arg and length.arg % divisor.arg == 0


def _simplified(index: UOp) -> UOp:
    """Its axes stay the very same nodes, which tinygrad does not promise for those of symbolic length."""
    stand_ins = {axis: UOp.variable(f"_axis{at}", 0, axis.vmax, param=True) for at, axis in enumerate(index.ranges)}
    simple = index.substitute(stand_ins, walk=True).simplify()
    return simple.substitute({variable: axis for axis, variable in stand_ins.items()}, walk=True)


def _with_flat_indices(ast: UOp) -> UOp:
    """tinygrad leaves a reshape in some kernels, such as those that read a cache which the same step has made."""
    flat = {}
    for load in (node for node in ast.toposort() if node.op is Ops.INDEX and node.src[0].op is Ops.RESHAPE):
        view, *position = load.src
        is_plain = all(node.op is not Ops.WHERE for each in position for node in each.toposort())
        if is_plain and view.src[0].op is Ops.PARAM and len(position) == len(view.shape) and all_int(view.shape):
            terms = (at * math.prod(view.shape[axis + 1 :]) for axis, at in enumerate(position))
            flat[load] = view.src[0].index(_simplified(sum(terms, UOp.const(0))))
    return ast.substitute(flat, walk=True)


def _only_store(ast: UOp) -> UOp:
    nodes = ast.toposort()
    stores = [node for node in nodes if node.op is Ops.STORE]
    if len(stores) != 1 or len(stores[0].src) != 2 or any(node.op in (Ops.AFTER, Ops.LOAD) for node in nodes):
        raise FormatError("a member is not a single store")
    place, value = stores[0].src
    if place.op is not Ops.INDEX or place.src[0] is not buffers_of(ast).get(0) or place.src[0] in value.toposort():
        raise FormatError("a member does not just write its first buffer")
    if any(len(node.src) != 2 or node.src[0].op is not Ops.PARAM for node in nodes if node.op is Ops.INDEX):
        raise FormatError("a member has a load that is not plain")
    return stores[0]


def _outside_buffers(members: Sequence[Member], asts: Sequence[UOp]) -> dict[int, UOp]:
    """The group's own, by slot. Every member must agree on each buffer's type and size."""
    found: dict[int, UOp] = {}
    for at, (member, ast) in enumerate(zip(members, asts)):
        own, (output, *inputs) = buffers_of(ast), member.slots
        is_in_order = output == (0 if at == len(asts) - 1 else ~at) and all(0 != slot >= -at for slot in inputs)
        if not is_in_order or sorted(own) != list(range(len(member.slots))):
            raise FormatError("its members' buffers do not connect")
        for position, slot in enumerate(member.slots):
            param = own[position].replace(arg=replace(own[position].arg, slot=slot))
            if found.setdefault(slot, param) is not param:
                raise FormatError("its members disagree about a buffer")
    outside = {slot: param for slot, param in found.items() if slot >= 0}
    if sorted(outside) != list(range(len(outside))):
        raise FormatError("it skips a slot")
    return outside


def _strides(place: UOp) -> dict[UOp, int]:
    """Of a store that fills its buffer in some order of its axes, each at its largest size."""
    strides, filled = {}, 1
    for term in place.src[1].split_uop(Ops.ADD) if place.ranges else ():
        axis, stride = term.src if term.op is Ops.MUL else (term, UOp.const(1))
        if axis.op is not Ops.RANGE or stride.op is not Ops.CONST or axis in strides:
            raise FormatError("an intermediate is not written with plain strides")
        strides[axis] = stride.arg
    for axis in sorted(strides, key=lambda axis: (strides[axis], axis.vmax)):
        filled *= (int(axis.vmax) + 1) * (strides[axis] == filled)
    if filled != place.src[0].max_numel():
        raise FormatError("an intermediate is not written whole")
    return strides


class _Inliner:
    def __init__(self, members: Sequence[Member], asts: Sequence[UOp], outside: dict[int, UOp]) -> None:
        self._members, self._outside = members, outside
        self._stores = list(map(_only_store, asts))
        self._axis_numbers, self._copies = itertools.count(_FIRST_INNER_AXIS), itertools.count()
        self._values: dict[tuple[int, tuple[UOp, ...]], UOp] = {}

    def inlined(self, member: int, root: UOp, position: dict[UOp, UOp]) -> UOp:
        """One of a member's nodes at this position, over the group's buffers, with reduced axes of its own."""
        if next(self._copies) > _MOST_INLINED:
            raise FormatError("its members read each other in too many places")
        slots, done = self._members[member].slots, dict(position)

        def rebuilt(node: UOp) -> UOp:
            return node.replace(src=tuple(done[each] for each in node.src))

        for node in (each for each in root.toposort() if each not in position):
            if node.op is Ops.RANGE and node.arg[-1] is AxisType.REDUCE:
                done[node] = rebuilt(node).replace(arg=(next(self._axis_numbers), AxisType.REDUCE))
            elif node.op is Ops.PARAM and node.arg.addrspace is not AddrSpace.ALU:
                done[node] = self._outside.get(slots[node.arg.slot], node)
            elif node.op is Ops.INDEX and (slot := slots[node.src[0].arg.slot]) < 0:
                done[node] = self._stored(~slot, done[node.src[1]])
            else:
                done[node] = rebuilt(node)
        return done[root]

    def _stored(self, member: int, offset: UOp) -> UOp:
        """What a member writes at this offset of its intermediate."""
        place, value = self._stores[member].src
        if any(node.op in (Ops.WHERE, Ops.INDEX) for node in offset.toposort()):
            raise FormatError("an intermediate is padded or gathered")
        strides = _strides(place)
        position = {axis: _simplified(offset // stride % (int(axis.vmax) + 1)) for axis, stride in strides.items()}
        if not set(value.ranges) <= position.keys():
            raise FormatError("an element of an intermediate is written several times")
        if (key := (member, tuple(position.values()))) not in self._values:
            self._values[key] = self.inlined(member, value, position)
        return self._values[key]
