"""A layer with two sums, and as many rows as its first argument says. For each line on stdin it runs some steps.

It then prints the kind of each program that ran. `jit` captures it, `save FILE` pickles that, and `load FILE` runs one.
`count` adds the number of the pool's threads.
With `refuse N`, the device fails to load the layer's first N programs, as if a library lacked their helper.
"""

import json
import pickle
import sys

import numpy as np
from pool_threads import pool_threads
from tinygrad import Device, Tensor, TinyJit
from tinygrad.engine import realize

rng = np.random.default_rng(0)
first, second = (rng.integers(-3, 4, (24, 40)).astype("float32") for _ in range(2))
weights = [Tensor(each).realize() for each in (first, second)]
launched, get_runtime = [], realize.get_runtime


def step(x):
    return ((x @ weights[0].T).relu() * (x @ weights[1].T)).realize()


def noting(device, program, *args, **options):
    launched.append(program.arg.function_name.partition("_")[0])
    return get_runtime(device, program, *args, **options)


def refusing(elf):
    if elf.name.startswith(("r_", "tiles_")) and len(refused) < int(sys.argv[-1]):
        refused.append(elf.name)
    if elf.name in refused:
        raise RuntimeError("undefined symbol __helper")
    return runtime(elf)


realize.get_runtime = noting
if "refuse" in sys.argv:
    refused, runtime = [], Device.default.runtime
    Device.default.runtime = refusing
step = TinyJit(step) if {"jit", "save"} & set(sys.argv) else step
if "load" in sys.argv:
    with open(sys.argv[-1], "rb") as file:
        step = pickle.load(file)
for _ in sys.stdin if "serve" in sys.argv else range(1):
    for _ in range(4):
        x = rng.integers(-3, 4, (int(sys.argv[1]), 40)).astype("float32")
        launched.clear()
        assert np.array_equal(step(Tensor(x).realize()).numpy(), np.maximum(x @ first.T, 0) * (x @ second.T))
    print(json.dumps(launched + [len(pool_threads())] * ("count" in sys.argv)), flush=True)
if "save" in sys.argv:
    with open(sys.argv[-1], "wb") as file:
        pickle.dump(step, file)
