"""Small layers over stored weights: every GGUF format that tinygrad unpacks, some that users write, and integers."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable

from tinygrad import Tensor, Variable, dtypes
from tinygrad.llm import gguf

GGML_TYPES = {
    "F32": 0, "F16": 1, "Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8, "Q4_K": 12, "Q5_K": 13,
    "Q6_K": 14, "IQ3_XXS": 18, "IQ3_S": 21, "IQ2_S": 22, "IQ4_XS": 23, "MXFP4": 39, "Q1_0": 41,
}  # fmt: skip
MAIN_FORMATS = "Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "F16"
Weights = Callable[[int, int], Tensor]  # from the rows and the blocks in a row


def ggml_weights(name: str, rows: int, blocks: int) -> Tensor:
    """A block of plain floats has 9 here, so that rows end in mid-vector."""
    return sized_weights(name, rows, blocks * gguf._GGML_QUANT.get(GGML_TYPES[name], (9,))[0])


def sized_weights(name: str, rows: int, terms: int) -> Tensor:
    """As tinygrad's app holds them."""
    kind = GGML_TYPES[name]
    weights, size = gguf._GGML_QUANT.get(kind) or (1, gguf._GGML_NATIVE[kind].itemsize)
    stored = Tensor.empty(rows * terms // weights * size, dtype=dtypes.uint8)
    return gguf.ggml_data_to_tensor(stored, rows * terms, kind).reshape(rows, -1).half()


def _nibbles_in_words(rows: int, blocks: int) -> Tensor:
    words = Tensor.empty(rows, blocks, 8, dtype=dtypes.uint32)
    codes = Tensor.stack(*((words >> shift) & 15 for shift in range(0, 32, 4)), dim=-1).reshape(rows, blocks, 64)
    return (codes.float() * Tensor.empty(rows, blocks, 1) / 64 - Tensor.empty(rows, blocks, 1)).reshape(rows, -1)


FORMATS: dict[str, Weights] = {
    **{name: functools.partial(ggml_weights, name) for name in GGML_TYPES},
    "nibbles in words": _nibbles_in_words,
    "a scale for each row": lambda n, k: Tensor.empty(n, 13 * k, dtype=dtypes.int8).float() * Tensor.empty(n, 1) / 64,
    "a zero for each row": lambda n, k: (Tensor.empty(n, 24 * k, dtype=dtypes.uint8).float() - Tensor.empty(n, 1)) / 64,
}


def _normed(w: Tensor, tokens: int) -> Tensor:
    x = Tensor.empty(w.shape[1])
    return ((x * ggml_weights("F32", 1, int(w.shape[1]))[0, : w.shape[1]]) @ w.T / Tensor.empty(1)).silu()


def _prompt(w: Tensor, tokens: int) -> Tensor:
    return Tensor.empty(tokens, w.shape[1])[: Variable("tokens", 1, tokens).bind(tokens - 1)] @ w.T


def _into_a_cache(w: Tensor, tokens: int) -> Tensor:
    values, at = Tensor.empty(2, w.shape[1]) @ w.T, Variable("at", 0, tokens).bind(1)
    cache = Tensor.empty(2, tokens + 2, w.shape[0], dtype=dtypes.half).realize()
    return cache[:, at : at + 2].assign(Tensor.stack(Tensor.empty(2, w.shape[0]), values).half())


def _experts(w: Tensor, tokens: int) -> Tensor:
    chosen = w.reshape(3, -1, w.shape[1])[Tensor.empty(2, dtype=dtypes.int)]
    return Tensor.empty(2, 1, w.shape[1]) @ chosen.transpose(1, 2)


def _routed_prompt(w: Tensor, tokens: int) -> Tensor:
    """Each token has two of three experts."""
    length = Variable("tokens", 1, tokens).bind(tokens - 1)
    chosen = w.reshape(3, -1, w.shape[1])[Tensor.empty(tokens, 2, dtype=dtypes.int)[:length]]
    return Tensor.empty(tokens, 1, 1, w.shape[1])[:length] @ chosen.transpose(2, 3)


USES: dict[str, Callable[[Tensor, int], Tensor]] = {  # the weights have a multiple of 6 rows
    "decoding": lambda w, t: Tensor.empty(w.shape[1]) @ w.T + Tensor.empty(w.shape[0]),
    "normed": _normed,
    "rotary": lambda w, t: Tensor.empty(w.shape[1]) @ w.reshape(3, -1, 2, w.shape[1]).transpose(1, 2).flatten(0, 2).T,
    "gated": lambda w, t: (lambda x: (x @ w[:3].T).relu() * (x @ w[3:6].T))(Tensor.empty(w.shape[1])),
    "batch": lambda w, t: (Tensor.empty(t, w.shape[1]) @ w.T).relu(),
    "prompt": _prompt,
    "into a cache": _into_a_cache,
    "experts": _experts,
    "routed prompt": _routed_prompt,
}


def _integers(*shape: int, dtype: str = "int8") -> Tensor:
    return Tensor.empty(*shape, dtype=dtype).int()


def _grouped_attention(m: int, n: int, k: int) -> Tensor:
    length = Variable("length", 0, n).bind(n - 1) + 1
    keys = Tensor.empty(1, 2, n + 1, k, dtype=dtypes.half)[:, :, :length].repeat_interleave(3, dim=1)
    return Tensor.empty(1, 6, 1, k) @ keys.transpose(2, 3)


OTHERS: dict[str, Callable[[int, int, int], Tensor]] = {
    "MatMulInteger": lambda m, n, k: (_integers(m, k, dtype="int32") @ (_integers(k, n) - _integers(n))).float() / 4,
    "bytes by bytes": lambda m, n, k: (_integers(m, k, dtype="uint8") - 3) @ _integers(n, k).T,
    "integer convolution": lambda m, n, k: _integers(1, k // 9 + 1, 5, m).conv2d(_integers(n, k // 9 + 1, 3, 3)),
    "integer vector": lambda m, n, k: _integers(m, 3 * k) @ _integers(3 * k, dtype="uint8"),
    "grouped attention": _grouped_attention,
    "causal mask": lambda m, n, k: Tensor.ones(Variable("length", 1, k).bind(k - 1), dtype=dtypes.int).cumsum(),
}


def layer(format_: str, use: str = "decoding", rows: int = 66, blocks: int = 3, tokens: int = 5) -> Tensor:
    return USES[use](FORMATS[format_](rows, blocks), tokens)


def random_kernel(rng: random.Random, only_weights: bool = False, is_tiny: bool = False) -> tuple[str, Tensor]:
    """A tiny one suits an emulator."""
    if not only_weights and rng.random() < 0.25:
        name, sizes = rng.choice(list(OTHERS)), [rng.choice((3, 7, 16, 21, 45, 64, 67, 150)) for _ in range(3)]
        return f"{name} {sizes}", OTHERS[name](*sizes)
    names = rng.choice([*FORMATS, *MAIN_FORMATS]), rng.choice(list(USES))
    sizes = [6 * rng.choice((1, 2, 3, 7, 12)), rng.choice((1, 2, 3, 5, 8, 11)), rng.choice((2, 5, 17, 32))]
    if is_tiny:
        sizes = [6 * rng.choice((1, 3)), 1 if "K" in names[0] or "IQ" in names[0] else 3, rng.choice((2, 3))]
    return f"{names} {sizes}", layer(*names, *sizes)
