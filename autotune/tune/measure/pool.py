"""Processes that lower and compile candidates ahead of the device. None of them opens it."""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from autotune.model.candidate import BARE, DEFAULT, Candidate
from autotune.model.kernel import Kernel
from autotune.model.program import DeviceInfo, KernelInstance
from autotune.system.child import Child, ChildError, Raised
from autotune.tune.measure.deadline import Deadline

MOST_PROCESSES = 16  # unless the user asks for more
COMPILE_LIMIT_S = 20.0
DEFAULT_LIMIT_S = 120.0  # for what a search cannot do without
_MEMORY_LIMIT = 1 << 30
_MOST_RESULTS = 512
_TASKS_PER_PROCESS = 256  # tinygrad's caches keep a little of every kernel that it lowers, for ever


@dataclass(frozen=True)
class Task:
    """A call of one of the methods of compiler.codegen.lowering.Lowerer."""

    method: Literal[
        "lower", "lower_as_served", "structure", "seeds", "guess", "text", "smallest_kernel", "known_kernel"
    ]
    instance: KernelInstance = KernelInstance(Kernel(b""))  # noqa: RUF009 - it is frozen
    candidate: Candidate = DEFAULT

    def __post_init__(self) -> None:
        if self.method.startswith("lower"):  # one program serves every value of its variables
            object.__setattr__(self, "instance", KernelInstance(self.instance.kernel, self.instance.flags))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """A search looks its tasks up many times, and a candidate is slow to hash."""
        return hash((self.method, self.instance, self.candidate))

    @property
    def arguments(self) -> tuple[object, ...]:
        if self.method.startswith("lower"):
            return self.instance, self.candidate
        return (self.instance,) if self.method in ("structure", "seeds", "guess", "text") else ()


class Pool:
    """Processes that compile ahead of the device. Each has a thread that feeds it, so none waits for the worker.

    Results are kept after a slice ends, so that nothing is compiled twice when its kernel comes round again.
    """

    def __init__(self, size: int, environment: Mapping[str, str] | None = None) -> None:
        self.size, self._environment = size, environment or {}
        self.busy_s = 0.0  # summed over the processes, for the tasks that have ended
        self.deadline = Deadline()
        self._lock = threading.RLock()  # guards everything below
        self._has_work = threading.Condition(self._lock)  # the feeding threads wait on this
        self._has_news = threading.Condition(self._lock)  # and the worker on this
        self._is_woken = False
        self._waiting: OrderedDict[Task, None] = OrderedDict()
        self._running: set[Task] = set()
        self._results: dict[Task, Any] = {}
        self._children: set[Child] = set()
        self._device: DeviceInfo | None = None
        self._failure: OSError | None = None  # why a process could not be started
        self._closed = False
        self._paused_s, self._paused_since = 0.0, 0.0
        self._threads = [threading.Thread(target=self._keep_a_process, daemon=True) for _ in range(size)]
        for thread in self._threads:
            thread.start()

    def use(self, device: DeviceInfo) -> None:
        with self._changing():
            self._device = device

    def close(self) -> None:
        with self._changing():
            self._closed = True
            self._signal_all(signal.SIGKILL)
        for thread in self._threads:
            thread.join(10)

    @property
    def idle(self) -> int:
        return max(0, self.size - len(self._running) - len(self._waiting))

    def request(self, task: Task, urgent: bool = False) -> None:
        with self._lock:
            if task in self._results or task in self._running:
                return
            if task not in self._waiting:
                self._waiting[task] = None
                self._has_work.notify()
            if urgent:
                self._waiting.move_to_end(task, last=False)

    def withdraw(self, tasks: Collection[Task]) -> list[Task]:
        """Drop those of these tasks that have not started, and return them."""
        with self._lock:
            dropped = [task for task in self._waiting if task in tasks]
            for task in dropped:
                del self._waiting[task]
        return dropped

    def forget_candidates(self) -> None:
        with self._lock:
            self._results = {
                task: result for task, result in self._results.items() if task.candidate in (DEFAULT, BARE)
            }

    def forget(self, task: Task) -> None:
        with self._lock:
            self._results.pop(task, None)

    def forget_all(self) -> None:
        with self._lock:
            self._results = {}

    def first_done(self, tasks: Collection[Task], timeout: float) -> Task | None:
        """The first of these tasks that has a result. If none has, it waits until any task ends or `wake` is called."""
        with self._lock:
            if not any(task in self._results for task in tasks):
                for task in tasks:
                    self.request(task)  # its result may have been pushed out of the cache
                self._wait_for(lambda: self._is_woken, timeout)
            self._is_woken = False
            return next((task for task in tasks if task in self._results), None)

    def wake(self) -> None:
        """End the wait of `first_done`, or else that of its next call. Any thread may call it."""
        with self._lock:
            self._is_woken = True
            self._has_news.notify_all()

    def result(self, task: Task) -> Any:
        """Wait for the task. Raises the ChildError that it ended with."""
        with self._lock:
            while task not in self._results:
                self.deadline.enforce()
                self.request(task, urgent=True)
                self._wait_for(lambda: task in self._results, 0.2)
            result = self._results.pop(task)
            if isinstance(result, ChildError):
                raise result
            self._results[task] = result
        return result

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop compiling while a kernel is timed on the same cores."""
        if not (self._device and self._device.on_host_cores):
            yield
            return
        try:
            with self._lock:
                self._paused_since = time.monotonic()
                self._signal_all(signal.SIGSTOP)
            yield
        finally:
            with self._lock:
                self._paused_s, self._paused_since = time.monotonic() - self._clock(), 0.0
                self._signal_all(signal.SIGCONT)

    def _clock(self) -> float:
        """A clock that stands still while the pool is paused."""
        return (self._paused_since or time.monotonic()) - self._paused_s

    def _signal_all(self, number: int) -> None:
        for child in self._children:
            child.signal(number)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            self._has_work.notify_all()
            self.wake()

    def _wait_for(self, condition: Callable[[], bool], timeout: float) -> None:
        self._has_news.wait_for(lambda: self._failure or condition(), timeout)
        if self._failure:
            raise self._failure

    def _keep_a_process(self) -> None:
        # Every program is run and checked, which says more than tinygrad's own check of the graph and costs less.
        environment = {"ALLOW_DEVICE_USAGE": "0", "SPEC": "0", "OPENBLAS_NUM_THREADS": "1"}
        while not self._closed:
            try:
                child = Child(_new_lowerer, {**environment, **self._environment})
            except OSError as error:
                with self._changing():
                    self._failure = error
                return
            with self._lock:
                self._children.add(child)
                if self._paused_since:
                    child.signal(signal.SIGSTOP)
                self._has_work.wait_for(lambda: self._device or self._closed)
            if self._device:
                child.notify("use", self._device.name, self._device.renderer)
            for _ in range(_TASKS_PER_PROCESS):
                if not ((task := self._next_task()) and self._carry_out(task, child)):
                    break
            with self._lock:
                self._children.remove(child)
            child.kill()

    def _next_task(self) -> Task | None:
        with self._lock:
            self._has_work.wait_for(lambda: self._waiting or self._closed)
            if self._closed:
                return None
            self._running.add(task := self._waiting.popitem(last=False)[0])
        return task

    def _carry_out(self, task: Task, child: Child) -> bool:
        """Run one task, and return whether the process may be used again."""
        start, limit_s = self._clock(), DEFAULT_LIMIT_S if task.candidate in (DEFAULT, BARE) else COMPILE_LIMIT_S
        child.send(task.method, *task.arguments)
        while not child.connection.poll(0.2) and self._clock() < start + limit_s:
            pass
        try:
            result, healthy = child.receive(0), True
        except ChildError as error:
            result, healthy = error, isinstance(error, Raised)
        self._keep_result(task, result, self._clock() - start)
        return healthy and child.peak_memory <= _MEMORY_LIMIT

    def _keep_result(self, task: Task, result: object, took_s: float) -> None:
        with self._lock:
            self.busy_s += took_s
            self._running.remove(task)
            self._results[task] = result
            if len(self._results) > _MOST_RESULTS:
                del self._results[next(iter(self._results))]
            self.wake()


def _new_lowerer() -> object:
    """In the child, which alone loads tinygrad."""
    from autotune.compiler.codegen.lowering import Lowerer

    return Lowerer()
