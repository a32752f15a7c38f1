"""Read the kernels of a schedule that tinygrad is about to compile, and put other programs in their place."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Container, Mapping
from typing import NamedTuple

from tinygrad.engine import realize
from tinygrad.helpers import to_tuple
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import alignment, members, parts, scratch
from autotune.compiler.device import target
from autotune.compiler.device.place import Place
from autotune.compiler.kernel import codec, flags, groups
from autotune.compiler.runtime import start_up
from autotune.compiler.runtime.builder import Builder, Code
from autotune.compiler.runtime.recomputed import RecomputedSums
from autotune.errors import FormatError
from autotune.model.kernel import Flags

Schedule = UOp  # one step's calls, in order
Call = UOp
_stock = realize.lower_and_compile
_MISALIGNED, _RECOMPUTED = "on a misaligned view", "whose sums are worked out twice and compared"


class Use(NamedTuple):
    """A kernel, as one call uses it."""

    ast: Code
    device: str
    flags: Flags
    why_default: str  # why only the default is safe for this call, or ""


def uses(schedule: Schedule, misaligned_inputs: Mapping[int, int], recomputed: RecomputedSums) -> dict[Call, Use]:
    """Those of its calls that have yet to be compiled. `misaligned_inputs` are a TinyJit's."""
    calls = [call for call in schedule.src if call.op is Ops.CALL and call.src[0].op is Ops.SINK]
    active, found = flags.current() if calls else (), {}
    recomputed.look_at(schedule)
    for call in calls:
        device = to_tuple(call.device)[0]
        is_misaligned = alignment.matters_on(device) and alignment.has_misaligned_view(call, misaligned_inputs)
        why_default = _MISALIGNED if is_misaligned else _RECOMPUTED * (call.src[0] in recomputed.kernels)
        found[call] = Use(call.src[0], device, active, why_default)
    return found


def builder_of(use: Use) -> Builder | None:
    """None for a custom or hand-optimised kernel, and for one that the codec refuses. They can have no record."""
    if codec.is_tunable(use.ast):
        with contextlib.suppress(FormatError):
            where = target.of_device(use.device).with_flags(use.flags)
            return Builder(codec.encode(use.ast), where, Place.of(use.device), use.ast)
    return None


def ungrouped(schedule: Schedule, but: Container[Call] = ()) -> Schedule:
    """With the members of its groups in their place. It is the very same if there is no group to take apart."""
    apart = {call for call in schedule.src if call.op is Ops.CALL and groups.is_group(call.src[0]) and call not in but}
    if not apart:
        return schedule
    calls = (parts.calls(members.one_by_one(call.src[0]), call) if call in apart else [call] for call in schedule.src)
    return schedule.replace(src=scratch.supplied(list(itertools.chain.from_iterable(calls))))


def compiled(schedule: Schedule, chosen: Mapping[Call, Code]) -> Schedule:
    """With the chosen code in place of those calls' kernels. tinygrad compiles what is left, on all cores."""
    calls = (parts.calls(chosen[call], call) if call in chosen else [call] for call in schedule.src)
    return _stock(schedule.replace(src=scratch.supplied(list(itertools.chain.from_iterable(calls)))))


class Batch:
    """Has tinygrad lower and compile many kernels' code at once, on all cores, into its cache of programs."""

    def __init__(self, calls: Mapping[Builder, Call]) -> None:
        """It takes any one call of each kernel."""
        self._calls = calls

    def compile(self, wanted: Mapping[Builder, Code]) -> None:
        """What fails here is compiled again by itself, which then says why."""
        wanted = {builder: code for builder, code in wanted.items() if not groups.is_group(code)}
        own = (builder for builder, code in wanted.items() if code is builder.ast)
        unkept = [builder for builder in own if not start_up.restore_default(builder.ast, builder.renderer)]
        calls = (
            (call := self._calls[builder]).replace(src=(part, *call.src[1:]))
            for builder, code in wanted.items()
            for part in parts.each(code)
            if part.op is Ops.SINK
        )
        with contextlib.suppress(Exception):
            _stock(UOp(Ops.LINEAR, src=tuple(calls)))
            for builder in unkept:
                start_up.keep_default(builder.ast, builder.renderer)


def estimated_work(builder: Builder, code: Code) -> tuple[float, float]:
    """The operations and bytes of one run, by tinygrad's count. An AST must have been compiled."""
    if groups.is_group(code):  # its members run, and count for themselves
        return 0.0, 0.0
    known = [estimates for part in parts.each(builder.program_of(code)) if (estimates := part.src[0].arg.estimates)]
    return sum(_typical(each.ops) for each in known), sum(_typical(each.mem) for each in known)


def _typical(amount: UOp | int) -> float:
    return float(amount.vmin + amount.vmax) / 2 if isinstance(amount, UOp) else float(amount)
