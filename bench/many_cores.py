"""Calculate a tuned step's speed on more cores than this machine has. It is no measurement of such a machine.

The real step runs on one core, with its tasks cut and dealt as they would be for N threads. Each thread's share is
timed alone, and a phase counts as its longest share plus a hand-over. Memory bandwidth and stealing are left out.

Usage, once it is tuned: python -m bench.many_cores WORKLOAD|FILE.gguf
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import autotune
from autotune.compiler.device.thread_pool import POOL, Run
from autotune.workloads.gguf import EARLIER_TOKENS
from bench.llm import paced
from bench.workloads import steps

_THREADS, _STEPS = (2, 16, 64), 5
_HAND_OVER_S = 5e-6


@dataclass
class _Step:
    tasks: list[int]  # of each phase
    shares_s: np.ndarray  # for each phase and thread
    serial_s: float  # in Python, and in kernels with one task or none


def _dealt(step: Callable[[], object], threads: int) -> _Step:
    tasks, shares_s, inside_s = list[int](), list[list[float]](), list[float]()

    def run(_pool: int, phase: Callable[..., None], job: int, count: int, own: int) -> None:
        entered, seated, times = time.perf_counter(), min(count, threads), [0.0] * threads
        for seat in range(seated):
            start = time.perf_counter()
            phase(job, count * seat // seated, count * (seat + 1) // seated, own)
            times[seat] = time.perf_counter() - start
        tasks.append(count)
        shares_s.append(times)
        inside_s.append(time.perf_counter() - entered)

    POOL.interface.run, POOL.interface.threads = Run(run), threads
    whole_s = paced.timed(step)
    POOL.interface.threads = 1
    return _Step(tasks, np.array(shares_s).reshape(-1, threads), whole_s - sum(inside_s))


def _make_step(name: str) -> Callable[[], object]:
    if name.endswith(".gguf"):
        return paced.app(name).generate([1] * EARLIER_TOKENS).__next__
    step = steps.make_step(name)
    return lambda: step().numpy()


def main(name: str) -> None:
    autotune.enable()
    step = _make_step(name)
    for _ in range(4):  # these compile and record
        step()
    POOL.use(1)
    for threads in _THREADS:
        alone_s, dealt = zip(*((paced.timed(step), _dealt(step, threads)) for _ in range(_STEPS)))
        if not (tasks := dealt[0].tasks):
            raise SystemExit("no kernel has tasks: tune it first")
        shares_s = np.min([each.shares_s for each in dealt if len(each.tasks) == len(tasks)], 0)
        work_s, longest_s, serial_s = shares_s.sum(1), shares_s.max(1).sum(), min(each.serial_s for each in dealt)
        by_size = np.argsort(tasks)
        typical = tasks[by_size[np.searchsorted(work_s[by_size].cumsum(), work_s.sum() / 2)]]
        print(
            f"{threads} threads: {len(tasks)} phases, half of the work in those of {typical} tasks or more; "
            f"balance {work_s.sum() / threads / longest_s:.0%}, serial share {serial_s / min(alone_s):.1%}, "
            f"speed-up {min(alone_s) / (serial_s + longest_s + len(tasks) * _HAND_OVER_S):.1f}x"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
