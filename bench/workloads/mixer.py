"""A small MLP-Mixer, written as a user would write it. Half of its products read their input transposed."""

from collections.abc import Callable

import numpy as np
from tinygrad import Tensor, TinyJit

TOKENS, WIDTH, TOKEN_HIDDEN, HIDDEN, DEPTH = 144, 160, 80, 640, 2
rng = np.random.default_rng(0)


def random(*shape: int) -> Tensor:
    return Tensor(rng.normal(0, shape[0] ** -0.5, shape).astype("float32")).realize()


def make_step() -> Callable[[], Tensor]:
    shapes = (TOKENS, TOKEN_HIDDEN), (TOKEN_HIDDEN, TOKENS), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    blocks, patches = [[random(*shape) for shape in shapes] for _ in range(DEPTH)], random(TOKENS, WIDTH)

    @TinyJit
    def step(x: Tensor) -> Tensor:
        for across, back, up, down in blocks:
            x = (x + ((x.T @ across).relu().contiguous() @ back).T).contiguous()
            x = (x + (x @ up).relu().contiguous() @ down).contiguous()
        return x.realize()

    return lambda: step(patches)


if __name__ == "__main__":
    print(make_step()().numpy().sum())
