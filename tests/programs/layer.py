"""A user's program: a matmul and a row maximum on seeded data. Prints a checksum and the opts that were compiled."""

import json
import sys

import numpy as np
from tinygrad import Tensor, TinyJit
from tinygrad.codegen import to_program_cache

if "enable" in sys.argv:
    import autotune

    autotune.enable()

rng = np.random.default_rng(0)
x, weight = (Tensor(rng.integers(-3, 4, shape).astype("float32")).realize() for shape in ((64, 256), (256, 256)))


def step(x):
    return (x @ weight.T).contiguous().max(1).realize()


step = TinyJit(step) if "jit" in sys.argv else step
for _ in range(5):
    result = step(x).numpy()
assert np.array_equal(result, (x.numpy() @ weight.numpy().T).max(1))
opts = [[[o.op.name, o.axis, o.arg] for o in p.src[0].arg.applied_opts] for p in to_program_cache.values()]
heavy = [name for name in ("rq", "autotune.tune.search", "autotune.tune.cost") if name in sys.modules]
print(json.dumps({"sum": float(result.sum()), "opts": opts, "heavy": heavy}))
