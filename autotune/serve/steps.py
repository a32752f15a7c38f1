"""Attach the hook to a running program: count what each step executes, and take up new programs between steps."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from tinygrad.engine import jit, realize
from tinygrad.helpers import getenv
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import alignment
from autotune.compiler.kernel import capture
from autotune.compiler.runtime import native_replay
from autotune.serve.choices import Choice
from autotune.serve.hook import Hook
from autotune.serve.known_kernel import KnownKernel
from autotune.serve.offers import RecordSource
from autotune.errors import AutotuneError, one_line

_REPORT_EVERY_S = 1.0


@dataclass
class _Jit:
    """What a captured TinyJit runs. It keeps these choices until it is rebuilt, even if its kernels get new ones."""

    calls: Counter[tuple[KnownKernel, Choice]]
    uncompiled: UOp  # its calls as the hook got them
    generation: int
    needs_aligned_inputs: bool
    replay: native_replay.Replay | None = None
    # For each way in which its inputs have been misaligned, the JIT to run. None if it can run as it is.
    stand_ins: dict[tuple[tuple[int, int], ...], Any] = field(default_factory=dict)


class _ThisThread(threading.local):
    lowering: list[_Jit] | None = None  # set while a JIT is being compiled
    misaligned_inputs: Mapping[int, int] = MappingProxyType({})


class Steps:
    def __init__(self, source: RecordSource, nearby: bool, live: bool, exact: bool) -> None:
        self._hook, self._source = Hook(source, nearby, live, exact), source
        self._unreported: dict[Choice, KnownKernel] = {}
        self._counting = threading.Lock()  # guards `_unreported`, and each choice's count
        self._next_report, self._pid = time.monotonic() + _REPORT_EVERY_S, os.getpid()
        self._jits: weakref.WeakKeyDictionary[UOp, _Jit] = weakref.WeakKeyDictionary()
        self._here, self._first_thread = _ThisThread(), 0
        self._generation = 0  # goes up whenever kernels get new programs
        self._undo, self._updates = contextlib.ExitStack(), None
        self._undo.callback(self._hook.first_use.close)
        if live:
            from autotune.serve.live import Updates

            self._updates = self._undo.enter_context(contextlib.closing(Updates(self._hook)))
        self._jit_lower, self._run_linear, replay = jit.jit_lower, jit.run_linear, jit.CapturedJit.__call__

        def call(captured: Any, input_uops: list[UOp], var_vals: dict[str, int]) -> Any:
            return replay(self._before_replay(captured, input_uops), input_uops, var_vals)

        capture.patch(self._undo, realize, "lower_and_compile", self._compile)
        capture.patch(self._undo, jit, "run_linear", self._run)
        capture.patch(self._undo, jit, "jit_lower", self._lower)
        capture.patch(self._undo, jit.CapturedJit, "__call__", call)

    def close(self) -> None:
        self._undo.close()
        self.report(wait=True)

    def ask_again(self) -> None:
        """There are new records, which may serve the kernels that have missed."""
        self._hook.ask_again()

    def report(self, wait: bool) -> None:
        self._notice_a_fork()
        with self._counting:
            unreported, self._unreported = self._unreported, {}
            self._next_report = time.monotonic() + _REPORT_EVERY_S
            # A kernel's state is read from the last of its runs, so its current choice must come last.
            in_order = sorted(unreported.items(), key=lambda pair: pair[0] is pair[1].choice)
            runs = [known.take_runs(choice) for choice, known in in_order]
        if runs:
            self._source.report(runs, wait)

    def _compile(self, linear: UOp) -> UOp:
        if (lowering := self._here.lowering) is None:
            self._between_steps()
        compiled, kernels, changed = self._hook.compile(linear, self._here.misaligned_inputs)
        calls = Counter((known, known.choice) for known in kernels)
        if lowering is None:
            self._count(calls)
        elif calls:
            needs_alignment = any(known.choice.offer and alignment.matters_on(known.device) for known in kernels)
            lowering.append(_Jit(calls, linear, self._generation, needs_alignment))
        if changed:
            self._count({(known, known.choice): 0 for known in changed})
            self.report(wait=True)
        return compiled

    def _lower(self, *args: Any, lower: Any = None) -> UOp:
        self._here.lowering = found = list[_Jit]()
        try:
            lowered = (lower or self._jit_lower)(*args)
        finally:
            self._here.lowering = None
        if found:
            self._jits[lowered] = found[0]
            if any(choice.offer for _, choice in found[0].calls):
                with contextlib.suppress(Exception):  # tinygrad can always launch them itself
                    found[0].replay = (
                        replay if (replay := native_replay.Replay(lowered, self._run_linear)).is_native else None
                    )
        return lowered

    def _run(self, linear: UOp, *args: Any, **options: Any) -> None:
        held = self._jits.get(linear) if options.get("jit") else None
        if held and held.replay and native_replay.is_unwatched():
            held.replay(args[0], options["input_uops"])
        else:
            self._run_linear(linear, *args, **options)

    def _before_replay(self, captured: Any, inputs: Sequence[UOp]) -> Any:
        """Returns the JIT to run, which is nearly always the one that is given."""
        self._between_steps()
        if (held := self._jits.get(captured._linear)) is None:
            return captured
        if held.generation != self._generation:
            held.generation = self._generation
            if any(choice is not known.choice for known, choice in held.calls):
                held = self._rebuild(captured, held, inputs)
        if held.needs_aligned_inputs and (misaligned := alignment.misaligned_inputs(inputs)):
            captured = self._stand_in(captured, held, inputs, misaligned)
            held = self._jits[captured._linear]
        self._count(held.calls)
        return captured

    def _rebuild(self, captured: Any, held: _Jit, inputs: Sequence[UOp]) -> _Jit:
        from autotune.serve import live

        try:
            if getenv("HCQ2"):
                raise AutotuneError("with HCQ2, a step would have to wait for the compiler")
            lowered = self._lower_again(held, inputs)
        except Exception as error:
            self._source.failed(f"a TinyJit keeps its old programs, since the new ones failed ({one_line(error)})")
            return held
        live.swap(captured, lowered)
        return self._jits[lowered]

    def _stand_in(self, captured: Any, held: _Jit, inputs: Sequence[UOp], misaligned: Mapping[int, int]) -> Any:
        """The same JIT, with the default in each call that takes a misaligned input."""
        if (key := tuple(misaligned.items())) not in held.stand_ins:
            self._here.misaligned_inputs = misaligned
            try:
                lowered = self._lower_again(held, inputs)
            finally:
                del self._here.misaligned_inputs
            self._jits[captured._linear] = held  # the two are one object if no call has changed
            held.stand_ins[key] = None if lowered is captured._linear else replace(captured, _linear=lowered)
        return held.stand_ins[key] or captured

    def _lower_again(self, held: _Jit, inputs: Sequence[UOp]) -> UOp:
        from autotune.serve import live

        return self._lower(held.uncompiled, next(iter(held.calls))[0].target.flags, inputs, lower=live.lower_again)

    def _between_steps(self) -> None:
        self._notice_a_fork()
        self._first_thread = self._first_thread or threading.get_ident()
        if threading.get_ident() != self._first_thread:
            # While tinygrad compiles, no thread may use a device. So a threaded program must not recompile its misses.
            self._hook.misses_expire = False
        if self._updates and (changed := self._updates.take_up()):
            self._generation += 1
            self._count({(known, known.choice): 0 for known in changed})
        if time.monotonic() > self._next_report:
            self.report(wait=False)

    def _count(self, calls: Mapping[tuple[KnownKernel, Choice], int]) -> None:
        with self._counting:
            for (known, choice), count in calls.items():
                choice.calls += count
                self._unreported[choice] = known

    def _notice_a_fork(self) -> None:
        """In a new fork, drop the inherited counts. The parent reports what ran before the fork."""
        if self._pid != os.getpid():
            self._pid, self._counting = os.getpid(), threading.Lock()  # another thread may have held the old one
            for choice in self._unreported:
                choice.calls = 0
