"""Small kernels of every kind on odd and prime sizes, where a compiler's tails and masks go wrong."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable
from typing import Any

from tinygrad import Tensor, Variable, dtypes
from tinygrad.dtype import DType

Empty = Callable[..., Tensor]
Make = Callable[[Empty, int, int, int], Tensor]  # from two output sizes and a reduced one
SIZES = (3, 5, 7, 9, 12, 13, 15, 16, 21, 23, 27, 29, 30, 31)
LENGTHS = (*SIZES, 24, 40, 45, 61, 63, 75, 127)


def _in_place(empty: Empty, m: int, n: int, k: int) -> Tensor:
    total = empty(m, n)
    return total.assign(total * 2 + empty(m, k) @ empty(k, n))


def _symbolic(empty: Empty, m: int, n: int, k: int) -> Tensor:
    length = Variable("length", 1, k).bind(k - 1)
    return empty(m, k)[:, :length] @ empty(k, n)[:length]


def _into_a_slice(empty: Empty, m: int, n: int, k: int) -> Tensor:
    return empty(m + 2, n + 3).realize()[1:-1, 2:-1].assign(empty(m, n, k).max(2))


def _pooled(empty: Empty, m: int, n: int, k: int) -> Tensor:
    pooled = empty(1, 3, m, n).max_pool2d((3, 3), stride=1, padding=1)
    assert isinstance(pooled, Tensor)
    return pooled


PRODUCTS: dict[str, Make] = {  # those that tensor cores can take
    "matmul": lambda e, m, n, k: e(m, k) @ e(n, k).T,
    "matmul with bias": lambda e, m, n, k: (e(m, k) @ e(k, n) + e(n)).relu(),
    "matmul of sums": lambda e, m, n, k: (e(m, k) + 1) @ (e(k, n) - e(k, 1)),
    "masked matmul": lambda e, m, n, k: e(m, k).tril() @ (e(k, n) > 0).where(e(k, n), 1),
    "padded matmul": lambda e, m, n, k: e(m, k - 2).pad((1, 1), value=2) @ e(k, n),
    "batched matmul": lambda e, m, n, k: e(2, m, k) @ e(2, k, n),
    "matmul in place": _in_place,
    "comparison": lambda e, m, n, k: e(m, k) @ e(k, n) > 3,
    "convolution": lambda e, m, n, k: e(1, k, 3, m).conv2d(e(n, k, 1, 3), padding=(1, 1, 0, 0)),
    "two sums": lambda e, m, n, k: (e(m, k) @ e(k, n)).relu() + e(m, k + 2) @ e(k + 2, n),
    "max of sums": lambda e, m, n, k: (e(m, k) @ e(k, n)).max(1),
}
KINDS: dict[str, Make] = {
    "sum": lambda e, m, n, k: e(m, k).sum(1),
    "column sum": lambda e, m, n, k: e(k, m).sum(0),
    "sum of two axes": lambda e, m, n, k: e(n, m, k).sum((0, 2)),
    "padded sum": lambda e, m, n, k: (e(m, k).pad((2, 2)) + 1).sum(1),
    "running sum": lambda e, m, n, k: e(m, k).cumsum(1),
    "max": lambda e, m, n, k: e(m, k).max(1),
    "min": lambda e, m, n, k: e(m, k).min(1),
    "argmax": lambda e, m, n, k: e(m, k).argmax(1),
    "count": lambda e, m, n, k: (e(m, k) > 2).cast(e(1).dtype).sum(1),
    "count of zeros": lambda e, m, n, k: (e(m, k) == 0).sum(1),
    "all": lambda e, m, n, k: (e(m, k) < 100).all(1),
    "hinge": lambda e, m, n, k: (e(m, k) - 1).relu().sum(1),
    "product": lambda e, m, n, k: e(m, k).prod(1),
    "softmax sum": lambda e, m, n, k: (e(m, k) - e(m, 1)).exp().sum(1),
    "weighted by position": lambda e, m, n, k: (e(m, k) + Tensor.arange(k)).max(1),
    "pooling": _pooled,
    "depthwise": lambda e, m, n, k: e(1, m, 5, n).conv2d(e(m, 1, 3, 3), groups=m, stride=2, padding=1),
    "gather": lambda e, m, n, k: e(k, n)[Tensor.empty(m, dtype=dtypes.int)],
    "transpose": lambda e, m, n, k: e(m, k).T * 2 + e(m),
    "join": lambda e, m, n, k: e(m, k).cat(e(m, n).flip(1), dim=1) + 1,
    "into a slice": _into_a_slice,
    "symbolic": _symbolic,
    **PRODUCTS,
}


def _symbolic_rows(empty: Empty, m: int, n: int, k: int) -> Tensor:
    rows, columns = Variable("rows", 1, m).bind(m - 1), Variable("columns", 1, n).bind(n // 2)
    return empty(2, m, k)[:, :rows] @ empty(2, n, k)[:, :columns].transpose(1, 2)


def _symbolic_attention(empty: Empty, m: int, n: int, k: int) -> Tensor:
    length = Variable("length", 1, k).bind(k - 1)
    return (empty(m, k)[:, :length] / 64 - 1).sigmoid() @ empty(k, n)[:length]


def _gated(empty: Empty, m: int, n: int, k: int) -> Tensor:
    x = empty(m, k)
    return (x @ empty(n, k).T).relu() + x @ empty(n, k).T


def _quantised(empty: Empty, m: int, n: int, k: int) -> Tensor:
    """In blocks with a scale each, as in a GGUF file."""
    x = empty(m, k // 8 * 8 + 8)
    weights = Tensor.empty(n, k // 8 + 1, 8, dtype=dtypes.int8).cast(x.dtype) / 128 * empty(n, k // 8 + 1, 1)
    return x @ weights.reshape(n, -1).T


def _gradient(x: Tensor, layer: Callable[[Tensor], Any]) -> Tensor:
    y = layer(x)
    return y.gradient(x, gradient=Tensor.empty(y.shape, dtype=y.dtype))[0]


def _convolution_gradient(empty: Empty, m: int, n: int, k: int) -> Tensor:
    """The sizes also choose the window, its stride, its dilation and the groups."""
    groups, dilation = 1 + k % 5 // 4, 1 + k % 3 // 2
    weights = empty(groups * (k // 4 + 1), 3, 1 + m % 3, 1 + n % 4)
    x = empty(2, 3 * groups, 4 + m % 13, 6 + n % 37)
    return _gradient(x, lambda x: x.conv2d(weights, None, groups, (1 + n % 2, 1 + k % 4), dilation, padding=m % 2))


def _pooling_gradient(empty: Empty, m: int, n: int, k: int) -> Tensor:
    pool, window, stride = Tensor.max_pool2d if k % 4 else Tensor.avg_pool2d, 2 + k % 2, 1 + k % 3
    return _gradient(empty(1, 3, m, n), lambda x: pool(x, (window, window), stride, padding=m % 2))


def _depthwise_block(empty: Empty, m: int, n: int, k: int) -> Tensor:
    """The sizes also choose the window, its stride, dilation and padding, the layouts, and what is fused around it."""
    channels, window, dilation = 2 + k % 19, (1 + k % 4, 2 + (m + n) % 6), 1 + m % 5 // 4
    height, width = m % 23 + 7, n + 12
    x = empty(2, height, width, channels).permute(0, 3, 1, 2) if k % 3 == 0 else empty(2, channels, height, width)
    x = (x * empty(channels, 1, 1)).relu() if n % 3 == 0 else x
    filters = channels * (1 + n % 7 // 6)
    y = x.conv2d(empty(filters, 1, *window), None, channels, (1 + m % 2, 1 + n % 4 % 3), dilation, (k % 3, 2, m % 3, 1))
    y = (y + empty(*y.shape)).relu()
    return y.permute(0, 2, 3, 1).contiguous() if k % 2 else y


def _transposed_convolution(empty: Empty, m: int, n: int, k: int) -> Tensor:
    """In one or two dimensions. The sizes also choose the window, its stride, dilation and padding, and the groups."""
    groups, dilation, last = 1 + k % 5 // 4, 1 + m % 7 // 5, -1 - k % 2
    image, window, stride = (3 + m % 5, 4 + n % 41), (2 + m % 3, 2 + (n + k) % 8), (1 + n % 2, 2 + (m + k) % 4)
    x, weights = (
        empty(1 + m % 2, groups * (k % 7 + 1), *image[last:]),
        empty(groups * (k % 7 + 1), m % 11 + 1, *window[last:]),
    )
    return x.conv_transpose2d(weights, None, groups, stride[last:], dilation, m % 2, n % 3 // 2).relu()


def _indices(*shape: int, dtype: DType = dtypes.int) -> Tensor:
    return Tensor.empty(*shape, dtype=dtype)


def _scattered(empty: Empty, m: int, n: int, k: int) -> Tensor:
    """The sizes also choose the reduction, the axis, and the type of the indices."""
    how: Any = ("sum", "amax", "amin", "mean")[(m + k) % 4]
    to = _indices(k, n, dtype=dtypes.long if n % 3 else dtypes.int)
    if n % 4 == 3:
        return empty(n, m).scatter_reduce(1, to.T, empty(n, k), how, include_self=k % 3 > 0)
    return empty(m, n).scatter_reduce(0, to, empty(k, n), how, include_self=k % 3 > 0)


def _equal_pairs(empty: Empty, m: int, n: int, k: int) -> Tensor:
    """As a sort counts the earlier elements that equal each one."""
    x = empty(m, k)
    return ((x.unsqueeze(1) == x.unsqueeze(2)) & Tensor.ones(k, k, dtype=dtypes.bool, buffer=False).tril()).sum(2)


SPARSE: dict[str, Make] = {  # most of their terms are needless
    "embedding gradient": lambda e, m, n, k: _gradient(e(m, n), lambda table: table[_indices(k)]),
    "scatter": _scattered,
    "overwriting scatter": lambda e, m, n, k: e(m, n).scatter(0, _indices(12 + k % 8, n), e(12 + k % 8, n)),
    "gather by two indices": lambda e, m, n, k: e(k, n, 9)[_indices(m), :, _indices(m)],
    "running sum of columns": lambda e, m, n, k: e(k, m).cumsum(0) + e(m),
    "running sum of exponentials": lambda e, m, n, k: (
        Tensor.ones(k, k, dtype=dtypes.bool, buffer=False).tril().where(e(m, 1, k) - e(m, k, 1), -math.inf).exp().sum(2)
    ),
    "reflection": lambda e, m, n, k: e(m, n, k).pad((2, 1, 1, 2), mode="reflect"),
    "plain transpose": lambda e, m, n, k: e(2, k, m + 16).transpose(1, 2).contiguous(),
    "resize": lambda e, m, n, k: e(m, k)[:, (Tensor.arange(k + n) * (k / (k + n))).int()],
    "resize gradient": lambda e, m, n, k: _gradient(e(1, n, m), lambda x: x.interpolate((k,))),
    "equal pairs": _equal_pairs,
    "places of values": lambda e, m, n, k: ((e(m, 1, k) == e(m, n, 1)) * Tensor.arange(k)).sum(2),
}
LAYERS: dict[str, Make] = {  # these are for recipes
    **SPARSE,
    "strided convolution": lambda e, m, n, k: e(2, k // 9 + 1, 7, m).conv2d(
        e(n, k // 9 + 1, 3, 3), stride=2, padding=1
    ),
    "grouped convolution": lambda e, m, n, k: e(1, 9, m, 6).conv2d(e(3 * n, 3, 3, 2), groups=3, dilation=2, padding=2),
    "padded output": lambda e, m, n, k: e(1, k, 3, m).conv2d(e(n, k, 1, 1)).relu().pad((1, 2, 1, 0)).contiguous(),
    "transposed output": lambda e, m, n, k: (e(3, m, k) @ e(3, k, n)).permute(2, 0, 1).contiguous(),
    "attention": lambda e, m, n, k: (e(2, m, k) / 64).sigmoid() @ e(2, k, n),
    "gate for all heads": lambda e, m, n, k: e(5, m, k) * (e(m, 1) * e(k) / 64).sigmoid(),
    "gated": _gated,
    "int8 weights": _quantised,
    "matrix times vector": lambda e, m, n, k: (e(m, 4 * k) * e(4 * k)).sum(1) + e(m),
    "experts": lambda e, m, n, k: (e(4, n, 2 * k)[e(m, dtype=dtypes.int)] * e(m, 1, 2 * k)).sum(2) + e(n),
    "layer norm": lambda e, m, n, k: ((e(m, k) - e(m, 1)) / 64).square().mean(1).sqrt(),
    "symbolic rows": _symbolic_rows,
    "symbolic attention": _symbolic_attention,
    "convolution gradient": _convolution_gradient,
    "pooling gradient": _pooling_gradient,
    "resize": lambda e, m, n, k: e(m, 5, n).interpolate((k,), mode="nearest") * e(k),
    "channel norm": lambda e, m, n, k: ((e(3, m, n) - e(3, 1, n)) / e(m, 1)).transpose(1, 2).contiguous(),
    "depthwise block": _depthwise_block,
    "transposed convolution": _transposed_convolution,
}


def make(kind: str, dtype: DType, m: int, n: int, k: int) -> Tensor:
    return (KINDS | LAYERS)[kind](functools.partial(Tensor.empty, dtype=dtype), m, n, k)


def random_kernel(rng: random.Random, tensor_cores: bool) -> tuple[str, Tensor]:
    kind = rng.choice(list(PRODUCTS if tensor_cores else KINDS))
    dtype = dtypes.half if tensor_cores else rng.choice((dtypes.float, dtypes.float, dtypes.half, dtypes.int))
    m, n, k = *rng.choices(SIZES, k=2), rng.choice((*SIZES[2:], 24, 40) if tensor_cores else LENGTHS)
    return f"{kind} {dtype.name} {m}x{n}/{k}", make(kind, dtype, m, n, k)


def random_kernel_for_recipes(rng: random.Random, with_bfloat16: bool) -> tuple[str, Tensor]:
    """One axis is often long enough for several blocks."""
    kind = rng.choice([*KINDS, *PRODUCTS, *LAYERS, *LAYERS, *LAYERS])
    dtype = rng.choice((dtypes.float, dtypes.float, dtypes.half, dtypes.bfloat16 if with_bfloat16 else dtypes.float))
    sizes = [*rng.choices(SIZES, k=2), rng.choice(LENGTHS)]
    sizes[rng.randrange(3)] = rng.choice((*LENGTHS[-8:], 64, 67, 129, 150, 257, 301))
    return f"{kind} {dtype.name} {sizes[0]}x{sizes[1]}/{sizes[2]}", make(kind, dtype, *sizes)
