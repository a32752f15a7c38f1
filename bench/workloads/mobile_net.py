"""A small net of pointwise and depthwise convolutions, written as a user would write it."""

import itertools
from collections.abc import Callable

import numpy as np
from tinygrad import Tensor, TinyJit

CHANNELS, SIDE = (36, 72, 120), 60
rng = np.random.default_rng(0)


def random(*shape: int) -> Tensor:
    return Tensor(rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("float32")).realize()


def make_step(batch: int = 1) -> Callable[[], Tensor]:
    layers = [(random(wide, narrow, 1, 1), random(wide, 1, 3, 3)) for narrow, wide in itertools.pairwise(CHANNELS)]
    images = random(batch, CHANNELS[0], SIDE, SIDE)

    @TinyJit
    def step(x: Tensor) -> Tensor:
        for pointwise, depthwise in layers:
            x = x.conv2d(pointwise).relu().contiguous()
            x = x.conv2d(depthwise, groups=int(depthwise.shape[0]), padding=1).relu().contiguous()
        return x.realize()

    return lambda: step(images)


if __name__ == "__main__":
    print(make_step()().numpy().sum())
