"""A Llama-style decoder step written as a user would write it: plain tinygrad, TinyJit, a symbolic position."""

import itertools
from collections.abc import Callable

import numpy as np
from tinygrad import Tensor, TinyJit, UOp, Variable

WIDTH, HIDDEN, HEADS, KV_HEADS, DEPTH, VOCABULARY, CONTEXT, POSITION = 1024, 2816, 16, 4, 8, 32000, 256, 128
HEAD = WIDTH // HEADS
rng = np.random.default_rng(0)


def random(*shape: int, spread: float | None = None) -> Tensor:
    spread = spread or (3 / shape[-1]) ** 0.5
    values = rng.random(shape, dtype="float32")
    values -= 0.5
    values *= 2 * spread
    return Tensor(values).realize()


def rms_norm(x: Tensor, scale: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * scale


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return (a * cos - b * sin).cat(b * cos + a * sin, dim=-1)


class Block:
    def __init__(self, batch: int) -> None:
        self.q, self.o = random(WIDTH, WIDTH), random(WIDTH, WIDTH)
        self.k, self.v = random(KV_HEADS * HEAD, WIDTH), random(KV_HEADS * HEAD, WIDTH)
        self.gate, self.up, self.down = random(HIDDEN, WIDTH), random(HIDDEN, WIDTH), random(WIDTH, HIDDEN)
        self.norms = random(WIDTH, spread=1), random(WIDTH, spread=1)
        self.cache = random(2, batch, KV_HEADS, CONTEXT, HEAD, spread=1)

    def __call__(self, x: Tensor, position: UOp, cos: Tensor, sin: Tensor) -> Tensor:
        h = rms_norm(x, self.norms[0])
        q, k, v = ((h @ w.T).reshape(x.shape[0], 1, -1, HEAD).transpose(1, 2) for w in (self.q, self.k, self.v))
        self.cache[:, :, :, position : position + 1].assign(Tensor.stack(rotate(k, cos, sin), v)).realize()
        keys, values = (self.cache[i, :, :, : position + 1] for i in range(2))
        attended = rotate(q, cos, sin).scaled_dot_product_attention(keys, values, enable_gqa=True)
        x = x + attended.transpose(1, 2).reshape(x.shape) @ self.o.T
        h = rms_norm(x, self.norms[1])
        return (x + ((h @ self.gate.T).silu() * (h @ self.up.T)) @ self.down.T).contiguous()


def make_step(batch: int = 1) -> Callable[[], Tensor]:
    blocks = [Block(batch) for _ in range(DEPTH)]
    norm, head, hidden = random(WIDTH, spread=1), random(VOCABULARY, WIDTH), random(batch, 1, WIDTH, spread=1)
    angles = np.outer(np.arange(CONTEXT), 10000.0 ** (-np.arange(0, HEAD, 2) / HEAD)).astype("float32")
    cos, sin = Tensor(np.cos(angles)).realize(), Tensor(np.sin(angles)).realize()

    @TinyJit
    def step(x: Tensor, position: UOp) -> Tensor:
        for block in blocks:
            x = block(x, position, cos[position : position + 1], sin[position : position + 1])
        return (rms_norm(x, norm) @ head.T).realize()

    positions = itertools.cycle(range(POSITION, POSITION + 16))
    return lambda: step(hidden, Variable("position", 1, CONTEXT - 1).bind(next(positions)))


if __name__ == "__main__":
    print(make_step()().numpy().argmax(-1).ravel())
