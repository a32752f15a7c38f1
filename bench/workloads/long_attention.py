"""Causal attention over 2,048 tokens, or as many as its argument says. By default, one step takes seconds."""

import sys

import numpy as np
from tinygrad import Tensor, TinyJit

HEADS, WIDTH, STEPS = 12, 64, 7


def main(tokens: str = "2048") -> None:
    inputs = np.random.default_rng(0).standard_normal((3, 1, HEADS, int(tokens), WIDTH), dtype=np.float32)
    tensors = [Tensor(each).realize() for each in inputs]
    step = TinyJit(lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True).realize())
    for _ in range(STEPS):
        output = step(*tensors)
    print(np.abs(output.numpy()).mean())


if __name__ == "__main__":
    main(*sys.argv[1:])
