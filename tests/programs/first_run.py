"""A small model that nobody has tuned. It fails if a result is wrong.

It prints the kinds of program that ran, and how often tinygrad made a schedule, lowered a kernel and called clang.
"""

import json
import sys
from collections import Counter

import numpy as np
from tinygrad import Tensor, TinyJit, codegen, schedule
from tinygrad.engine import realize
from tinygrad.runtime.support.compiler_cpu import ClangCompiler

work, launched, get_runtime = Counter(), set(), realize.get_runtime


def count(owner, name):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: work.update([name]) or function(*args, **options))


def noting(device, program, *args, **options):
    launched.add(program.arg.function_name.partition("_")[0])
    return get_runtime(device, program, *args, **options)


realize.get_runtime = noting
count(schedule, "get_kernel_graph")
count(codegen, "full_rewrite_to_sink")
count(ClangCompiler, "compile")
rng = np.random.default_rng(0)
x, weight = (rng.integers(-3, 4, (rows, 200)).astype("float32") for rows in (int(sys.argv[1]), 168))
held = Tensor(weight).realize()
step = TinyJit(lambda x: ((x @ held.T).relu().contiguous()[:4, :4] + 1).realize())
for _ in range(3):
    assert np.array_equal(step(Tensor(x).realize()).numpy(), np.maximum(x @ weight.T, 0)[:4, :4] + 1)
print(json.dumps({"ran": sorted(launched), "work": work}))
