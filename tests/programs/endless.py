"""A loop that never ends. With `stubborn` it ignores SIGINT and SIGTERM. It touches its first argument once it runs."""

import signal
import sys
from pathlib import Path

from tinygrad import Tensor, TinyJit

if "stubborn" in sys.argv:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

weight = Tensor.empty(32, 32).realize()
step = TinyJit(lambda x: (x @ weight).realize())
for count in range(1 << 62):
    step(Tensor.empty(8, 32).realize())
    if count == 12:
        Path(sys.argv[1]).touch()
