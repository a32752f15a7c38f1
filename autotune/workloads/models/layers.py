"""Layers shared by the built-in models, and the source of their weights and inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tinygrad import Context, Tensor, dtypes, nn

Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Model:
    forward: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    follow_up: Callable[[], Tensor] | None = None  # a step that runs `follow_ups` times after each forward
    follow_ups: int = 0


class Values:
    """Supplies weights and inputs that are never allocated. They give the same kernels as loaded weights do."""

    def __init__(self, most_blocks: int | None = None) -> None:
        self.parameters: list[Tensor] = []
        self._most_blocks, self.blocks_left_out = most_blocks, 0

    def blocks(self, depth: int) -> range:
        """For a model's one stack of equal blocks. Capture builds only a few of them."""
        built = min(depth, self._most_blocks or depth)
        self.blocks_left_out = depth - built
        return range(built)

    def floats(self, *shape: int, mean: float = 0.0, spread: float = 1.0) -> Tensor:
        return Tensor.empty(*shape)

    def ints(self, *shape: int, low: int, high: int) -> Tensor:
        return Tensor.empty(*shape, dtype=dtypes.int32)

    def parameter(self, *shape: int, mean: float = 0.0, spread: float | None = None) -> Tensor:
        """A new parameter. With no `spread` it is a weight, scaled to keep its layer's variance."""
        self.parameters.append(self.floats(*shape, mean=mean, spread=spread or math.sqrt(3 / math.prod(shape[1:]))))
        return self.parameters[-1]


class SeededValues(Values):
    """Real, repeatable tensors, for running a model and comparing its output between processes."""

    def __init__(self, seed: int = 0) -> None:
        import numpy as np

        super().__init__()
        self._rng = np.random.default_rng(seed)
        Tensor.manual_seed(seed)

    def floats(self, *shape: int, mean: float = 0.0, spread: float = 1.0) -> Tensor:
        array = self._rng.random(shape, dtype="float32") * (2 * spread) + (mean - spread)
        return Tensor(array).cast(dtypes.default_float).contiguous().realize()

    def ints(self, *shape: int, low: int, high: int) -> Tensor:
        return Tensor(self._rng.integers(low, high, shape, dtype="int32")).realize()


def linear(values: Values, features_in: int, features_out: int, bias: bool = True) -> Layer:
    weight = values.parameter(features_out, features_in)
    shift = values.parameter(features_out, spread=0.02) if bias else None
    return lambda x: x.linear(weight.T, shift)


def layer_norm(values: Values, features: int, eps: float) -> Layer:
    scale, shift = values.parameter(features, mean=1, spread=0.1), values.parameter(features, spread=0.1)
    return lambda x: x.layernorm(eps=eps) * scale + shift


def rms_norm(values: Values, features: int, eps: float) -> Layer:
    norm = nn.RMSNorm(features, eps)
    norm.weight = values.parameter(features, mean=1, spread=0.1)
    return norm


def embedding(values: Values, entries: int, features: int) -> nn.Embedding:
    table = nn.Embedding(1, 1)
    table.weight = values.parameter(entries, features, spread=0.05)
    return table


def rotate_pairs(x: Tensor, turns: Tensor) -> Tensor:
    """Rotary position embedding. `turns` ends in (pairs, 2): each pair's cosine and sine."""
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    a, b, cos, sin = pairs[..., 0:1], pairs[..., 1:2], turns[..., 0:1], turns[..., 1:2]
    return (a * cos - b * sin).cat(a * sin + b * cos, dim=-1).reshape(x.shape)


def training(optimizer: nn.optim.Optimizer, loss_of: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A step of forward, loss, backward and update, whose first call has the kernels of every later one."""
    state = [tensor for tensor in nn.state.get_parameters(optimizer) if not tensor.uop.has_buffer_identity()]
    for tensor in state:
        tensor.replace(tensor.clone())
    Tensor.realize(Tensor.rand(1), *state)  # the first draw also sets up the generator that dropout uses

    def step(*inputs: Tensor) -> Tensor:
        with Context(TRAINING=1):
            optimizer.zero_grad()
            loss = loss_of(*inputs).backward()
            return loss.realize(*optimizer.schedule_step())

    return step
