"""A loop whose first step runs other kernels than the later ones, and lasts until the file that it names exists.

With `once`, it never takes a second step.
"""

import sys
import time
from pathlib import Path

from tinygrad import Tensor, TinyJit

weight = Tensor.empty(32, 32).realize()


@TinyJit
def step(x):
    if step.cnt:
        return (x @ weight).realize()
    Path(f"{sys.argv[1]}.begun").touch()
    while not Path(sys.argv[1]).exists():
        time.sleep(0.02)
    return x.exp().realize()


while True:
    step(Tensor.empty(8, 32).realize())
    time.sleep(1000 if "once" in sys.argv else 0)
