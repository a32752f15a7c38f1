"""Processes that lower and compile candidates ahead of the device. None of them opens it."""

from __future__ import annotations

import contextlib
import signal
import time
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import Any, Literal

from autotune.compiler.program import DeviceInfo, Subject
from autotune.measure.child import Child, ChildError, Raised
from autotune.types import Opts

COMPILE_LIMIT_S = 20.0
DEFAULT_LIMIT_S = 120.0  # for what a search cannot do without
_MEMORY_LIMIT = 1 << 30
_MOST_RESULTS = 512


@dataclass(frozen=True)
class Task:
    method: Literal["lower", "anatomy", "text"]
    subject: Subject
    opts: Opts | None = None

    def __post_init__(self) -> None:
        if self.method == "lower":  # one program serves every value of its variables
            object.__setattr__(self, "subject", replace(self.subject, bindings=()))


@dataclass
class _Busy:
    task: Task
    deadline: float


class Pool:
    """Results are kept after a slice ends, so that no lowering is wasted when its kernel comes round again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._idle = [self._spawn() for _ in range(size)]
        self._busy: dict[Child, _Busy] = {}
        self._waiting: deque[Task] = deque()
        self._ahead: deque[Task] = deque(maxlen=16 * size)
        self._results: dict[Task, Any] = {}

    def use(self, device: DeviceInfo) -> None:
        self._device = device
        for child in self._idle:
            self._introduce(child)

    def close(self) -> None:
        for child in (*self._idle, *self._busy):
            child.kill()
        self._idle, self._busy = [], {}

    @property
    def idle(self) -> int:
        return len(self._idle)

    def has_room(self) -> bool:
        """Whether a process would have nothing to do when it next finishes."""
        self.poll()
        return not self._waiting

    def poll(self) -> None:
        """Take in what has finished, and start on what is waiting."""
        self._collect(0)

    def request(self, task: Task, urgent: bool = False) -> None:
        if task in self._results or any(busy.task == task for busy in self._busy.values()):
            return
        if task in self._waiting:
            if not urgent:
                return
            self._waiting.remove(task)
        (self._waiting.appendleft if urgent else self._waiting.append)(task)
        self._dispatch()

    def request_ahead(self, task: Task) -> None:
        self._ahead.append(task)
        self.request(task)

    def made_ahead(self, subject: Subject) -> list[Task]:
        return [task for task in dict.fromkeys(self._ahead) if task == Task("lower", subject, task.opts)]

    def withdraw(self, tasks: Collection[Task]) -> None:
        """Drop those of these tasks that have not started."""
        self._waiting = deque(task for task in self._waiting if task not in tasks)

    def forget_candidates(self) -> None:
        self._results = {task: result for task, result in self._results.items() if not task.opts}

    def forget_all(self) -> None:
        self.poll()
        self._results = {}

    def first_done(self, tasks: Collection[Task], timeout: float) -> Task | None:
        end = time.monotonic() + timeout
        self.poll()
        while not (done := next((task for task in tasks if task in self._results), None)):
            if (left := end - time.monotonic()) <= 0:
                break
            self._collect(min(left, 0.2))
        return done

    def result(self, task: Task) -> Any:
        """Wait for the task. Raises the ChildError that it ended with."""
        self.request(task, urgent=True)
        while task not in self._results:
            self._collect(0.2)
        result = self._results[task] = self._results.pop(task)
        if isinstance(result, ChildError):
            del self._results[task]
            raise result
        return result

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop compiling while a kernel is timed on the same cores."""
        children, start = [*self._idle, *self._busy] if self._device.on_host_cores else [], time.monotonic()
        for child in children:
            child.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for child in children:
                child.signal(signal.SIGCONT)
                if child in self._busy:
                    self._busy[child].deadline += time.monotonic() - start

    @staticmethod
    def _spawn() -> Child:
        # Every program is run and checked, which says more than tinygrad's own check of the graph and costs less.
        return Child("autotune.compiler.lowering:Lowerer", {"ALLOW_DEVICE_USAGE": "0", "SPEC": "0"})

    def _introduce(self, child: Child) -> None:
        child.notify("use", self._device.name, self._device.renderer)

    def _dispatch(self) -> None:
        while self._idle and self._waiting:
            child, task = self._idle.pop(), self._waiting.popleft()
            child.send(task.method, task.subject, *((task.opts,) if task.method == "lower" else ()))
            self._busy[child] = _Busy(task, time.monotonic() + (COMPILE_LIMIT_S if task.opts else DEFAULT_LIMIT_S))

    def _collect(self, timeout: float) -> None:
        answered = wait([child.connection for child in self._busy], timeout)
        for child, busy in list(self._busy.items()):
            if child.connection in answered or time.monotonic() > busy.deadline:
                del self._busy[child]
                try:
                    result = child.receive(0)
                except ChildError as error:
                    self._finish(child, busy.task, error, healthy=isinstance(error, Raised))
                else:
                    self._finish(child, busy.task, result, healthy=True)
        self._dispatch()

    def _finish(self, child: Child, task: Task, result: Any, healthy: bool) -> None:
        self._results[task] = result
        if len(self._results) > _MOST_RESULTS:
            del self._results[next(iter(self._results))]
        if not healthy or child.peak_memory > _MEMORY_LIMIT:
            child.kill()
            self._introduce(child := self._spawn())
        self._idle.insert(0, child)
