"""Run a workload for each line on stdin and print a step's time, so that several processes can be timed in turn.

Usage: python -m bench.timing.paced WORKLOAD tinygrad|pytorch OUTPUT.npy
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable

import numpy as np

_LEAST_S = 0.05  # a shorter step is repeated, since the first one after a pause finds its threads asleep
_STEPS_ON_A_CARD = 20  # queued back to back, so that the wait for the last one hardly counts


def _tinygrad(name: str, output: str) -> tuple[Callable[[], object], Callable[[], object]]:
    from tinygrad import Device

    from bench.workloads import steps

    step = steps.make_step(name)
    step()
    np.save(output, step().numpy().astype("float32"))  # TinyJit's first two calls compile and record
    return step, Device.default.synchronize


def _pytorch(name: str, on_card: bool) -> tuple[Callable[[], object], Callable[[], object]]:
    import torch

    from bench.workloads import torch_steps

    return torch_steps.make_step(name, on_card), torch.cuda.synchronize if on_card else lambda: None


def main(name: str, framework: str, output: str) -> None:
    on_card = os.environ["DEV"] not in ("CPU", "CL")
    step, wait = _pytorch(name, on_card) if framework == "pytorch" else _tinygrad(name, output)
    count = _STEPS_ON_A_CARD if on_card else 1
    step()
    wait()
    print("ready", flush=True)
    for _ in sys.stdin:
        start, done = time.perf_counter(), 0
        while time.perf_counter() - start < _LEAST_S or not done:
            for _ in range(count):
                step()
            wait()
            done += count
        print((time.perf_counter() - start) / done, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
