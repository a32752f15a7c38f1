"""The output check's part for a kernel with tasks: it must give the same bits on any number of threads."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator

import numpy as np

from autotune.compiler.codegen.pool_slot import OWN_SCRATCH_BYTES
from autotune.compiler.device.thread_pool import POOL, Run
from autotune.model.program import Program
from autotune.tune.measure.cases import Case, Fill
from autotune.tune.measure.loaded import LoadedKernel

_MANY = 64  # threads. A kernel cuts its tasks finer for more of them
_MOST_RUNS = 512  # of tasks, that a phase is cut into
_POISON = 0xFB  # as a float, a large number that no kernel leaves behind


def why_wrong(kernel: LoadedKernel, program: Program, cores: int) -> str:
    """The rest of the check has compared its output on `cores` threads with the default's."""
    for case in (Case(Fill.SIGNED, size=size) for size in (("usual", "most") if kernel.buffers.bounds else ("usual",))):
        with on_threads(1):
            alone = _bits(kernel, program, case)
        for threads in (cores, cores + 1, 2 * cores + 3):
            with on_threads(threads):
                if _bits(kernel, program, case) != alone:
                    return f"its output on {threads} threads differs from that on one"
        # Real threads seldom meet in one place at one time, so each phase is also run in two halves.
        for deal in (_by_turns, _at_random):
            with _InHalves(kernel, program, deal).in_place_of_the_pool() as halves:
                together = _bits(kernel, program, case)
            if halves.fault or together != alone:
                return halves.fault or f"its output for {_MANY} threads differs from that on one"
    return ""


@contextlib.contextmanager
def on_threads(threads: int) -> Iterator[None]:
    before = POOL.interface.threads
    POOL.use(threads)
    try:
        yield
    finally:
        POOL.use(before)


def _bits(kernel: LoadedKernel, program: Program, case: Case) -> list[bytes]:
    """What an earlier run left in scratch would hide a task that is dropped."""
    outputs, scratch = kernel.buffers.memory(program)
    for each in scratch:
        np.frombuffer(each, np.uint8).fill(_POISON)
    kernel.put(case)
    kernel.buffers.launch(program, kernel.values(case.size))
    return [bytes(each) for each in outputs]


def _by_turns(count: int) -> np.ndarray:
    return np.arange(count) % 2 == 0


def _at_random(count: int) -> np.ndarray:
    return np.random.default_rng(count).permutation(count) < count // 2


class _InHalves:
    """Runs each half of a phase's tasks from the same start, and sees whether both change one byte."""

    def __init__(self, kernel: LoadedKernel, program: Program, deal: Callable[[int], np.ndarray]) -> None:
        self._outputs, self._scratch = (
            [np.frombuffer(each, np.uint8) for each in views] for views in kernel.buffers.memory(program)
        )
        self._deal, self._own, self.fault = deal, np.empty(OWN_SCRATCH_BYTES + 64, np.uint8), ""

    @contextlib.contextmanager
    def in_place_of_the_pool(self) -> Iterator[_InHalves]:
        real, ours = bytes(POOL.interface), Run(self._run)
        POOL.interface.run, POOL.interface.threads = ours, _MANY
        try:
            yield self
        finally:
            ctypes.memmove(ctypes.addressof(POOL.interface), real, len(real))

    def _run(self, _pool: int, phase: Callable[..., None], job: int, tasks: int, _own: int) -> None:
        edges = np.linspace(0, tasks, min(tasks, _MOST_RUNS) + 1).astype(int)
        runs, is_first = np.stack([edges[:-1], edges[1:]], 1), self._deal(len(edges) - 1)
        memory = [*self._outputs, *self._scratch]
        before = [each.copy() for each in memory]
        self._do(phase, job, runs[is_first])
        after_first = [each.copy() for each in memory]
        for each, start in zip(memory, before):
            each[:] = start
        self._do(phase, job, runs[~is_first])
        for at, (each, start, first) in enumerate(zip(memory, before, after_first)):
            by_the_first = first != start
            if (by_the_first & (each != start)).any():
                self.fault = f"two of its tasks write the same {'output' if at < len(self._outputs) else 'scratch'}"
            np.copyto(each, first, where=by_the_first)

    def _do(self, phase: Callable[..., None], job: int, runs: np.ndarray) -> None:
        """Last first, and on scratch that holds nothing, so that no task can lean on the one before it."""
        self._own.fill(_POISON)
        aligned = -(-self._own.ctypes.data // 64) * 64
        for first, end in runs[::-1].tolist():
            phase(job, first, end, aligned)
