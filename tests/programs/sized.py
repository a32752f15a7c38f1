"""One layer with as many rows as each argument says. Prints the opts that were compiled."""

import json
import sys

import numpy as np
from tinygrad import Tensor
from tinygrad.codegen import to_program_cache

rng = np.random.default_rng(0)
weight = rng.integers(-3, 4, (96, 64)).astype("float32")
for rows in map(int, sys.argv[1:]):
    x = rng.integers(-3, 4, (rows, 64)).astype("float32")
    assert np.array_equal((Tensor(x) @ Tensor(weight).T).relu().numpy(), np.maximum(x @ weight.T, 0))
opts = [[[o.op.name, o.axis, o.arg] for o in p.src[0].arg.applied_opts] for p in to_program_cache.values()]
print(json.dumps({"opts": opts}))
