"""Compile a half-precision kernel with no device open. That needs headers which a float32 kernel does not."""

from __future__ import annotations

import pickle

from tinygrad import Tensor, dtypes
from tinygrad.codegen import do_to_program
from tinygrad.helpers import DEV


class Probe:
    """Lives in a child process, since a compiler may abort."""

    def compile_half(self, device: str, renderer: bytes) -> None:
        """`renderer` is a pickle from our own sandbox process, never from Redis."""
        DEV.value = device.partition(":")[0]  # or tinygrad would open each back end in turn, to find its default
        x = Tensor.empty(16, dtype=dtypes.half, device=device)
        [call] = (x * x).schedule_linear().src
        do_to_program(call.src[0], pickle.loads(renderer))
