"""A group's default: its members one by one, with scratch between them."""

from __future__ import annotations

from dataclasses import replace

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import scratch
from autotune.compiler.kernel import codec, groups

_FIRST_SCRATCH_SLOT = 500  # beyond any kernel's own, and apart from those of a member's own parts


def one_by_one(group: UOp) -> UOp:
    """As a kernel in several parts, each of which is a member's AST as tinygrad scheduled it."""
    buffers, calls = groups.buffers_of(group), []
    for at, (member, ast) in enumerate(zip(group.arg.members, codec.members_of(group))):
        if member.slots[0] < 0:
            output = groups.buffers_of(ast)[0]
            buffers[~at] = output.replace(arg=replace(output.arg, slot=_FIRST_SCRATCH_SLOT + at, name=scratch.NAME))
        searched = ast.replace(arg=replace(ast.arg, beam=group.arg.beam))
        calls.append(UOp(Ops.CALL, src=(searched, *(buffers[slot] for slot in member.slots))))
    return UOp(Ops.LINEAR, src=tuple(calls))
