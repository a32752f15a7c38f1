"""Run a CPU program for a moment only, to learn how slow it is without waiting for it.

It runs in a fork, which a timer ends. CPU buffers stay shared after a fork, so the outputs show how far it got.
"""

from __future__ import annotations

import mmap
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from autotune.model.program import Program

if TYPE_CHECKING:
    from autotune.compiler.device.launch import KernelBuffers

_WATCHED = 1 << 16  # about how many of a run's stores are looked at
_UNWRITTEN = 0xA5
_PRIMES = 1, 3, 7, 17, 37, 67, 131, 257, 521, 1031, 2053, 4099, 8209, 16411  # steps that favour no row or column


class Glimpse(NamedTuple):
    seconds: float  # that it ran for. If it was cut short, this is CPU time, which a busy machine does not stretch
    is_whole: bool
    share: float = 1.0  # of its outputs that it had written


def take(buffers: KernelBuffers, program: Program, values: dict[str, int], most_s: float) -> Glimpse:
    """The program may have no tasks, since a fork has no threads."""
    outputs, scratch = buffers.memory(program)
    stores = buffers.stores(values)
    step = max(each for each in _PRIMES if each == 1 or each * _WATCHED <= stores)
    slots = [slot for slot in buffers.slots if slot.written]
    watched = [np.frombuffer(each, f"u{each.nbytes // slot.size}")[::step] for each, slot in zip(outputs, slots)]
    for each, slot in zip(watched, slots):
        if slot.index not in buffers.operands.read:
            each[:] = int.from_bytes(bytes([_UNWRITTEN]) * each.itemsize)
    before = [each.copy() for each in watched]
    seconds = _in_a_fork(buffers.launcher(program, values), [*outputs, *scratch, *buffers.input_memory()], most_s)
    if seconds is not None:
        return Glimpse(seconds, True)
    written = sum(int(np.count_nonzero(now != then)) for now, then in zip(watched, before))
    return Glimpse(most_s, False, min(1.0, written * step / max(1, stores)))


def _in_a_fork(run: Callable[[], float], memory: list[memoryview], most_s: float) -> float | None:
    """What `run` returned, or None if it used up this much CPU time first."""
    result = np.frombuffer(mmap.mmap(-1, 8), np.float64)
    if not (pid := os.fork()):
        try:
            for each in memory:  # a fork maps a shared page when it first touches it, which must not be timed
                np.frombuffer(each, np.uint8)[:: mmap.PAGESIZE].sum()
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_PROF, most_s)
            result[0] = run()
        finally:
            os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if result[0]:
        return float(result[0])
    if code != -signal.SIGPROF:
        raise RuntimeError(f"it died of {signal.Signals(-code).name}" if code < 0 else "it could not be launched")
    return None
