"""The compile pool of a box with more cores than this one: it sleeps in place of compiling a search's candidates."""

from __future__ import annotations

import random
import time
from collections.abc import Mapping
from dataclasses import replace

from autotune.model.candidate import DEFAULT
from autotune.model.program import DeviceInfo
from autotune.model.text import digest
from autotune.system.child import ChildError
from autotune.tune.measure.pool import Pool, Task

_COMPILE_S = 0.4, 1.8  # what a candidate took beside an H100
_REAL_PROCESSES = 2


class SleepingPool(Pool):
    """Real processes do all but the candidates. Each of those gets its default's code under a name of its own."""

    def __init__(self, size: int, environment: Mapping[str, str] | None = None) -> None:
        self._real = Pool(_REAL_PROCESSES, environment)
        super().__init__(size, environment)

    def use(self, device: DeviceInfo) -> None:
        self._real.use(device)
        super().use(device)

    def close(self) -> None:
        super().close()
        self._real.close()

    def _keep_a_process(self) -> None:
        while task := self._next_task():
            start = time.monotonic()
            try:
                result = self._make(task)
            except ChildError as error:
                result = error
            self._keep_result(task, result, time.monotonic() - start)

    def _make(self, task: Task) -> object:
        if task.candidate == DEFAULT:
            return self._real.result(task)
        default = self._real.result(replace(task, candidate=DEFAULT))
        name = digest(task.instance.kernel.key, task.candidate)
        time.sleep(took_s := random.Random(name).uniform(*_COMPILE_S))
        return replace(default, opts=task.candidate.opts, code=name, compile_s=took_s)
