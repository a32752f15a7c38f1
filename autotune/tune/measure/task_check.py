"""The output check's part for a kernel with tasks: it must give the same bits on any number of threads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from autotune.compiler.codegen.pool_slot import OWN_SCRATCH_BYTES
from autotune.compiler.device.thread_pool import POOL, Run
from autotune.model.program import Program
from autotune.tune.measure.cases import SIGNED, Case, Fill
from autotune.tune.measure.loaded import POISON, LoadedKernel

_MANY = 64  # threads. A kernel cuts its tasks finer for more of them
_MOST_RUNS = 512  # of tasks, that a phase is cut into
_BRIEFLY_WATCHED_BYTES = 1 << 19
_DIFFERS = "its output on several threads differs from that on one"


def why_wrong(kernel: LoadedKernel, program: Program, cores: int) -> str:
    """The rest of the check has found its output right on one thread."""
    for case in (Case(Fill.SIGNED, size=size) for size in (("usual", "most") if kernel.buffers.bounds else ("usual",))):
        with on_threads(1):
            kernel.launch(program, case)
        alone = fingerprint(kernel, program)
        for threads in (cores, cores + 1, 2 * cores + 3):
            with on_threads(threads):
                kernel.launch(program, case)
            if fingerprint(kernel, program) != alone:
                return f"{_DIFFERS}: on {threads}"
        for deal in (_by_turns, _at_random):
            if fault := _InHalves(kernel, program, deal).why_wrong(case, alone):
                return fault
    return ""


def why_wrong_in_halves(kernel: LoadedKernel, program: Program, alone: list[int]) -> str:
    """A brief form, in one run. `alone` is the fingerprint of its output on one thread, for the signed fill."""
    return _InHalves(kernel, program, _by_turns, _BRIEFLY_WATCHED_BYTES).why_wrong(SIGNED, alone)


def fingerprint(kernel: LoadedKernel, program: Program) -> list[int]:
    return [zlib.crc32(each) for each in kernel.buffers.memory(program)[0]]


@contextlib.contextmanager
def on_threads(threads: int) -> Iterator[None]:
    before = POOL.interface.threads
    POOL.use(threads)
    try:
        yield
    finally:
        POOL.use(before)


@contextlib.contextmanager
def one_by_one(threads: int) -> Iterator[None]:
    """Meanwhile kernels cut their tasks as for this many threads, and this thread does them all."""

    def run(_pool: int, phase: Callable[..., None], job: int, tasks: int, _own: int) -> None:
        _do(phase, job, _runs(tasks, 2 * threads))

    with _in_place_of_the_pool(run, threads):
        yield


@contextlib.contextmanager
def _in_place_of_the_pool(run: Callable[..., None], threads: int) -> Iterator[None]:
    real, ours = bytes(POOL.interface), Run(run)
    POOL.interface.run, POOL.interface.threads = ours, threads
    try:
        yield
    finally:
        ctypes.memmove(ctypes.addressof(POOL.interface), real, len(real))


def _runs(tasks: int, most: int) -> np.ndarray:
    """The first and the end of each."""
    edges = np.linspace(0, tasks, min(tasks, most) + 1).astype(int)
    return np.stack([edges[:-1], edges[1:]], 1)


def _do(phase: Callable[..., None], job: int, runs: np.ndarray) -> None:
    """Last first, and on scratch that holds nothing, so that no task can lean on the one before it."""
    (own := _own_scratch()).fill(POISON)
    aligned = -(-own.ctypes.data // 64) * 64
    for first, end in runs[::-1].tolist():
        phase(job, first, end, aligned)


@functools.cache
def _own_scratch() -> np.ndarray:
    return np.empty(OWN_SCRATCH_BYTES + 64, np.uint8)


def _by_turns(count: int) -> np.ndarray:
    return np.arange(count) % 2 == 0


def _at_random(count: int) -> np.ndarray:
    return np.random.default_rng(count).permutation(count) < count // 2


class _InHalves:
    """Runs each half of a phase's tasks from the same start, and sees whether both change one byte.

    Real threads would seldom meet in one place at one time.
    """

    def __init__(
        self, kernel: LoadedKernel, program: Program, deal: Callable[[int], np.ndarray], watched: int = sys.maxsize
    ) -> None:
        """It watches this many bytes at each end of a buffer."""

        def ends(memory: memoryview) -> list[np.ndarray]:
            whole = np.frombuffer(memory, np.uint8)
            return [whole] if len(whole) <= 2 * watched else [whole[:watched], whole[-watched:]]

        self._outputs, self._scratch = (
            [end for each in views for end in ends(each)] for views in kernel.buffers.memory(program)
        )
        self._kernel, self._program, self._deal, self._fault = kernel, program, deal, ""

    def why_wrong(self, case: Case, alone: list[int]) -> str:
        with _in_place_of_the_pool(self._run, _MANY):
            self._kernel.launch(self._program, case)
        return self._fault or ("" if fingerprint(self._kernel, self._program) == alone else f"{_DIFFERS}: on {_MANY}")

    def _run(self, _pool: int, phase: Callable[..., None], job: int, tasks: int, _own: int) -> None:
        is_first = self._deal(len(runs := _runs(tasks, _MOST_RUNS)))
        memory = [*self._outputs, *self._scratch]
        before = [each.copy() for each in memory]
        _do(phase, job, runs[is_first])
        after_first = [each.copy() for each in memory]
        for each, start in zip(memory, before):
            each[:] = start
        _do(phase, job, runs[~is_first])
        for at, (each, start, first) in enumerate(zip(memory, before, after_first)):
            by_the_first = first != start
            if (by_the_first & (each != start)).any():
                self._fault = f"two of its tasks write the same {'output' if at < len(self._outputs) else 'scratch'}"
            np.copyto(each, first, where=by_the_first)
