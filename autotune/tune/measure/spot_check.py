"""The short output check of a binary that no worker has verified. It lives in a child of the user's program.

It has a worker's cases and tolerances. Every fill is tried, and then needles for as long as time allows.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from autotune.compiler.device import launch
from autotune.compiler.kernel import codec
from autotune.model.candidate import DEFAULT, Candidate, Recipe
from autotune.model.kernel import Flags, Kernel
from autotune.model.program import DeviceInfo, KernelInstance, Program
from autotune.settings import THREADS_VARIABLE
from autotune.tune.measure.cases import Case, Fill
from autotune.tune.measure.check import Check
from autotune.tune.measure.runner import Runner
from autotune.tune.measure.sandbox import Sandbox, run_limit

_FIRST_CALL_S, _IDLE_S = 120, 10  # after so long without a call it ends, and frees its memory
_NEEDLES_UNTIL_S = 0.2  # of processor time, from the start of a kernel's check
_MOST_SLOWDOWN = 8  # one step of the check may take as long as this many runs at their limit
_THREADS = 2  # whatever the program uses. A kernel with tasks is also tried on other numbers
_FAULTS = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP
_FIRST = Case(Fill.SIGNED)


class _InThisProcess(Sandbox):
    """This process is the disposable one, so it needs no child of its own."""

    def __init__(self, device: str) -> None:
        self.runner = Runner()
        self._opened, self.overhead_s = self.runner.open(device), 0.0

    def open(self) -> DeviceInfo:
        return self._opened

    def _call(self, method: str, instance: KernelInstance, *args: object, timeout: float) -> Any:
        return getattr(self.runner, method)(instance, *args)


class SpotCheck:
    """For each kernel, call `open` and `why_wrong`.

    A program that faults ends this process by that signal, and one that does not end by SIGVTALRM. Nothing else does.
    """

    def __init__(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the program may have blocked or ignored any signal
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, lambda *_: sys.exit())
        signal.alarm(_FIRST_CALL_S)
        os.environ[THREADS_VARIABLE] = str(_THREADS)
        self._sandbox: _InThisProcess | None = None

    def open(self, device: str) -> None:
        signal.alarm(0)
        self._sandbox = self._sandbox or _InThisProcess(device)

    def why_wrong(self, kernel: Kernel, flags: Flags, payload: bytes, candidate: Candidate) -> str:
        """It is "" if the program is right. `payload` is the pickled program, from our parent process."""
        assert self._sandbox is not None
        try:
            with _not_to_blame():
                variables = codec.decode(kernel, self._sandbox.open().name).variables()
                bindings = tuple((each.expr, launch.middle_value(each)) for each in variables)
                self._instance = KernelInstance(kernel, flags, bindings)
                self._default = self._lowerer.lower_as_served(self._instance, DEFAULT)
                self._start = time.process_time()
                self._default_s = self._sandbox.runner.remember(self._instance, self._default, _FIRST) or 0.0
            return next(filter(None, self._faults(_program(payload, candidate.recipe))), "")
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.alarm(_IDLE_S)

    def _faults(self, program: Program) -> Iterator[str]:
        assert self._sandbox is not None
        runner, instance, default = self._sandbox.runner, self._instance, self._default
        check = Check(self._sandbox, instance, self._lowered, self._default_s)

        def compare(case: Case) -> str:
            self._allow(runs=_MOST_SLOWDOWN * (case.size == "most") + 1)
            if runner.error(instance, program, default, case) <= 1:
                return ""
            self._allow(runs=_MOST_SLOWDOWN)
            return check.why_wrong_on(program, case)

        yield compare(_FIRST)
        self._allow(runs=_MOST_SLOWDOWN)
        # Choosing takes many runs, so the faster program makes them. It has just been right once.
        if not (cases := runner.cases(instance, program) or runner.cases(instance, default)):
            yield "no input changes its output, so it cannot be checked"
        for case in sorted(cases, key=lambda each: each.needles is not None):
            if not case.needles or time.process_time() < self._start + _NEEDLES_UNTIL_S:
                yield compare(case)
        self._allow(runs=1)
        if not runner.keeps_nans(instance, program, default):
            yield "it loses NaNs that the default keeps"
        if not runner.keeps_its_inputs(instance, program):
            yield "it writes to an input"
        self._allow(runs=_MOST_SLOWDOWN)
        yield runner.fault_in_rounding(instance, program, default)
        if program.has_tasks:
            self._allow(runs=_MOST_SLOWDOWN)
            yield runner.fault_in_tasks(instance, program)

    def _allow(self, runs: int) -> None:
        """Limit the next step's processor time, which unlike the clock's does not depend on the machine's load."""
        signal.setitimer(signal.ITIMER_VIRTUAL, runs * run_limit(self._default_s))

    def _lowered(self, candidate: Candidate) -> Program:
        return self._default if candidate.opts is None else self._lowerer.lower_as_served(self._instance, candidate)

    @functools.cached_property
    def _lowerer(self) -> Any:
        """For the kernel with no opts, which is needed only where the other two differ."""
        from autotune.compiler.codegen.lowering import Lowerer

        assert self._sandbox is not None
        (lowerer := Lowerer()).use(self._sandbox.open().name, self._sandbox.open().renderer)
        return lowerer


def _program(payload: bytes, recipe: Recipe | None = None) -> Program:
    return Program((), str(hash(payload)), "", 0.0, "", payload, recipe=recipe)


@contextlib.contextmanager
def _not_to_blame() -> Iterator[None]:
    """Meanwhile a fault ends the process with an exit status, in place of a signal."""
    libc = ctypes.CDLL(None)
    libc.signal.argtypes, libc.signal.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p
    before = [libc.signal(number, ctypes.cast(libc._exit, ctypes.c_void_p)) for number in _FAULTS]
    try:
        yield
    finally:
        for number, handler in zip(_FAULTS, before):
            libc.signal(number, handler)
