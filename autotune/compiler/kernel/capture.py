"""Find the kernels that tensors need, or that a running program executes."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from tinygrad import Device, Tensor, schedule, tensor
from tinygrad.engine import jit, realize
from tinygrad.helpers import JIT, Context
from tinygrad.schedule import create_linear_with_vars
from tinygrad.uop import Ops
from tinygrad.uop.ops import PatternMatcher, UOp

from autotune.compiler.kernel import codec, flags, grouping, groups, label, user_lines
from autotune.errors import FormatError
from autotune.model.kernel import NO_WEIGHTS, Flags, WeightBuffers
from autotune.model.workload import MemberSighting, Sighting

_Counts = Mapping[UOp, tuple[int, WeightBuffers]]  # each kernel of a step, with its calls


def of_tensors(tensors: Iterable[Tensor]) -> list[Sighting]:
    """The kernels that realizing these tensors would run. The tensors are left as they were."""
    with contextlib.ExitStack() as undo:
        count = _counting_before_plans(undo)
        linear, values = schedule_of(tensors)
    return _sightings(count(linear), flags.current(), values)


def schedule_of(tensors: Iterable[Tensor]) -> tuple[UOp, dict[str, int]]:
    """The calls that realizing them would make, and their variables' values."""
    pending = [t.uop for t in tensors if not t.uop.is_virtual and not t.uop.has_buffer_identity()]
    if not pending:
        return UOp(Ops.LINEAR), {}
    # Tensor.linear_with_vars would point the tensors at buffers that nothing has filled.
    with Context(CAPTURING=0, NO_MEMORY_PLANNER=1, SPEC=0):
        return create_linear_with_vars(tensor.transform_to_call(UOp.sink(*pending))[0])


@contextlib.contextmanager
def dry_run() -> Iterator[list[Sighting]]:
    """While it is open, realizing a tensor only lists its kernels: nothing is allocated, compiled or run."""
    seen: list[Sighting] = []

    def note(linear: UOp, var_vals: dict[str, int], **_: Any) -> None:
        seen.extend(_sightings(count(linear), flags.current(), var_vals))

    with Context(NO_MEMORY_PLANNER=1, SPEC=0), contextlib.ExitStack() as undo:
        count = _counting_before_plans(undo)
        patch(undo, tensor, "run_linear", note)
        yield seen


def sighting(ast: UOp) -> Sighting | None:
    """Describe one call of a kernel. Returns None if the kernel cannot be tuned."""
    return next((each for each in _sightings({ast: (1, NO_WEIGHTS)}, flags.current(), {}) if not each.refusal), None)


def watch(report: Callable[[list[Sighting]], None]) -> Callable[[], None]:
    """Report every execution in this process, JIT replays included, until the returned function is called."""
    run_linear, jit_lower, replay = realize.run_linear, jit.jit_lower, jit.CapturedJit.__call__
    lowered: weakref.WeakKeyDictionary[UOp, tuple[_Counts, Flags]] = weakref.WeakKeyDictionary()

    def run(linear: UOp, var_vals: dict[str, int] | None = None, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("jit") and (sightings := _sightings(count(linear), flags.current(), var_vals or {})):
            report(sightings)
        run_linear(linear, var_vals, *args, **kwargs)

    def lower(linear: UOp, held: set[UOp], *args: Any) -> UOp:
        result = jit_lower(linear, held, *args)
        lowered[result] = _count(_grouped(linear, held)), flags.current()
        return result

    def call(self: Any, input_uops: list[UOp], var_vals: dict[str, int]) -> Any:
        if self._linear in lowered:
            report(_sightings(*lowered[self._linear], var_vals))
        return replay(self, input_uops, var_vals)

    undo = contextlib.ExitStack()
    count = _counting_before_plans(undo)
    for module in (realize, tensor, jit):
        patch(undo, module, "run_linear", run)
    patch(undo, jit, "jit_lower", lower)
    patch(undo, jit.CapturedJit, "__call__", call)
    return undo.close


def watch_warm_ups(report: Callable[[int, str], None]) -> None:
    """Report each TinyJit's warm-up: `running` in a call, `resting` between calls, and `done` once it has captured."""
    call = jit._TinyJit.__call__

    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.captured is not None or not JIT:
            return call(self, *args, **kwargs)
        report(id(self), "running")
        try:
            return call(self, *args, **kwargs)
        finally:
            report(id(self), "resting" if self.captured is None else "done")

    patched: Any = jit._TinyJit
    patched.__call__ = watched


def keep_beam_from_searching() -> None:
    realize.pm_beam = PatternMatcher([])


def patch(undo: contextlib.ExitStack, owner: object, name: str, replacement: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, replacement)


def stand_in(kind: str) -> None:
    """If a device of this kind will not open, compute on the CPU under its name, so that its kernels are captured."""
    get_class = Device.get_class

    def open_or_stand_in(name: str) -> Any:
        try:
            device = get_class(name)(name)
            device.renderer  # noqa: B018 - a GPU without its compiler is no use either
        except Exception:
            with Context(DEV=kind):  # drops a GPU renderer or arch that DEV may name
                device = get_class("CPU")(name)
                renderer = device.renderer
            device._select_renderer = lambda: renderer
        return device

    patched: Any = Device
    patched.get_class = lambda name: open_or_stand_in if name.split(":")[0] == kind else get_class(name)


def _counting_before_plans(undo: contextlib.ExitStack) -> Callable[[UOp], _Counts]:
    """Returns what counts an eager step's kernels. Its groups can be seen only before its memory is planned."""
    plan = schedule.memory_plan_rewrite
    with_groups: weakref.WeakKeyDictionary[UOp, _Counts] = weakref.WeakKeyDictionary()

    def count_and_plan(linear: UOp, held: set[UOp]) -> UOp:
        planned = plan(linear, held)
        if (grouped := _grouped(linear, held)) is not linear:
            with_groups[planned] = _count(grouped)
        return planned

    patch(undo, schedule, "memory_plan_rewrite", count_and_plan)
    return lambda linear: with_groups.get(linear) or _count(linear)


def _grouped(linear: UOp, held: Container[UOp]) -> UOp:
    """NULL stands for any device. A submission to one that has no recipes for groups takes their members."""
    with contextlib.suppress(Exception):  # the hook then runs them one by one too
        return grouping.merged(linear, held, lambda device: device.startswith(("CPU", "NULL")))
    return linear


def _count(linear: UOp) -> _Counts:
    calls = [call for call in linear.src if call.op is Ops.CALL and call.src[0].op is Ops.SINK]
    written, from_outside, slots = set[UOp](), set[UOp](), dict[UOp, tuple[int, ...]]()
    for call in calls:
        arguments, outputs = realize.get_call_arg_uops(call), written_slots(call.src[0])
        ours = {at: each for at, each in enumerate(arguments) if at not in outputs and each.base not in written}
        from_outside.update(ours.values())
        written.update(each.base for at, each in enumerate(arguments) if at in outputs)
        slots[call.src[0]] = tuple(ours)  # as in its last call: a first layer's input comes from outside too
    step_bytes = sum(each.max_numel() * each.dtype.itemsize for each in from_outside)
    counts = Counter(call.src[0] for call in calls)
    return {ast: (count, WeightBuffers(slots[ast], step_bytes)) for ast, count in counts.items()}


@functools.cache
def written_slots(ast: UOp) -> set[int]:
    targets = (node.src[0].buf_uop for node in ast.toposort() if node.op is Ops.STORE)
    return {each.arg.slot for each in targets if each.op is Ops.PARAM}


def _sightings(counts: _Counts, active: Flags, values: Mapping[str, int]) -> list[Sighting]:
    found = []
    for ast, (calls, weights) in counts.items():
        if described := _describe(ast):
            data, name, shape, variables, refusal = described
            used = {variable: values[variable] for variable in variables if variable in values}
            line = user_lines.of_kernel(codec.members_of(ast)[-1] if groups.is_group(ast) else ast)
            members = tuple(_members(ast, weights))
            found.append(Sighting(data, name, shape, active, calls, used, refusal, weights, *line, members=members))
    return found


def _members(group: UOp, weights: WeightBuffers) -> Iterator[MemberSighting]:
    for member, ast in zip(group.arg.members, codec.members_of(group)) if groups.is_group(group) else ():
        if described := _describe(ast):
            data, name, shape, variables, _ = described
            own = tuple(at for at, slot in enumerate(member.slots) if slot in weights.slots)
            yield MemberSighting(data, name, shape, tuple(variables), own, user_lines.of_kernel(ast).place)


@functools.cache
def _describe(ast: UOp) -> tuple[bytes, str, str, list[str], str] | None:
    if not codec.is_tunable(ast):
        return None
    try:
        data, refusal = codec.encode(ast).data, ""
    except FormatError as error:
        data, refusal = b"", str(error)
    return data, label.label(ast), label.shape(ast), [variable.expr for variable in ast.variables()], refusal
