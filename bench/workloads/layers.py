"""Random single layers: what the ranker and the policy are fitted on.

No width here is one that the benchmark's three workloads use for the same kind of layer.
As a program, `python -m bench.workloads.layers SEED COUNT` schedules that many, for autotune to capture.
"""

from __future__ import annotations

import itertools
import os
import random
import sys
from collections.abc import Callable, Iterator

from tinygrad import Context, Tensor

from autotune.compiler.kernel import capture
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance
from autotune.model.workload import Sighting
from autotune.workloads import recorder

WIDTHS = (96, 160, 192, 320, 384, 448, 640, 896, 1152, 1280, 1536, 2304, 2560)
ROUND_WIDTHS = (512, 1536, 2048, 4096, 5120)  # rows this long compete for cache sets
CHANNELS = (16, 24, 32, 48, 80, 96, 160, 192, 320, 384, 640)
SIDES = (6, 7, 8, 10, 12, 13, 14, 16, 20, 24, 28, 32, 40, 56)
LEAST_WORK, MOST_WORK = 4e6, 9e7  # multiply-adds: long enough to time, short enough to time often
CARD_BATCHES, CARD_MOST_WORK = (1, 1, 2, 4, 16, 32), 1.2e10
empty = Tensor.empty


def _epilogue(rng: random.Random, x: Tensor, channel_axis: int) -> Tensor:
    shape = [size if axis == channel_axis % x.ndim else 1 for axis, size in enumerate(x.shape)]
    scale, shift, mean, variance = (empty(*shape) for _ in range(4))
    if channel_axis == 1 and rng.random() < 0.6:
        x = (x - mean) * scale * (variance + 1e-3).rsqrt()
    endings = [x, x + shift, (x + shift).relu(), (x + shift + empty(*x.shape)).relu(), (x + shift).silu()]
    return rng.choices(endings, weights=(2, 2, 3, 3, 1))[0]


def linear(rng: random.Random, batch: int) -> tuple[Tensor, int]:
    rows, inner, columns = rng.choice((4, 8, 16, 32, 48, 64, 96, 100, 192, 197, 256)), *rng.choices(WIDTHS, k=2)
    rows, inner = batch * rows, rng.choice((inner, rng.choice(ROUND_WIDTHS)))
    x = empty(inner, rows).T if rng.random() < 0.1 else empty(rows, inner)
    weight = empty(inner, columns) if rng.random() < 0.25 else empty(columns, inner).T
    return _epilogue(rng, x @ weight, -1), rows * inner * columns


def matvec(rng: random.Random, batch: int) -> tuple[Tensor, int]:
    rows, inner, columns = rng.choice((1, 1, 1, 2)), rng.choice(WIDTHS), rng.choice((*WIDTHS, 4096, 6144))
    inner = rng.choice((inner, rng.choice(ROUND_WIDTHS)))
    x = rng.choice([empty(rows, inner), empty(rows, inner) * empty(rows, 1) * empty(inner)])
    weight = empty(inner, columns) if rng.random() < 0.2 else empty(columns, inner).T
    return _epilogue(rng, x @ weight, -1), 8 * rows * inner * columns


def gated(rng: random.Random, batch: int) -> tuple[Tensor, int]:
    rows, (inner, columns) = rng.choice((1, 1, 2, 48 * batch)), rng.choices(WIDTHS, k=2)
    x = empty(rows, inner)
    return (x @ empty(columns, inner).T).silu() * (x @ empty(columns, inner).T), 2 * max(8, rows) * inner * columns


def attention(rng: random.Random, batch: int) -> tuple[Tensor, int]:
    heads, tokens, width = rng.choice((4, 6, 8, 10)), rng.choice((64, 96, 160, 192, 256)), rng.choice((32, 48, 80, 96))
    heads *= batch
    q, k = (empty(tokens, heads, width).transpose(0, 1) for _ in range(2))
    weights = (empty(heads, tokens, tokens) - empty(heads, tokens, 1)).exp() / empty(heads, tokens, 1)
    choices = [q @ k.transpose(1, 2) * 0.1 + empty(tokens), weights @ k, empty(heads, tokens, tokens) @ k]
    return rng.choice(choices), heads * tokens * tokens * width


def convolution(rng: random.Random, batch: int) -> tuple[Tensor, int]:
    window, stride = rng.choice((1, 1, 1, 1, 3, 3, 3, 3, 5)), rng.choice((1, 1, 1, 2))
    batch *= rng.choice((1, 1, 1, 2, 4))
    side, (channels_in, channels) = rng.choice(SIDES), rng.choices(CHANNELS, k=2)
    groups = 1
    if window > 1 and (roll := rng.random()) < 0.2:
        channels_in, groups = (3, 1) if roll < 0.1 else (channels, channels)
    weight = empty(channels, channels_in // groups, window, window)
    x = empty(batch, channels_in, side * stride, side * stride).conv2d(
        weight, None, groups, stride, padding=window // 2
    )
    return _epilogue(rng, x, 1), int(x.numel()) * channels_in // groups * window**2 * (4 if groups > 1 else 1)


def row_wise(rng: random.Random, batch: int) -> tuple[Tensor, int]:
    x = empty(batch * rng.choice((96, 256, 640, 1536)), rng.choice(WIDTHS))
    column, image = empty(x.shape[0], 1), x.reshape(1, -1, 32, 32)
    pooled = image.max_pool2d((3, 3), stride=2, padding=1)
    assert isinstance(pooled, Tensor)
    choices = [x.max(1), (x - column).exp().sum(1), (x - column).square().mean(1), x.sum(0), pooled]
    return rng.choice([*choices, (x - column) * empty(x.shape[1]), x.gelu(), x.T.contiguous()]), 16 * int(x.numel())


_MIX: list[Callable[[random.Random, int], tuple[Tensor, int]]] = [
    *(linear, convolution, matvec, linear, attention, convolution, row_wise),
    *(linear, convolution, matvec, linear, convolution, attention),
]


def sightings(seed: int, for_cards: bool = False) -> Iterator[Sighting]:
    """An endless, repeatable stream of kernels. A GPU's are larger, and two in five are in float16."""
    rng, seen = random.Random(seed), set()
    for make in itertools.cycle([*_MIX, gated] if for_cards else _MIX):
        batch, dtype = (
            (rng.choice(CARD_BATCHES), "half" if rng.random() < 0.4 else "float") if for_cards else (1, "float")
        )
        with Context(DEV="NULL" if for_cards else "CPU", DEFAULT_FLOAT=dtype):
            while not LEAST_WORK <= (made := make(rng, batch))[1] <= (CARD_MOST_WORK if for_cards else MOST_WORK):
                pass
            found = capture.of_tensors([made[0]])[0]
        if found.data not in seen:
            seen.add(found.data)
            yield found


def instances(seed: int, for_cards: bool = False) -> Iterator[tuple[str, KernelInstance]]:
    found = sightings(seed, for_cards)
    return ((f"{each.label} {each.shape}", KernelInstance(Kernel(each.data), each.flags)) for each in found)


if __name__ == "__main__":
    seed, count = map(int, sys.argv[1:])
    recorder.report(os.environ[recorder.RELAY_VARIABLE], list(itertools.islice(sightings(seed), count)))
