"""A server: for each line on stdin it runs some steps, and prints its result, stats and the opts that it now runs."""

import json
import sys

import numpy as np
from tinygrad import Tensor, TinyJit
from tinygrad.engine import realize
from tinygrad.uop import Ops

import autotune

if "enable" in sys.argv:
    autotune.enable(live="live" in sys.argv)

rng = np.random.default_rng(0)
x, weight = (Tensor(rng.integers(-3, 4, shape).astype("float32")).realize() for shape in ((64, 256), (256, 256)))
expected = (x.numpy() @ weight.numpy().T).max(1)
launched, get_runtime = [], realize.get_runtime


def step(x):
    return (x @ weight.T).contiguous().max(1).realize()


def noting(device, program, *args, **options):
    launched.append(program)
    return get_runtime(device, program, *args, **options)


def programs_of(node):
    return [node] if node.op is Ops.PROGRAM else [each for source in node.src for each in programs_of(source)]


realize.get_runtime, is_jit = noting, "jit" in sys.argv
step = TinyJit(step) if is_jit else step
for _ in sys.stdin:
    for _ in range(3):
        launched.clear()
        assert np.array_equal(step(x).numpy(), expected)
    programs = programs_of(step.captured.linear) if is_jit else launched
    opts = [[[o.op.name, o.axis, o.arg] for o in each.src[0].arg.applied_opts] for each in programs]
    print(json.dumps({"opts": opts, "stats": autotune.stats()}), flush=True)
