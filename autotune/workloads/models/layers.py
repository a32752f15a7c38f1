"""Layers shared by the built-in models, and the source of their weights and inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tinygrad import Tensor, dtypes

Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Model:
    forward: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


class Values:
    """Unallocated tensors. They schedule to the same kernels as loaded weights; lazy random ones do not."""

    def floats(self, *shape: int, mean: float = 0.0, spread: float = 1.0) -> Tensor:
        return Tensor.empty(*shape)

    def ints(self, *shape: int, low: int, high: int) -> Tensor:
        return Tensor.empty(*shape, dtype=dtypes.int32)

    def weight(self, *shape: int) -> Tensor:
        return self.floats(*shape, spread=math.sqrt(3 / math.prod(shape[1:])))


class SeededValues(Values):
    """Real, repeatable tensors, for running a model and comparing its output between processes."""

    def __init__(self, seed: int = 0) -> None:
        import numpy as np

        self._rng = np.random.default_rng(seed)

    def floats(self, *shape: int, mean: float = 0.0, spread: float = 1.0) -> Tensor:
        array = self._rng.random(shape, dtype="float32") * (2 * spread) + (mean - spread)
        return Tensor(array).cast(dtypes.default_float).contiguous().realize()

    def ints(self, *shape: int, low: int, high: int) -> Tensor:
        return Tensor(self._rng.integers(low, high, shape, dtype="int32")).realize()


def linear(values: Values, features_in: int, features_out: int) -> Layer:
    weight, bias = values.weight(features_out, features_in), values.floats(features_out, spread=0.02)
    return lambda x: x.linear(weight.T, bias)


def layer_norm(values: Values, features: int, eps: float) -> Layer:
    scale, shift = values.floats(features, mean=1, spread=0.1), values.floats(features, spread=0.1)
    return lambda x: x.layernorm(eps=eps) * scale + shift


def embedding(values: Values, entries: int, features: int) -> Layer:
    from tinygrad import nn

    table = nn.Embedding(1, 1)
    table.weight = values.floats(entries, features, spread=0.05)
    return table
