"""`save FILE` pickles a small network with a running total inside. `check FILE` loads it and checks its answers."""

import pickle
import sys

import numpy as np
from tinygrad import Tensor, TinyJit

rng = np.random.default_rng(0)
first, second, third = (rng.uniform(-0.2, 0.2, (128, 128)).astype("float32") for _ in range(3))
inputs = [rng.uniform(-1, 1, (32, 128)).astype("float32") for _ in range(5)]


def expected(x):
    return np.maximum(np.maximum(x @ first.T, 0) @ second.T, 0) @ third


if sys.argv[1] == "save":
    weights, count = [Tensor(each).realize() for each in (first, second, third)], Tensor([0.0]).realize()

    @TinyJit
    def network(x):
        count.assign(count + 1).realize()
        return (((x @ weights[0].T).relu() @ weights[1].T).relu() @ weights[2] + count).realize()

    for x in inputs[:3]:
        network(Tensor(x).realize())
    with open(sys.argv[2], "wb") as file:
        pickle.dump(network, file)
else:
    with open(sys.argv[2], "rb") as file:
        network = pickle.load(file)
    for calls, x in enumerate(inputs, start=4):
        np.testing.assert_allclose(network(Tensor(x).realize()).numpy(), expected(x) + calls, atol=1e-4)
    print("right")
