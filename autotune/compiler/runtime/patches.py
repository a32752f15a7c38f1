"""Send tinygrad's compiles to a server, tell it of each step, and keep captured TinyJits up to date."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Protocol

from tinygrad import schedule
from tinygrad.engine import jit, realize
from tinygrad.helpers import JIT, JIT_BATCH_SIZE, VALIDATE_WITH_CPU, getenv
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import alignment, unguarded
from autotune.compiler.kernel import capture, flags, grouping
from autotune.compiler.runtime import native_replay
from autotune.errors import AutotuneError, one_line
from autotune.model.kernel import Flags


class Served(Protocol):
    """What one compiled schedule runs. A TinyJit keeps it until it is rebuilt, even if its kernels get new programs."""

    flags: Flags
    devices: set[str]  # on which it runs anything but tinygrad's own choice

    def is_stale(self) -> bool: ...

    def count_a_run(self) -> None: ...


class Server(Protocol):
    def compile(self, schedule: UOp, misaligned_inputs: Mapping[int, int], runs_now: bool) -> tuple[UOp, Served | None]:
        """There is nothing `Served` if none of its kernels can be tuned."""

    def between_steps(self) -> None: ...

    def failed(self, problem: str) -> None: ...

    def say(self, news: str) -> None: ...


@dataclass
class _Jit:
    served: Served
    uncompiled: UOp  # its calls as the server got them
    needs_aligned_inputs: bool
    replay: native_replay.Replay | None = None
    # For each way in which its inputs have been misaligned, the JIT to run. None if it can run as it is.
    stand_ins: dict[tuple[tuple[int, int], ...], Any] = field(default_factory=dict)


class _ThisThread(threading.local):
    lowering: list[_Jit] | None = None  # set while a JIT is being compiled
    misaligned_inputs: Mapping[int, int] = MappingProxyType({})


class Patches:
    """They hold until `undo` is closed."""

    def __init__(self, server: Server, undo: contextlib.ExitStack) -> None:
        self._server, self._here = server, _ThisThread()
        self._jits: weakref.WeakKeyDictionary[UOp, _Jit] = weakref.WeakKeyDictionary()
        self._jit_lower, self._run_linear, replay = jit.jit_lower, jit.run_linear, jit.CapturedJit.__call__

        def call(captured: Any, input_uops: list[UOp], var_vals: dict[str, int]) -> Any:
            return replay(self._before_replay(captured, input_uops), input_uops, var_vals)

        for module in (schedule, jit):
            capture.patch(
                undo, module, "memory_plan_rewrite", functools.partial(self._plan, module.memory_plan_rewrite)
            )
        capture.patch(undo, realize, "lower_and_compile", self._compile)
        capture.patch(undo, jit, "run_linear", self._run)
        capture.patch(undo, jit, "jit_lower", self._lower)
        capture.patch(undo, jit.CapturedJit, "__call__", call)
        reduce = jit.CapturedJit.__reduce__
        capture.patch(undo, jit.CapturedJit, "__reduce__", lambda captured: reduce(self._to_save(captured)))

    def _plan(self, plan: Callable[..., UOp], linear: UOp, held: set[UOp]) -> UOp:
        """Groups are made first, so that their intermediates get no memory."""
        try:
            if not VALIDATE_WITH_CPU:  # which would compile each call's AST as it is
                linear = grouping.merged(linear, held, _runs_groups)
        except Exception as error:
            self._server.failed(f"looking for groups failed ({one_line(error)}); the kernels run one by one")
        return plan(linear, held)

    def _compile(self, linear: UOp) -> UOp:
        if (lowering := self._here.lowering) is None:
            self._server.between_steps()
        compiled, served = self._server.compile(linear, self._here.misaligned_inputs, runs_now=lowering is None)
        if served and lowering is not None:
            lowering.append(_Jit(served, linear, any(map(alignment.matters_on, served.devices))))
        return compiled

    def _lower(self, *args: Any, lower: Any = None) -> UOp:
        self._here.lowering = found = list[_Jit]()
        try:
            lowered = (lower or self._jit_lower)(*args)
        finally:
            self._here.lowering = None
        if found:
            self._jits[lowered] = found[0]
            if found[0].served.devices:
                with contextlib.suppress(Exception):  # tinygrad can always launch them itself
                    replay = native_replay.Replay(lowered, self._run_linear)
                    found[0].replay = replay if replay.is_native else None
        return lowered

    def _run(self, linear: UOp, *args: Any, **options: Any) -> None:
        held = self._jits.get(linear) if options.get("jit") else None
        if held and held.replay and native_replay.is_unwatched():
            held.replay(args[0], options["input_uops"])
        else:
            self._run_linear(linear, *args, **options)

    def _before_replay(self, captured: Any, inputs: Sequence[UOp]) -> Any:
        """Returns the JIT to run, which is nearly always the one that is given."""
        self._server.between_steps()
        if (held := self._jits.get(captured._linear)) is None:
            return captured
        if held.served.is_stale():
            held = self._rebuild(captured, held, inputs)
        if held.needs_aligned_inputs and (misaligned := alignment.misaligned_inputs(inputs)):
            captured = self._stand_in(captured, held, inputs, misaligned)
            held = self._jits[captured._linear]
        held.served.count_a_run()
        return captured

    def _rebuild(self, captured: Any, held: _Jit, inputs: Sequence[UOp]) -> _Jit:
        try:
            if getenv("HCQ2"):
                raise AutotuneError("with HCQ2, a step would have to wait for the compiler")
            lowered = self._lower(held, inputs, lower=_lower_again)
        except Exception as error:
            self._server.failed(f"a TinyJit keeps its old programs, since the new ones failed ({one_line(error)})")
            return held
        captured._linear = lowered
        for cached in ("linear", "_written_uops"):
            vars(captured).pop(cached, None)
        return self._jits[lowered]

    def _to_save(self, captured: Any) -> Any:
        """The JIT to pickle. Once it is loaded, nothing will notice a misaligned input."""
        if (held := self._jits.get(captured._linear)) is None or not held.needs_aligned_inputs:
            return captured
        with flags.applied(held.served.flags):
            slots = unguarded.inputs_needing_alignment(captured._linear.src, unguarded.with_defaults(held.uncompiled))
        if not slots:
            return captured
        self._server.say(f"left the tuned kernels on {len(slots)} inputs out of a saved JIT: they need aligned inputs")
        return self._stand_in(captured, held, None, dict.fromkeys(sorted(slots), 1))

    def _stand_in(self, captured: Any, held: _Jit, inputs: Sequence[UOp] | None, misaligned: Mapping[int, int]) -> Any:
        """The same JIT, with the default in each call that takes a misaligned input."""
        if (key := tuple(misaligned.items())) not in held.stand_ins:
            self._here.misaligned_inputs = misaligned
            try:
                lowered = self._lower(held, inputs, lower=_lower_again)
            finally:
                del self._here.misaligned_inputs
            self._jits[captured._linear] = held  # the two are one object if no call has changed
            held.stand_ins[key] = None if lowered is captured._linear else replace(captured, _linear=lowered)
        return held.stand_ins[key] or captured


def _runs_groups(device: str) -> bool:
    """Only a CPU that is compiled with clang has recipes for them."""
    return device.startswith("CPU") and not alignment.matters_on(device)


def _lower_again(held: _Jit, inputs: Sequence[UOp] | None) -> UOp:
    """Compile a JIT's calls again with each kernel's current program. Given inputs, make its graphs ready to run."""
    with flags.applied(held.served.flags):
        linear = jit.compile_linear(held.uncompiled, beam=0)
    if JIT < 2:
        linear = jit.graph_split_rewrite(linear, JIT_BATCH_SIZE.value)
    for call in linear.src:
        if inputs is not None and call.src[0].op is Ops.CUSTOM_FUNCTION and call.src[0].arg == "graph":
            realize.get_graph_runtime(call.src[0], tuple(inputs))
    return linear
