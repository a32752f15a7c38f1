"""Random layers of the kinds that models have, large enough to time. Their defaults take up to some milliseconds."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable
from typing import Any

from tinygrad import Tensor, Variable, dtypes

from tests import odd_kernels, packed_kernels

_ELEMENTS, _TERMS = (3e4, 1.5e6), (1e5, 2e7)  # the range of a layer's work: in passes over memory, and in products
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": lambda x: x,
    "relu": Tensor.relu,
    "relu6": Tensor.relu6,
    "silu": Tensor.silu,
    "gelu": Tensor.gelu,
    "erf": Tensor.erf,
}


class Draw:
    """The random choices of one layer. `notes` describes them."""

    def __init__(self, rng: random.Random) -> None:
        self.rng, self.notes = rng, list[str]()
        self.dtype = self.choice(*[dtypes.float32] * 6, dtypes.float16, dtypes.float16, dtypes.bfloat16)

    def choice(self, *options: Any) -> Any:
        chosen = self.rng.choice(options)
        self.notes.append(str(chosen).removeprefix("dtypes."))
        return chosen

    def sizes(self, count: int, work: tuple[float, float], per: float = 1) -> list[int]:
        """Their product is the work over `per`. Half are round numbers, and some are tiny."""
        shares = [self.rng.uniform(0.1, 1) for _ in range(count)]
        total = max(2.0, math.exp(self.rng.uniform(*map(math.log, work))) / per)
        sizes = [max(1, round(total ** (share / sum(shares)))) for share in shares]
        return [round(n / unit) * unit if n >= (unit := self.rng.choice((1, 1, 4, 16))) else n for n in sizes]

    def empty(self, *shape: int) -> Tensor:
        self.notes.append("x".join(map(str, shape)))
        return Tensor.empty(*shape, dtype=self.dtype)

    def matrix(self, *shape: int) -> Tensor:
        if self.choice("", "transposed"):
            return self.empty(*shape[:-2], shape[-1], shape[-2]).transpose(-1, -2)
        return self.empty(*shape)

    def activated(self, x: Tensor) -> Tensor:
        return _ACTIVATIONS[self.choice("plain", "plain", *_ACTIVATIONS)](x)

    def gradient(self, y: Tensor, *inputs: Tensor) -> Tensor:
        return y.gradient(inputs[self.choice(*range(len(inputs)))], gradient=Tensor.empty(y.shape, dtype=y.dtype))[0]


def product(draw: Draw) -> Tensor:
    m, n, k = draw.sizes(3, _TERMS)
    return draw.activated(draw.matrix(m, k) @ draw.matrix(k, n) + draw.empty(n))


def skinny_product(draw: Draw) -> Tensor:
    few = draw.rng.choice((1, 1, 1, 2, 3, 4, 6))
    sizes = [few, *draw.sizes(2, (1e5, 5e6), few)]
    m, n, k = draw.rng.choice((sizes, sizes, sizes[::-1], [sizes[1], few, sizes[2]]))
    return draw.activated(draw.matrix(m, k) @ draw.matrix(k, n))


def batched_product(draw: Draw) -> Tensor:
    batch, m, n, k = draw.sizes(4, _TERMS)
    y = draw.matrix(batch, m, k) @ draw.matrix(batch, k, n)
    return y.permute(draw.choice((0, 1, 2), (0, 1, 2), (1, 0, 2), (2, 1, 0))).contiguous()


def attention(draw: Draw) -> Tensor:
    heads, queries, keys, width = draw.sizes(4, _TERMS)
    queries, length = draw.rng.choice((1, queries, queries)), Variable("length", 1, keys + 1).bind(keys // 2 + 1)
    k, v = (draw.empty(heads, keys + 1, width) for _ in range(2))
    k, v = (k[:, :length], v[:, :length]) if draw.choice("", "symbolic") else (k, v)
    return draw.empty(heads, queries, width).scaled_dot_product_attention(k, v)


def convolution(draw: Draw, is_depthwise: bool = False, of_gradient: bool = False) -> Tensor:
    rank, taps, stride = draw.choice(1, 2, 2, 2), draw.choice(1, 2, 3, 3, 3, 5, 7), draw.choice(1, 1, 1, 2, 2, 4)
    dilation, batch = draw.choice(1, 1, 1, 2), draw.rng.choice((1, 1, 2, 8))
    work = (1e5, 4e6) if is_depthwise or of_gradient else _TERMS
    if is_depthwise:
        (groups, *sides), inputs, outputs = draw.sizes(1 + rank, work, batch * taps**rank), 1, 1
    else:
        groups = draw.choice(1, 1, 1, 4)
        inputs, outputs, *sides = draw.sizes(2 + rank, work, batch * groups * taps**rank)
    padding = draw.choice(0, taps // 2, taps // 2) * dilation
    x = draw.empty(batch, groups * inputs, *((n - 1) * stride + 1 + (taps - 1) * dilation - 2 * padding for n in sides))
    weights = draw.empty(groups * outputs, inputs, *[taps] * rank)
    y = x.conv2d(weights, Tensor.empty(groups * outputs, dtype=draw.dtype), groups, stride, dilation, padding)
    return draw.gradient(y, x, weights) if of_gradient else draw.activated(y)


def transposed_convolution(draw: Draw) -> Tensor:
    rank, taps, stride = draw.choice(1, 2), draw.choice(2, 3, 4), draw.choice(1, 2, 2)
    inputs, outputs, *sides = draw.sizes(2 + rank, _TERMS, (taps * stride) ** rank)
    return draw.empty(1, inputs, *sides).conv_transpose2d(draw.empty(inputs, outputs, *[taps] * rank), stride=stride)


def pooling(draw: Draw) -> Tensor:
    pool, taps, stride = draw.choice("max_pool2d", "avg_pool2d"), draw.choice(2, 3, 3, 5), draw.choice(1, 2, 2)
    channels, *sides = draw.sizes(3, _ELEMENTS, taps)
    x = draw.empty(1, channels, *(n + taps for n in sides))
    y = getattr(x, pool)((taps, taps), stride, padding=draw.choice(0, 1))
    return draw.gradient(y, x) if draw.choice("", "", "gradient") else y


def norm(draw: Draw) -> Tensor:
    x, axis = draw.empty(*draw.sizes(3, _ELEMENTS)), draw.choice(-1, -1, -1, 1, 0, (0, 2))
    y = getattr(x, draw.choice("layernorm", "softmax", "log_softmax"))(axis)
    return draw.gradient(y, x) if draw.choice("", "", "gradient") else y


def reduction(draw: Draw) -> Tensor:
    x, name = draw.empty(*draw.sizes(3, _ELEMENTS)), draw.choice("sum", "sum", "max", "var", "argmax", "cumsum")
    x = x.cast(dtypes.int32) if name == "sum" and draw.choice("", "", "integers") else x
    axes = (0, 1, 2) if name in ("argmax", "cumsum") else (0, 1, 2, 2, (0, 2), (0, 1), None)
    return getattr(x[:8] if name == "cumsum" else x, name)(draw.choice(*axes))


def elementwise(draw: Draw) -> Tensor:
    a, b, c = draw.sizes(3, _ELEMENTS)
    x = draw.empty(a, b, c)
    forms: dict[str, Callable[[], Tensor]] = {
        "add": lambda: x + draw.empty(a, b, c),
        "scale": lambda: x * draw.empty(b, 1) + draw.empty(c),
        "permute": lambda: x.permute(draw.choice((0, 2, 1), (1, 0, 2), (2, 0, 1))) * 2,
        "pad": lambda: x.pad((1, 2, 1, 0)) + 1,
        "join": lambda: x.cat(draw.empty(a, b, c), dim=draw.choice(0, 1, 2)),
        "every other": lambda: x[..., ::2] * 2,
        "rotary": lambda: Tensor.stack(x * draw.empty(b, c), x.flip(2) * 2, dim=-1),
        "gather": lambda: x[Tensor.empty(a, dtype=dtypes.int32)] + 1,
        "cast": lambda: (x * 3).cast(draw.choice(dtypes.int8, dtypes.int32, dtypes.float16, dtypes.float64)),
        "adam": lambda: x - draw.empty(a, b, c) / (draw.empty(a, b, c).sqrt() + 1e-3),
        "upsample": lambda: x[: a // 4 + 1].interpolate((2 * b, 2 * c), draw.choice("nearest", "linear")),
        "sine": lambda: x.sin() * x.log(),
        "dropout": lambda: (
            (Tensor.empty(a, b, c, dtype=dtypes.uint64).threefry(Tensor.empty(1, dtype="uint64")) > 9) * x
        ),
    }
    y = forms[draw.choice(*forms)]()
    return (draw.activated(y) if dtypes.is_float(y.dtype) else y).contiguous()


def quantised(draw: Draw) -> Tensor:
    format_, use = draw.choice(*packed_kernels.FORMATS, *packed_kernels.MAIN_FORMATS), draw.choice(*packed_kernels.USES)
    in_a_block = int(packed_kernels.FORMATS[format_](1, 1).shape[1])
    rows, blocks = draw.sizes(2, (5e4, 1e6), 6 * in_a_block)
    return packed_kernels.layer(format_, use, draw.choice(6 * rows), draw.choice(blocks), draw.choice(2, 5, 17))


def integers(draw: Draw) -> Tensor:
    name = draw.choice(*list(packed_kernels.OTHERS)[:5])
    return packed_kernels.OTHERS[name](*draw.choice(draw.sizes(3, (1e5, 5e6))))


def odd(draw: Draw) -> Tensor:
    name = draw.choice(*odd_kernels.KINDS, *odd_kernels.LAYERS)
    return odd_kernels.make(name, draw.dtype, *draw.choice([n + 3 for n in draw.sizes(3, (1e5, 5e6))]))


LAYERS: dict[str, Callable[[Draw], Tensor]] = {
    **{each.__name__: each for each in (product, skinny_product, batched_product, attention, transposed_convolution)},
    "convolution": convolution,
    "depthwise": functools.partial(convolution, is_depthwise=True),
    "convolution_gradient": functools.partial(convolution, of_gradient=True),
    "depthwise_gradient": functools.partial(convolution, is_depthwise=True, of_gradient=True),
    **{each.__name__: each for each in (pooling, norm, reduction, elementwise, quantised, integers, odd)},
}


def random_layer(name: str, seed: int) -> tuple[str, Tensor]:
    draw = Draw(random.Random(f"{name} {seed}"))
    tensor = LAYERS[name](draw)
    return " ".join(filter(None, [name, *draw.notes])), tensor
