"""Where a strategy runs: in this thread, or beside a GPU in other processes, so that it never holds up measuring."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from autotune.system.child import Child, ChildError
from autotune.tune.measure.measurer import Measurer
from autotune.tune.search.batches import batch
from autotune.tune.search.problem import Problem, Prospect, Strategy

_MOST_PROCESSES, _LEAST_POOL = 8, 4
_LIMIT_S, _MEMORY_LIMIT = 60.0, 1 << 30


class Proposers:
    """Runs strategies. Each kernel always goes to the same process, which remembers the variants that it has scored."""

    def __init__(self, processes: int = 0) -> None:
        self._processes = [_Process() for _ in range(processes)]
        self._turns: dict[Hashable, int] = {}

    @classmethod
    def beside(cls, measurer: Measurer) -> Proposers:
        """Proposers for this device.

        One that runs on the host's cores gets no processes, which would disturb its timings.
        """
        has_cores_to_spare = not measurer.device.on_host_cores and measurer.pool.size >= _LEAST_POOL
        return cls(min(_MOST_PROCESSES, measurer.pool.size // 2) if has_cores_to_spare else 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.close()

    @property
    def in_background(self) -> bool:
        return bool(self._processes)

    def ask(self, strategy: Strategy, problem: Problem, count: int) -> Future[list[Prospect]]:
        if self._processes:
            turn = self._turns.setdefault(hash(problem.space.structure), len(self._turns))
            return self._processes[turn % len(self._processes)].ask(strategy, problem, count)
        answer: Future[list[Prospect]] = Future()
        try:
            answer.set_result(batch(strategy, problem, count))
        except Exception as error:
            answer.set_exception(error)
        return answer


class Service:
    """The inside of one process."""

    batch = staticmethod(batch)

    def __init__(self) -> None:
        import autotune.tune.search.guided  # noqa: F401 - before a search is waiting


class _Process:
    def __init__(self) -> None:
        self._thread, self._closed = ThreadPoolExecutor(1), False
        self._child = self._spawn()

    def ask(self, strategy: Strategy, problem: Problem, count: int) -> Future[list[Prospect]]:
        return self._thread.submit(self._answer, strategy, problem, count)

    def close(self) -> None:
        self._closed = True
        self._child.signal(signal.SIGKILL)
        self._thread.shutdown(cancel_futures=True)
        self._child.kill()

    def _answer(self, strategy: Strategy, problem: Problem, count: int) -> list[Prospect]:
        if self._child.connection.closed or self._child.peak_memory > _MEMORY_LIMIT:
            self._child.kill()
            self._child = self._spawn()
        with contextlib.suppress(ChildError):
            return self._child.call("batch", strategy, problem, count, timeout=_LIMIT_S)
        # Either the process died, and this stands in for it, or the strategy failed, and this raises the true error.
        return [] if self._closed else batch(strategy, problem, count)

    @staticmethod
    def _spawn() -> Child:
        return Child(Service, {"OPENBLAS_NUM_THREADS": "1"})
