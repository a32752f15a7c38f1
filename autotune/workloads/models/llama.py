"""Llama 3.2 1B (Meta, 2024): a prefill of the prompt, then decode steps at a symbolic position."""

from __future__ import annotations

from collections.abc import Callable

from tinygrad import Tensor, UOp, Variable

from autotune.workloads.models import ModelSpec
from autotune.workloads.models.layers import Model, Values, embedding, linear, rms_norm, rotate_pairs

WIDTH, HIDDEN, HEADS, KV_HEADS, DEPTH, VOCABULARY, EPS = 2048, 8192, 32, 8, 16, 128256, 1e-5
HEAD = WIDTH // HEADS
DECODE_STEPS, LEAST_CONTEXT = 32, 1024


def _block(values: Values, batch: int, context: int) -> Callable[[Tensor, int | UOp, Tensor], Tensor]:
    query, mix = (linear(values, WIDTH, WIDTH, bias=False) for _ in range(2))
    key, value = (linear(values, WIDTH, KV_HEADS * HEAD, bias=False) for _ in range(2))
    gate, up = (linear(values, WIDTH, HIDDEN, bias=False) for _ in range(2))
    down = linear(values, HIDDEN, WIDTH, bias=False)
    attention_norm, mlp_norm = rms_norm(values, WIDTH, EPS), rms_norm(values, WIDTH, EPS)
    cache = values.floats(2, batch, KV_HEADS, context, HEAD)

    def block(x: Tensor, start: int | UOp, turns: Tensor) -> Tensor:
        tokens, normed = x.shape[1], attention_norm(x)
        q, k, v = (f(normed).reshape(batch, tokens, -1, HEAD).transpose(1, 2) for f in (query, key, value))
        cache[:, :, :, start : start + tokens].assign(Tensor.stack(rotate_pairs(k, turns), v)).realize()
        keys, seen = (cache[index, :, :, : start + tokens] for index in range(2))
        attended = rotate_pairs(q, turns).scaled_dot_product_attention(
            keys, seen, is_causal=bool(tokens != 1), enable_gqa=True
        )
        x = x + mix(attended.transpose(1, 2).reshape(x.shape))
        normed = mlp_norm(x)
        return (x + down(gate(normed).silu() * up(normed))).contiguous()

    return block


def build(values: Values, spec: ModelSpec) -> Model:
    context = max(LEAST_CONTEXT, 2 * spec.tokens)
    words, norm = embedding(values, VOCABULARY, WIDTH), rms_norm(values, WIDTH, EPS)
    blocks = [_block(values, spec.batch, context) for _ in range(DEPTH)]
    turns, token = values.floats(context, HEAD // 2, 2), values.ints(spec.batch, 1, low=0, high=VOCABULARY)

    def next_logits(ids: Tensor, start: int | UOp = 0) -> Tensor:
        x = words(ids).contiguous()
        for block in blocks:
            x = block(x, start, turns[start : start + ids.shape[1]])
        return norm(x[:, -1]) @ words.weight.T

    def decode() -> Tensor:
        return next_logits(token, Variable("start_pos", 1, context - 1).bind(spec.tokens))

    return Model(next_logits, (values.ints(spec.batch, spec.tokens, low=0, high=VOCABULARY),), decode, DECODE_STEPS)
