"""A user's program with a symbolic shape under TinyJit: one kernel, run at lengths 10, 20, ... 70."""

import numpy as np
from tinygrad import Tensor, TinyJit, Variable

rng = np.random.default_rng(0)
a, b = (rng.integers(-3, 4, shape).astype("float32") for shape in ((128, 96), (96, 128)))
left, right = Tensor(a).realize(), Tensor(b).realize()


@TinyJit
def product(length):
    return (left[:, :length] @ right[:length]).realize()


for length in range(10, 80, 10):
    assert np.array_equal(product(Variable("length", 1, 96).bind(length)).numpy(), a[:, :length] @ b[:length])
print("right")
