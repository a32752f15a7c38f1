"""Run a workload one step for each line on stdin, so that several processes can be timed in turn.

Usage: python -m bench.paced WORKLOAD OUTPUT.npy
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

import numpy as np
from tinygrad import TinyJit

from autotune.workloads.models import ModelSpec
from autotune.workloads.models.layers import SeededValues
from bench import llama_step


def make_step(name: str) -> Callable[[], np.ndarray]:
    if name == "llama":
        return llama_step.make_step(1)
    model = ModelSpec(name).build(SeededValues())
    forward = TinyJit(model.forward)
    return lambda: forward(*model.inputs).numpy()


def main(name: str, output: str) -> None:
    step = make_step(name)
    step()
    np.save(output, step())  # TinyJit's first two calls compile and record
    print("ready", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        step()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
