"""Run cases in one framework, as the lines on stdin say. A name prepares that case, and an empty line times it.

Usage: python -m bench.cliffs.side tinygrad|torch OUTPUT.npy wall|cpu
"""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.cliffs.cases import CASES, Case

_LEAST_S = 0.03  # a shorter step is repeated, since the first one after a pause finds its threads asleep


def _step_of(case: Case, module: Any) -> Callable[[], Any]:
    rng = np.random.default_rng(0)
    arrays = [make(rng) for make in case.inputs]
    if module.__name__ == "torch":
        tensors = list(map(module.from_numpy, arrays))
        return lambda: (case.pytorch or case.tinygrad)(module, *tensors)
    tensors = [module.Tensor(each).realize() for each in arrays]
    step = module.TinyJit(lambda *given: case.tinygrad(module, *given).contiguous().realize())
    for _ in range(2):  # TinyJit's first two calls compile and record
        step(*tensors)
    return lambda: (step(*tensors), module.Device.default.synchronize())[0]


def _least_seconds(step: Callable[[], Any], clock: Callable[[], float]) -> float:
    times: list[float] = []
    while sum(times) < _LEAST_S:
        start = clock()
        step()
        times.append(clock() - start)
    return min(times)


def main(framework: str, output: str, clock: str) -> None:
    module = importlib.import_module(framework)
    for line in sys.stdin:
        if name := line.strip():
            step = _step_of(CASES[name], module)
            np.save(output, step().numpy())
            print("ready", flush=True)
        else:
            print(_least_seconds(step, time.process_time if clock == "cpu" else time.perf_counter), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
