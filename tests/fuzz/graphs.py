"""Small random programs that select among floats: a layer, some elementwise steps, and then a pooling or a sort."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tinygrad import Tensor


class Inputs:
    """Gives a program its tensors. `x` has a batch, channels, rows and columns."""

    def __init__(self, graph: Graph, device: str, seed: int) -> None:
        self._graph, self._device, self._rng = graph, device, np.random.default_rng(seed)
        self.channels = graph.shape[1]
        self.x = self.new(*graph.shape)
        self.learned = [self.x]

    def new(self, *shape: Any, least: float | None = None) -> Tensor:
        numbers = self._rng.standard_normal(shape) if least is None else self._rng.uniform(least, 2, shape)
        if self._graph.has_ties:  # every third element along each axis is the same
            numbers = numbers[np.ix_(*(np.arange(size) % 3 for size in shape))]
        if self._graph.dtype == "bfloat16":
            bits = (numbers.astype("float32").view("uint32") >> 16).astype("uint16")
            return Tensor(bits, device=self._device).bitcast("bfloat16").contiguous().realize()
        return Tensor(numbers.astype(self._graph.dtype), device=self._device).realize()

    def weight(self, *shape: int) -> Tensor:
        self.learned.append(self.new(*shape))
        return self.learned[-1]

    def per_channel(self, least: float | None = None) -> Tensor:
        return self.new(self.channels, least=least).reshape(1, -1, 1, 1)


def _batch_norm(x: Tensor, new: Inputs) -> Tensor:
    centred = x - x.mean((0, 2, 3), keepdim=True)
    return centred * new.per_channel() * (centred.square().mean((0, 2, 3), keepdim=True) + 1e-5).rsqrt()


Step = Callable[[Any, Inputs], Tensor]
LAYERS: dict[str, Step] = {  # each has a sum
    "convolution": lambda x, new: x.conv2d(new.weight(new.channels, new.channels, 3, 3), padding=1) * 0.2,
    "depthwise convolution": lambda x, new: x.conv2d(new.weight(new.channels, 1, 3, 3), groups=new.channels, padding=1),
    "linear": lambda x, new: x @ new.weight(x.shape[3], x.shape[3]) * 0.3,
    "batch norm": _batch_norm,
    "layer norm": lambda x, new: x.layernorm(),
    "softmax": lambda x, new: x.softmax(),
    "distances": lambda x, new: (x.unsqueeze(3) - new.weight(x.shape[3], x.shape[3])).square().sum(4) * 0.1,
}
STEPS: dict[str, Step] = {
    "gelu": lambda x, new: x.gelu(),
    "silu": lambda x, new: x.silu(),
    "tanh": lambda x, new: x.tanh(),
    "hardswish": lambda x, new: x.hardswish(),
    "leaky relu": lambda x, new: x.leaky_relu(0.1),
    "softplus": lambda x, new: x.softplus(),
    "polynomial": lambda x, new: x * x * x * 0.1 + x * 0.7 - 0.3,
    "scale and shift": lambda x, new: x * new.per_channel() + new.per_channel(),
    "two scales": lambda x, new: x * (new.per_channel() * new.new(x.shape[3])),
    "scaled shift": lambda x, new: x + new.per_channel() * new.per_channel(),
    "outer product": lambda x, new: x - new.new(x.shape[2], 1) * new.new(x.shape[3]),
    "stored norm": lambda x, new: (x - new.per_channel()) * (new.per_channel() / (new.per_channel(0.1) + 1e-5).sqrt()),
    "gate": lambda x, new: x * (new.weight(*x.shape).sigmoid() * 1.5),
    "residual": lambda x, new: x + (new.weight(*x.shape) * 0.3 + new.per_channel()),
    "float32": lambda x, new: x.float() * 1.1,
}
# Each gives what it selects, and perhaps where that was. The gradient is taken of those that do not say where.
ENDINGS: dict[str, Callable[[Any], Any]] = {
    "pooling": lambda y: y.max_pool2d(2),
    "overlapping pooling": lambda y: y.max_pool2d(3, 2, padding=1),
    "pooling with indices": lambda y: y.max_pool2d(2, return_indices=True),
    "max of rows": lambda y: y.max(3),
    "max of channels": lambda y: y.max(1),
    "min of images": lambda y: y.min((2, 3)),
    "argmax": lambda y: (y.max(3), y.argmax(3)),
    "argmin": lambda y: (y.min(1), y.argmin(1)),
    "cummax": lambda y: y.cummax(3),
    "sort": lambda y: y[..., :4].sort(3),
    "top-k": lambda y: y[:, :, :4].topk(2, 2),
    "equality": lambda y: (copy := y.clone(), (y == copy).sum(2)),
    "threshold": lambda y: (most := y.max(2, keepdim=True), y >= most),
}


@dataclass(frozen=True)
class Graph:
    shape: tuple[int, int, int, int]
    steps: tuple[str, ...]
    ending: str
    layer: str = ""
    dtype: str = "float32"
    in_stages: bool = False  # whether the selected values are realized before anything else is asked for
    has_ties: bool = False

    @classmethod
    def random(cls, rng: random.Random) -> Graph:
        return cls(
            (rng.choice((2, 3, 8)), rng.choice((3, 8, 13, 16)), rng.choice((6, 12, 17)), rng.choice((8, 14, 19, 36))),
            tuple(rng.sample(list(STEPS), rng.randint(1, 2))),
            rng.choice(list(ENDINGS)),
            rng.choice(list(LAYERS)) * (rng.random() < 0.4),
            rng.choice(("float32", "float32", "float16", "bfloat16")),
            in_stages=rng.random() < 0.4,
            has_ties=rng.random() < 0.2,
        )

    def run(self, device: str, seed: int, stores_its_values: bool = False) -> list[np.ndarray]:
        """The results on one set of inputs. A program that stores the values that it compares never misses one."""
        new = Inputs(self, device, seed)
        x = LAYERS[self.layer](new.x, new) if self.layer else new.x
        y = functools.reduce(lambda x, step: STEPS[step](x, new), self.steps, x)
        results = ENDINGS[self.ending](y.contiguous() if stores_its_values else y)
        if isinstance(results, Tensor):
            results = results, *(results * new.new(*results.shape, least=1)).sum().gradient(*new.learned)
        if self.in_stages:
            results[0].realize()
        Tensor.realize(*results)
        return [_numbers(each) for each in results]


def _numbers(tensor: Tensor) -> np.ndarray:
    if tensor.dtype.fmt is None:
        return (np.frombuffer(tensor.bitcast("uint16").data(), "uint16").astype("uint32") << 16).view("float32")
    return tensor.numpy().ravel().astype("float32")
