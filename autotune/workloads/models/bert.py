"""The BERT encoder (Devlin et al., 2018), in inference."""

from __future__ import annotations

from collections.abc import Callable

from tinygrad import Tensor

from autotune.workloads.models.layers import Model, Values, embedding, layer_norm, linear

VOCABULARY, POSITIONS, SEGMENTS, EPS = 30522, 512, 2, 1e-12
# A constant is part of a kernel's key. tinygrad's own BERT rounds it this way, and its users must hit.
ROOT_TWO = 1.41421


def _block(values: Values, width: int, heads: int) -> Callable[[Tensor, Tensor], Tensor]:
    query, key, value, mix = (linear(values, width, width) for _ in range(4))
    widen, narrow = linear(values, width, 4 * width), linear(values, 4 * width, width)
    after_attention, after_mlp = layer_norm(values, width, EPS), layer_norm(values, width, EPS)

    def block(x: Tensor, mask: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        q, k, v = (f(x).reshape(batch, tokens, heads, -1).transpose(1, 2) for f in (query, key, value))
        attended = q.scaled_dot_product_attention(k, v, mask).transpose(1, 2).reshape(x.shape)
        x = after_attention(mix(attended) + x)
        wide = widen(x)
        activated = wide * 0.5 * (1.0 + (wide / ROOT_TWO).erf())
        return after_mlp(narrow(activated.contiguous()) + x)

    return block


def build(values: Values, batch: int, tokens: int, width: int = 768, heads: int = 12, depth: int = 12) -> Model:
    words, places, segments = (embedding(values, n, width) for n in (VOCABULARY, POSITIONS, SEGMENTS))
    norm = layer_norm(values, width, EPS)
    blocks = [_block(values, width, heads) for _ in range(depth)]

    def forward(ids: Tensor, visible: Tensor, segment_ids: Tensor) -> Tensor:
        mask = (1.0 - visible.reshape(batch, 1, 1, tokens)) * -10000.0
        x = norm(words(ids) + places(Tensor.arange(tokens).reshape(1, -1).expand(batch, -1)) + segments(segment_ids))
        for block in blocks:
            x = block(x, mask)
        return x

    ranges = ((0, VOCABULARY), (1, 2), (0, SEGMENTS))
    return Model(forward, tuple(values.ints(batch, tokens, low=low, high=high) for low, high in ranges))
