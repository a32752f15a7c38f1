"""Attach the hook to a running program: count what each step executes, and take up new programs between steps."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tinygrad.engine import jit, realize
from tinygrad.uop.ops import UOp

from autotune.compiler import capture
from autotune.compiler.choices import Choice, KnownKernel
from autotune.compiler.hook import Hook
from autotune.compiler.offers import RecordSource
from autotune.errors import one_line

_REPORT_EVERY_S = 1.0


@dataclass
class _Jit:
    """What a captured TinyJit runs. It keeps its choices when their kernels get new ones, until it is rebuilt."""

    calls: Counter[tuple[KnownKernel, Choice]]
    uncompiled: UOp | None  # its calls as the hook got them, if it may be rebuilt
    generation: int


class Steps:
    def __init__(self, source: RecordSource, nearby: bool, live: bool) -> None:
        self._hook, self._source = Hook(source, nearby), source
        self._unreported: dict[Choice, KnownKernel] = {}
        self._next_report, self._pid = time.monotonic() + _REPORT_EVERY_S, os.getpid()
        self._jits: weakref.WeakKeyDictionary[UOp, _Jit] = weakref.WeakKeyDictionary()
        self._lowering: list[_Jit] | None = None  # set while a JIT is being compiled
        self._generation = 0  # goes up whenever kernels get new programs
        self._undo, self._updates = contextlib.ExitStack(), None
        if live:
            from autotune.compiler.live import Updates

            self._updates = self._undo.enter_context(contextlib.closing(Updates(self._hook)))
        self._jit_lower, replay = jit.jit_lower, jit.CapturedJit.__call__

        def call(captured: Any, input_uops: list[UOp], var_vals: dict[str, int]) -> Any:
            self._before_replay(captured, input_uops)
            return replay(captured, input_uops, var_vals)

        capture.patch(self._undo, realize, "lower_and_compile", self._compile)
        capture.patch(self._undo, jit, "jit_lower", self._lower)
        capture.patch(self._undo, jit.CapturedJit, "__call__", call)

    def close(self) -> None:
        self._undo.close()
        self.report(wait=True)

    def report(self, wait: bool) -> None:
        self._notice_a_fork()
        unreported, self._unreported = self._unreported, {}
        self._next_report = time.monotonic() + _REPORT_EVERY_S
        # A kernel's last row gives its state, so the choice that it has now comes last.
        in_order = sorted(unreported.items(), key=lambda pair: pair[0] is pair[1].choice)
        if runs := [known.take_runs(choice) for choice, known in in_order]:
            self._source.report(runs, wait)

    def _compile(self, linear: UOp) -> UOp:
        if self._lowering is None:
            self._between_steps()
        compiled, kernels, changed = self._hook.compile(linear)
        calls = Counter((known, known.choice) for known in kernels)
        if self._lowering is None:
            self._count(calls)
        elif calls:
            self._lowering.append(_Jit(calls, linear if self._updates else None, self._generation))
        if changed:
            self._unreported.update((known.choice, known) for known in changed)
            self.report(wait=True)
        return compiled

    def _lower(self, *args: Any, lower: Any = None) -> UOp:
        self._lowering = found = list[_Jit]()
        try:
            lowered = (lower or self._jit_lower)(*args)
        finally:
            self._lowering = None
        if found:
            self._jits[lowered] = found[0]
        return lowered

    def _before_replay(self, captured: Any, inputs: Sequence[UOp]) -> None:
        self._between_steps()
        if (held := self._jits.get(captured._linear)) is None:
            return
        if held.generation != self._generation:
            held.generation = self._generation
            if any(choice is not known.choice for known, choice in held.calls):
                held = self._rebuild(captured, held, inputs)
        self._count(held.calls)

    def _rebuild(self, captured: Any, held: _Jit, inputs: Sequence[UOp]) -> _Jit:
        from autotune.compiler import live

        active = next(iter(held.calls))[0].target.flags
        try:
            lowered = self._lower(held.uncompiled, active, inputs, lower=live.lower_again)
        except Exception as error:
            self._source.failed(f"a TinyJit keeps its old programs, since the new ones failed ({one_line(error)})")
            return held
        live.swap(captured, lowered)
        return self._jits[lowered]

    def _between_steps(self) -> None:
        self._notice_a_fork()
        if self._updates and (changed := self._updates.take_up()):
            self._generation += 1
            self._unreported.update((known.choice, known) for known in changed)
        if time.monotonic() > self._next_report:
            self.report(wait=False)

    def _count(self, calls: Counter[tuple[KnownKernel, Choice]]) -> None:
        for (known, choice), count in calls.items():
            choice.calls += count
            self._unreported[choice] = known

    def _notice_a_fork(self) -> None:
        """The parent reports what ran before the fork."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            for choice in self._unreported:
                choice.calls = 0
