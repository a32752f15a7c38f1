"""A training step written as a user would write it: two convolutions with batch norm and max pooling, and Adam."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from tinygrad import Context, Tensor, TinyJit, nn

BATCH, SIDE, CHANNELS, CLASSES = 32, 24, (3, 32, 64), 10
FEATURES = CHANNELS[-1] * (SIDE // 4) ** 2


class Net:
    def __init__(self) -> None:
        self.convolutions = [nn.Conv2d(a, b, 3, padding=1) for a, b in itertools.pairwise(CHANNELS)]
        self.norms = [nn.BatchNorm(channels) for channels in CHANNELS[1:]]
        self.classify = nn.Linear(FEATURES, CLASSES)

    def __call__(self, x: Any) -> Tensor:
        for convolve, norm in zip(self.convolutions, self.norms):
            x = norm(convolve(x)).relu().max_pool2d()
        return self.classify(x.flatten(1))


def make_step() -> Callable[[], Tensor]:
    rng, net = np.random.default_rng(0), Net()
    for layer in (*net.convolutions, net.classify):  # from numpy, so that no kernel is compiled to draw them
        for each in nn.state.get_parameters(layer):
            each.replace(Tensor(rng.uniform(-0.05, 0.05, each.shape).astype("float32")))
    optimiser = nn.optim.Adam(nn.state.get_parameters(net))
    images = Tensor(rng.standard_normal((BATCH, CHANNELS[0], SIDE, SIDE), "float32")).realize()
    labels = Tensor(rng.integers(0, CLASSES, BATCH, "int32")).realize()

    @TinyJit
    def step(images: Tensor, labels: Tensor) -> Tensor:
        with Context(TRAINING=1):
            optimiser.zero_grad()
            loss = net(images).sparse_categorical_crossentropy(labels).backward()
            return loss.realize(*optimiser.schedule_step())

    return lambda: step(images, labels)


if __name__ == "__main__":
    step = make_step()
    print([step().item() for _ in range(3)])
