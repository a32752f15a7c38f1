"""The brief output check of a binary that no worker has verified. It lives in a child of the user's program."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import signal
import sys
from collections.abc import Iterator

from autotune import settings
from autotune.compiler.device import launch
from autotune.compiler.kernel import codec
from autotune.model.candidate import Candidate
from autotune.model.kernel import Flags, Kernel
from autotune.model.program import KernelInstance, Program
from autotune.system.cores import usable_cores
from autotune.tune.measure.examination import Examination
from autotune.tune.measure.loaded import LoadedKernel

_FIRST_CALL_S, _IDLE_S = 120, 10  # after so long without a call it ends, and frees its memory
# Of processor time, which unlike the clock's does not depend on the machine's load.
_LEAST_LIMIT_S, _LIMIT_S_AN_ITERATION, _MOST_LIMIT_S = 10.0, 2e-7, 3600.0
_FAULTS = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP


class SpotCheck:
    """For each kernel, call `open` and `why_wrong`.

    A program that faults ends this process by that signal, and one that does not end by SIGVTALRM. Nothing else does.
    """

    def __init__(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the program may have blocked or ignored any signal
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, lambda *_: sys.exit())
        signal.alarm(_FIRST_CALL_S)
        self._threads = max(2, settings.threads() or usable_cores())  # that tasks are cut for
        os.environ[settings.THREADS_VARIABLE] = "1"
        self._device = ""

    def open(self, device: str) -> None:
        signal.alarm(0)
        if not self._device:
            self._device = launch.open_for_launches(device)
            gc.freeze()

    def why_wrong(self, kernel: Kernel, flags: Flags, payload: bytes, candidate: Candidate) -> str:
        """It is "" if the program is right. `payload` is the pickled program, from our parent process."""
        try:
            return self._examine(kernel, flags, Program((), "candidate", "", 0.0, "", payload, recipe=candidate.recipe))
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            launch.release_memory(self._device)
            signal.alarm(_IDLE_S)

    def _examine(self, kernel: Kernel, flags: Flags, program: Program) -> str:
        with _not_to_blame():
            variables = codec.decode(kernel, self._device).variables()
            instance = KernelInstance(
                kernel, flags, tuple((each.expr, launch.middle_value(each)) for each in variables)
            )
            loaded = LoadedKernel(launch.KernelBuffers(self._device, instance, is_timed=False))
            limit_s = _LEAST_LIMIT_S + _LIMIT_S_AN_ITERATION * loaded.buffers.operands.iterations()
        signal.setitimer(signal.ITIMER_VIRTUAL, min(limit_s, _MOST_LIMIT_S))
        default = functools.cache(lambda: self._default(instance))
        return Examination(loaded, program, default, self._threads).why_wrong("brief")

    def _default(self, instance: KernelInstance) -> Program:
        with _not_to_blame():
            return Program((), "default", "", 0.0, "", launch.default_payload(self._device, instance))


@contextlib.contextmanager
def _not_to_blame() -> Iterator[None]:
    """Meanwhile no time is counted, and a fault ends the process with an exit status, in place of a signal."""
    libc = ctypes.CDLL(None)
    libc.signal.argtypes, libc.signal.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p
    before = [libc.signal(number, ctypes.cast(libc._exit, ctypes.c_void_p)) for number in _FAULTS]
    left_s = signal.setitimer(signal.ITIMER_VIRTUAL, 0)[0]
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, left_s)
        for number, handler in zip(_FAULTS, before):
            libc.signal(number, handler)
