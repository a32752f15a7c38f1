"""A matmul split over two devices. Checks its answer, and prints the kind and opts of each matmul that was compiled."""

import json

import numpy as np
from tinygrad import Tensor
from tinygrad.codegen import to_program_cache

DEVICES = ("CPU:1", "CPU:2")
x, weight = (np.random.default_rng(0).integers(-3, 4, shape).astype("float32") for shape in ((128, 256), (256, 256)))
ours = Tensor(x).shard(DEVICES, 0).realize() @ Tensor(weight).shard(DEVICES).realize().T
assert np.array_equal(ours.numpy(), x @ weight.T)
kernels = [each.src[0].arg for each in to_program_cache.values() if not each.src[0].arg.name.startswith("E")]
opts = [[f"{o.op.name}({o.axis},{o.arg})" for o in kernel.applied_opts] for kernel in kernels]
print(json.dumps([[kernel.function_name.partition("_")[0], *each] for kernel, each in zip(kernels, opts)]))
