"""The `autotune` command with stopwatches on its worker: python -m bench.watched FIGURES.json ARGUMENTS...

The figures cover the search, from the start of its first slice to the end of its last.
"""

from __future__ import annotations

import atexit
import functools
import json
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

STARTED = time.perf_counter()
_STEPS = "baseline", "trial", "judge", "verify"  # of the measurer. Judging a finalist includes verifying it


class _Mark(NamedTuple):
    """The clocks at the start or the end of a slice's search."""

    wall_s: float
    pool_busy_s: float  # the mean over the pool's processes
    thread_s: float  # the CPU time of the worker's thread


class Stopwatches:
    def __init__(self) -> None:
        from autotune.fleet.slices.searching import SliceSearch
        from autotune.tune.measure.measurer import Measurer
        from autotune.tune.measure.pool import Pool

        self._seconds: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        self._marks: list[_Mark] = []
        self._watch(SliceSearch, "__init__", after=self._mark)
        self._watch(SliceSearch, "end", after=self._mark)
        self._watch(Pool, "first_done")
        for method in _STEPS:
            self._watch(Measurer, method)

    def figures(self) -> dict[str, float]:
        if not self._calls["trial"]:
            return {}
        (start, busy_before, _), (end, busy_after, _) = self._marks[0], self._marks[-1]
        slices = list(zip(self._marks[::2], self._marks[1::2]))
        searching_s = sum(after.wall_s - before.wall_s for before, after in slices)
        return {
            "pool_busy": (busy_after - busy_before) / (end - start),
            "serial_s": (searching_s - self._seconds["first_done"]) / self._calls["trial"],
            "serial_cpu_s": sum(after.thread_s - before.thread_s for before, after in slices) / self._calls["trial"],
            "trials_a_second": self._calls["trial"] / (end - start),
            "search_began_s": start - STARTED,
            "search_ended_s": end - STARTED,
            **{f"{method}_s": self._seconds[method] for method in _STEPS},
        }

    def _mark(self, search: Any) -> None:
        if search._searches:
            pool = search._context.measurer.pool
            self._marks.append(_Mark(time.perf_counter(), pool.busy_s / pool.size, time.thread_time()))

    def _watch(self, owner: type, name: str, after: Callable[[Any], None] = lambda _: None) -> None:
        @functools.wraps(method := getattr(owner, name))
        def watched(instance: Any, *args: Any, **options: Any) -> Any:
            start = time.perf_counter()
            try:
                return method(instance, *args, **options)
            finally:
                self._seconds[name] += time.perf_counter() - start  # type: ignore[assignment]
                self._calls[name] += 1
                after(instance)

        setattr(owner, name, watched)


def main() -> None:
    from autotune import cli
    from autotune.system import processes

    path = Path(sys.argv.pop(1))
    processes.one_math_thread()
    stopwatches = Stopwatches()
    atexit.register(lambda: path.write_text(json.dumps(stopwatches.figures())))
    cli.main()


if __name__ == "__main__":
    main()
