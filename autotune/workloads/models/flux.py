"""Flux-schnell's flow transformer (Black Forest Labs, 2024): one denoising step of a 512x512 image."""

from __future__ import annotations

import math
from collections.abc import Callable

from tinygrad import Tensor, dtypes

from autotune.workloads.models import ModelSpec
from autotune.workloads.models.layers import Layer, Model, Values, linear, rms_norm, rotate_pairs

WIDTH, HEADS, DOUBLE_BLOCKS, SINGLE_BLOCKS, EPS = 3072, 24, 19, 38, 1e-6
IMAGE_TOKENS, PATCH, TEXT_WIDTH, SUMMARY_WIDTH, TIME_WIDTH = 1024, 64, 4096, 768, 256
HEAD = WIDTH // HEADS
Heads = tuple[Tensor, Tensor, Tensor]


def _mlp(values: Values, features_in: int, hidden: int, activate: Layer) -> Layer:
    first, second = linear(values, features_in, hidden), linear(values, hidden, WIDTH)
    return lambda x: second(activate(first(x)))


def _modulation(values: Values, parts: int) -> Callable[[Tensor], list[Tensor]]:
    project = linear(values, WIDTH, parts * WIDTH)
    return lambda condition: project(condition.silu()).unsqueeze(1).chunk(parts, dim=-1)


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return (1 + scale) * x.layernorm(eps=EPS) + shift


def _heads(values: Values) -> Callable[[Tensor], Heads]:
    query_norm, key_norm = rms_norm(values, HEAD, EPS), rms_norm(values, HEAD, EPS)

    def split(joined: Tensor) -> Heads:
        parts = joined.reshape(*joined.shape[:2], 3, HEADS, HEAD).permute(2, 0, 3, 1, 4)
        return query_norm(parts[0]), key_norm(parts[1]), parts[2]

    return split


def _attend(q: Tensor, k: Tensor, v: Tensor, turns: Tensor) -> Tensor:
    return rotate_pairs(q, turns).scaled_dot_product_attention(rotate_pairs(k, turns), v).transpose(1, 2).flatten(2)


class _Stream:
    """The text's or the image's half of a double block."""

    def __init__(self, values: Values) -> None:
        self.modulation, self.project, self.split = (
            _modulation(values, 6),
            linear(values, WIDTH, 3 * WIDTH),
            _heads(values),
        )
        self.mix, self.mlp = linear(values, WIDTH, WIDTH), _mlp(values, WIDTH, 4 * WIDTH, Tensor.gelu)

    def begin(self, x: Tensor, condition: Tensor) -> tuple[Heads, Layer]:
        """Its share of the joint attention's input, and what it does with its share of the output."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)

        def finish(attended: Tensor) -> Tensor:
            mixed = x + gate * self.mix(attended)
            return mixed + mlp_gate * self.mlp(_modulate(mixed, mlp_shift, mlp_scale))

        return self.split(self.project(_modulate(x, shift, scale))), finish


def _double_block(values: Values) -> Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
    text_stream, image_stream = _Stream(values), _Stream(values)

    def block(text: Tensor, image: Tensor, condition: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        text_heads, finish_text = text_stream.begin(text, condition)
        image_heads, finish_image = image_stream.begin(image, condition)
        q, k, v = (ours.cat(theirs, dim=2) for ours, theirs in zip(text_heads, image_heads))
        attended = _attend(q, k, v, turns)
        return finish_text(attended[:, : text.shape[1]]), finish_image(attended[:, text.shape[1] :])

    return block


def _single_block(values: Values) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    modulation, split = _modulation(values, 3), _heads(values)
    widen, narrow = linear(values, WIDTH, 7 * WIDTH), linear(values, 5 * WIDTH, WIDTH)

    def block(x: Tensor, condition: Tensor, turns: Tensor) -> Tensor:
        shift, scale, gate = modulation(condition)
        joined, hidden = widen(_modulate(x, shift, scale)).split([3 * WIDTH, 4 * WIDTH], dim=-1)
        return x + gate * narrow(_attend(*split(joined), turns).cat(hidden.gelu(), dim=2))

    return block


def _turns(values: Values, spec: ModelSpec) -> Tensor:
    """The rotations depend only on the image's size, so a pipeline computes them once."""
    return values.floats(spec.tokens + IMAGE_TOKENS, HEAD // 2, 2)


def double(values: Values, spec: ModelSpec) -> Model:
    block = _double_block(values)
    streams = (values.floats(spec.batch, tokens, WIDTH) for tokens in (spec.tokens, IMAGE_TOKENS))
    inputs = (*streams, values.floats(spec.batch, WIDTH), _turns(values, spec))
    return Model(lambda *given: Tensor.cat(*block(*given), dim=1), inputs)


def single(values: Values, spec: ModelSpec) -> Model:
    joined = values.floats(spec.batch, spec.tokens + IMAGE_TOKENS, WIDTH)
    return Model(_single_block(values), (joined, values.floats(spec.batch, WIDTH), _turns(values, spec)))


def whole(values: Values, spec: ModelSpec) -> Model:
    read_image, read_text = linear(values, PATCH, WIDTH), linear(values, TEXT_WIDTH, WIDTH)
    read_time, read_summary = (_mlp(values, width, WIDTH, Tensor.silu) for width in (TIME_WIDTH, SUMMARY_WIDTH))
    doubles = [_double_block(values) for _ in range(DOUBLE_BLOCKS)]
    singles = [_single_block(values) for _ in range(SINGLE_BLOCKS)]
    last_modulation, write_image = _modulation(values, 2), linear(values, WIDTH, PATCH)

    def forward(image: Tensor, text: Tensor, summary: Tensor, time: Tensor, turns: Tensor) -> Tensor:
        angles = 1000 * time.float() * (Tensor.arange(TIME_WIDTH // 2) * (-2 * math.log(10000) / TIME_WIDTH)).exp()
        condition = read_time(angles.cos().cat(angles.sin(), dim=1).cast(dtypes.default_float)) + read_summary(summary)
        text, image = read_text(text), read_image(image)
        for double_block in doubles:
            text, image = double_block(text, image, condition, turns)
        joined = text.cat(image, dim=1)
        for single_block in singles:
            joined = single_block(joined, condition, turns)
        return write_image(_modulate(joined[:, spec.tokens :], *last_modulation(condition)))

    shapes = ((IMAGE_TOKENS, PATCH), (spec.tokens, TEXT_WIDTH), (SUMMARY_WIDTH,), (1,))
    return Model(forward, (*(values.floats(spec.batch, *shape) for shape in shapes), _turns(values, spec)))
