"""BERT (Devlin et al., 2018): the encoder in inference, and MLPerf's pretraining step."""

from __future__ import annotations

from collections.abc import Callable

from tinygrad import Tensor, dtypes, nn

from autotune.workloads.models import ModelSpec
from autotune.workloads.models.layers import Model, Values, embedding, layer_norm, linear, training

VOCABULARY, POSITIONS, SEGMENTS, MASKED, EPS, DROPOUT = 30522, 512, 2, 76, 1e-12, 0.1
# A constant is part of a kernel's key. tinygrad's own BERT rounds it this way, and its users must hit.
ROOT_TWO = 1.41421


def base(values: Values, spec: ModelSpec) -> Model:
    return _build(values, spec, width=768, heads=12, depth=12)


def large(values: Values, spec: ModelSpec) -> Model:
    return _build(values, spec, width=1024, heads=16, depth=24)


def _gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (1.0 + (x / ROOT_TWO).erf())


def _block(values: Values, width: int, heads: int) -> Callable[[Tensor, Tensor], Tensor]:
    query, key, value, mix = (linear(values, width, width) for _ in range(4))
    widen, narrow = linear(values, width, 4 * width), linear(values, 4 * width, width)
    after_attention, after_mlp = layer_norm(values, width, EPS), layer_norm(values, width, EPS)

    def block(x: Tensor, mask: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        q, k, v = (f(x).reshape(batch, tokens, heads, -1).transpose(1, 2) for f in (query, key, value))
        attended = q.scaled_dot_product_attention(k, v, mask, DROPOUT).transpose(1, 2).reshape(x.shape)
        x = after_attention(mix(attended).dropout(DROPOUT) + x)
        return after_mlp(narrow(_gelu(widen(x)).contiguous()).dropout(DROPOUT) + x)

    return block


def _build(values: Values, spec: ModelSpec, width: int, heads: int, depth: int) -> Model:
    batch, tokens = spec.batch, spec.tokens
    words, places, segments = (embedding(values, n, width) for n in (VOCABULARY, POSITIONS, SEGMENTS))
    norm = layer_norm(values, width, EPS)
    blocks = [_block(values, width, heads) for _ in values.blocks(depth)]

    def encode(ids: Tensor, visible: Tensor, segment_ids: Tensor) -> Tensor:
        mask = (1.0 - visible.reshape(batch, 1, 1, tokens)) * -10000.0
        x = words(ids) + places(Tensor.arange(tokens).reshape(1, -1).expand(batch, -1)) + segments(segment_ids)
        x = norm(x).dropout(DROPOUT)
        for block in blocks:
            x = block(x, mask)
        return x

    inputs = [values.ints(batch, tokens, low=low, high=high) for low, high in ((0, VOCABULARY), (1, 2), (0, SEGMENTS))]
    if not spec.train:
        return Model(encode, tuple(inputs))

    transform, transform_norm = linear(values, width, width), layer_norm(values, width, EPS)
    word_bias = values.parameter(VOCABULARY, spread=0.02)
    pool, follows = linear(values, width, width), linear(values, width, 2)

    def loss(
        ids: Tensor, visible: Tensor, segment_ids: Tensor, hidden: Tensor, answers: Tensor, order: Tensor
    ) -> Tensor:
        encoded = encode(ids, visible, segment_ids)
        masked = (Tensor.arange(tokens) == hidden.unsqueeze(2)) @ encoded
        logits = transform_norm(_gelu(transform(masked))) @ words.weight.T + word_bias
        word_loss = logits.cast(dtypes.float32).sparse_categorical_crossentropy(answers, ignore_index=0)
        return word_loss + follows(pool(encoded[:, 0]).tanh()).float().sparse_categorical_crossentropy(order)

    inputs += [values.ints(batch, MASKED, low=0, high=high) for high in (tokens, VOCABULARY)]
    optimizer = nn.optim.LAMB(values.parameters, lr=1e-4, weight_decay=0.01)
    return Model(training(optimizer, loss), (*inputs, values.ints(batch, low=0, high=2)))
