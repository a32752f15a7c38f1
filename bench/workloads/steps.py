"""One step of each of the benchmark's workloads, in plain tinygrad.

As a program, `python -m bench.workloads.steps WORKLOAD` runs the step once, which is what stock BEAM is timed on.
A built-in model then has unwritten weights, so that it starts as quickly as under `autotune tune --model`.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable

from tinygrad import Context, Tensor, TinyJit

from autotune.workloads.models.layers import SeededValues, Values
from bench.workloads import WORKLOADS


def make_step(name: str, values: Values | None = None) -> Callable[[], Tensor]:
    if (spec := WORKLOADS[name].model) is None:
        return importlib.import_module(WORKLOADS[name].script).make_step()
    with Context(DEFAULT_FLOAT=spec.dtype, BEAM=0):
        model = spec.build(values or SeededValues())
    forward = TinyJit(model.forward)

    def step() -> Tensor:
        with Context(DEFAULT_FLOAT=spec.dtype):
            return forward(*model.inputs)

    return step


if __name__ == "__main__":
    make_step(sys.argv[1], Values())().realize()
