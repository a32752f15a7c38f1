"""One very small kernel, for trying a benchmark out in seconds."""

from collections.abc import Callable

import numpy as np
from tinygrad import Tensor


def make_step() -> Callable[[], Tensor]:
    rows = Tensor(np.arange(6 * 509, dtype="float32").reshape(6, 509)).realize()
    return lambda: rows.max(1).realize()


if __name__ == "__main__":
    print(make_step()().numpy())
