"""Each operation's inputs, and how tinygrad and PyTorch write it. This module imports neither."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Input = Callable[[np.random.Generator], np.ndarray]
Step = Callable[..., Any]  # takes the framework's module, and then the inputs as its tensors


@dataclass(frozen=True)
class Case:
    inputs: Sequence[Input]
    tinygrad: Step
    pytorch: Step | None = None  # if it is written in another way


def normal(*shape: int) -> Input:
    return lambda rng: rng.standard_normal(shape, "float32")


def near_one(*shape: int) -> Input:
    return lambda rng: rng.uniform(0.99, 1.01, shape).astype("float32")


def distinct(*shape: int) -> Input:
    """With no ties, which the two may break differently."""
    return lambda rng: (rng.permutation(np.prod(shape)).reshape(shape) / 1024).astype("float32")


def below(bound: int, *shape: int) -> Input:
    return lambda rng: rng.integers(0, bound, shape)


def some_of(bound: int, rows: int, count: int) -> Input:
    """No row repeats an index."""
    return lambda rng: np.stack([rng.permutation(bound)[:count] for _ in range(rows)])


def method(name: str, inputs: Sequence[Input], *arguments: Any, pick: int | None = None) -> Case:
    """One that both have under this name. `pick` chooses one of its results."""

    def step(_: Any, first: Any, *others: Any) -> Any:
        result = getattr(first, name)(*others, *arguments)
        return result if pick is None else result[pick]

    return Case(inputs, step)


def layer(name: str, inputs: Sequence[Input], **options: Any) -> Case:
    """A method in tinygrad, and a function of `torch.nn.functional`."""
    return Case(
        inputs,
        lambda _, first, *others: getattr(first, name)(*others, **options),
        lambda t, *given: getattr(t.nn.functional, name)(*given, **options),
    )


def onnx(operator: str, inputs: Sequence[Input], pytorch: Step, *arguments: Any, **attributes: Any) -> Case:
    def step(_: Any, *given: Any) -> Any:
        from tinygrad.nn.onnx import onnx_ops

        function: Any = onnx_ops[operator]
        result = function(*given, *arguments, **attributes)
        return result[0] if isinstance(result, tuple) else result

    return Case(inputs, step, pytorch)


def gradient(forward: Case, of_output: Input | None = None) -> Case:
    """With respect to the first input. A loss needs no `of_output`."""
    count = len(forward.inputs)

    def loss(step: Step, module: Any, given: Sequence[Any]) -> Any:
        result = step(module, *given[:count])
        return (result * given[count]).sum() if of_output else result

    def pytorch(t: Any, first: Any, *others: Any) -> Any:
        given = first.detach().requires_grad_(), *others
        return t.autograd.grad(loss(forward.pytorch or forward.tinygrad, t, given), given[0])[0]

    inputs = [*forward.inputs, of_output] if of_output else forward.inputs
    return Case(inputs, lambda t, *given: loss(forward.tinygrad, t, given).gradient(given[0])[0], pytorch)


def _embedded(t: Any, table: Any, ids: Any) -> Any:
    if t.__name__ == "torch":
        return t.nn.functional.embedding(ids, table)
    embedding = t.nn.Embedding(1, 1)
    embedding.weight = table
    return embedding(ids)


def _tied(t: Any, table: Any, ids: Any, hidden: Any, of_logits: Any) -> Any:
    return (_embedded(t, table, ids) * hidden).sum() + (hidden @ table.T * of_logits).sum()


def _assigned(_: Any, table: Any, rows: Any, values: Any) -> Any:
    changed = table.clone()
    changed[rows[0]] = values
    return changed


def _scattered(how: str) -> Case:
    inputs = normal(2000, 32), below(2000, 8000, 32), normal(8000, 32)
    return Case(inputs, lambda _, into, to, terms: into.scatter_reduce(0, to, terms, how))


def _attention(tokens: int) -> Case:
    return layer("scaled_dot_product_attention", [normal(1, 12, tokens, 64)] * 3, is_causal=True)


def _top(count: int, *shape: int) -> Case:
    """PyTorch sorts all of it, as tinygrad does."""
    return Case([distinct(*shape)], lambda _, x: x.topk(count)[1], lambda _, x: x.sort(descending=True)[1][:, :count])


def _resized(mode: str, theirs: str) -> Case:
    def pytorch(t: Any, x: Any) -> Any:
        return t.nn.functional.interpolate(x, scale_factor=2, mode=theirs)

    return onnx("Resize", [_MAPS], pytorch, scales=[1.0, 1.0, 2.0, 2.0], mode=mode)


_SQUARE, _MAPS, _LOGITS = normal(1024, 1024), normal(1, 64, 96, 96), normal(128, 8000)

QUICK = {
    "inverse_stft": Case(
        [normal(1, 258, 120), normal(258, 1, 256)],
        lambda _, x, w: x.conv_transpose2d(w, stride=64),
        lambda t, x, w: t.nn.functional.conv_transpose1d(x, w, stride=64),
    ),
    "upsampling": layer("conv_transpose2d", [normal(1, 16, 128, 128), normal(16, 8, 4, 4)], stride=2, padding=1),
    "strided_depthwise": Case(
        [normal(1, 96, 64, 64), normal(96, 1, 5, 5)],
        lambda _, x, w: x.conv2d(w, stride=2, padding=2, groups=96).hardswish(),
        lambda t, x, w: t.nn.functional.hardswish(t.conv2d(x, w, stride=2, padding=2, groups=96)),
    ),
    "short_product": Case(
        [normal(1, 16, 112, 112), normal(96, 16, 1, 1)],
        lambda _, x, w: x.conv2d(w).silu(),
        lambda t, x, w: t.nn.functional.silu(t.conv2d(x, w)),
    ),
    "scatter_sum_of_rows": Case(
        [below(2000, 8000, 1), normal(8000, 32)],
        lambda t, to, rows: t.Tensor.zeros(2000, 32).scatter_reduce(0, to.expand(8000, 32), rows, "sum"),
        lambda t, to, rows: t.zeros(2000, 32).scatter_add_(0, to.expand(8000, 32), rows),
    ),
    "embedding_gradient": gradient(Case([normal(8000, 128), below(8000, 1024)], _embedded), normal(1024, 128)),
    "tied_embedding_gradient": gradient(
        Case([normal(8192, 768), below(8192, 128), normal(128, 768), normal(128, 8192)], _tied)
    ),
    "cumsum": method("cumsum", [_SQUARE], 1),
    "top_k": _top(50, 1, 16000),
    "attention_512": _attention(512),
    "attention_1024": _attention(1024),
}
SURVEY = {
    "attention_2048": _attention(2048),
    **{f"scatter_{how}": _scattered(how) for how in ("sum", "amax", "prod", "mean")},
    "scatter": Case([_LOGITS, some_of(8000, 128, 50), normal(128, 50)], lambda _, x, to, new: x.scatter(1, to, new)),
    "assigned_rows": Case([normal(4096, 256), some_of(4096, 1, 64), normal(64, 256)], _assigned),
    "gather": Case([_LOGITS, below(8000, 128, 2000)], lambda _, x, at: x.gather(1, at)),
    "gather_gradient": gradient(
        Case([_LOGITS, below(8000, 128, 500)], lambda _, x, at: x.gather(1, at)), normal(128, 500)
    ),
    "two_indices": Case([normal(64, 512, 64), below(64, 500), below(64, 500)], lambda _, x, i, j: x[i, :, j]),
    "embedding": Case([normal(30522, 384), below(30522, 512)], _embedded),
    "embedding_of_a_large_table": Case([normal(50257, 256), below(50257, 512)], _embedded),
    "cumsum_of_columns": method("cumsum", [_SQUARE], 0),
    "cumsum_of_a_vector": method("cumsum", [near_one(1_000_000)], 0),
    "cumsum_gradient": gradient(method("cumsum", [normal(256, 512)], 1), normal(256, 512)),
    "cumprod": method("cumprod", [near_one(1024, 1024)], 1),
    "cummax": method("cummax", [distinct(256, 1024)], 1, pick=0),
    "cummax_indices": method("cummax", [distinct(256, 1024)], 1, pick=1),
    "logcumsumexp": method("logcumsumexp", [normal(256, 512)], 1),
    "sort": method("sort", [distinct(64, 1000)], 1, pick=0),
    "argsort": method("argsort", [distinct(64, 1000)], 1),
    "top_k_of_a_vocabulary": _top(50, 1, 50257),
    "top_k_of_experts": _top(8, 512, 64),
    **{name: method(name, [_LOGITS], 1) for name in ("argmax", "sum", "var", "logsumexp", "softmax")},
    "max": Case([_LOGITS], lambda _, x: x.max(1), lambda _, x: x.amax(1)),
    "prod": method("prod", [near_one(1024, 1024)], 1),
    "sum_of_columns": method("sum", [_SQUARE], 0),
    "argmax_of_channels": method("argmax", [_MAPS], 1),
    **{name: method(name, [_SQUARE]) for name in ("exp", "tanh", "sigmoid", "erf", "sin", "atan", "round", "tril")},
    "log": method("log", [near_one(1024, 1024)]),
    "pow": method("pow", [near_one(1024, 1024)], 1.7),
    **{name: layer(name, [_SQUARE]) for name in ("softplus", "mish", "elu")},
    "transpose": Case([_SQUARE], lambda _, x: x.T.contiguous()),
    "channels_last": Case([_MAPS], lambda _, x: x.permute(0, 2, 3, 1).contiguous()),
    "roll": method("roll", [_MAPS], (3, 3), (2, 3)),
    "repeat_interleave": Case([_MAPS], lambda _, x: x.repeat_interleave(2, dim=3)),
    "reflection": Case(
        [_MAPS],
        lambda _, x: x.pad((3, 3, 3, 3), mode="reflect"),
        lambda t, x: t.nn.functional.pad(x, (3, 3, 3, 3), mode="reflect"),
    ),
    "max_pool": layer("max_pool2d", [_MAPS], kernel_size=(3, 3), stride=2, padding=1),
    "max_pool_gradient": gradient(
        layer("max_pool2d", [distinct(1, 64, 96, 96)], kernel_size=(2, 2)), normal(1, 64, 48, 48)
    ),
    "average_pool": layer("avg_pool2d", [_MAPS], kernel_size=(3, 3), stride=1, padding=1),
    "cross_entropy": layer("cross_entropy", [_LOGITS, below(8000, 128)]),
    "cross_entropy_gradient": gradient(layer("cross_entropy", [_LOGITS, below(8000, 128)])),
    "interpolate": Case(
        [_MAPS],
        lambda _, x: x.interpolate((192, 192)),
        lambda t, x: t.nn.functional.interpolate(x, (192, 192), mode="bilinear"),
    ),
    "interpolate_gradient": gradient(
        Case(
            [normal(1, 64, 48, 48)],
            lambda _, x: x.interpolate((96, 96)),
            lambda t, x: t.nn.functional.interpolate(x, (96, 96), mode="bilinear"),
        ),
        _MAPS,
    ),
    "Resize_nearest": _resized("nearest", "nearest"),
    "Resize_linear": _resized("linear", "bilinear"),
    "Resize_cubic": _resized("cubic", "bicubic"),
    "Concat": onnx("Concat", [_MAPS] * 4, lambda t, *maps: t.cat(maps, 1), axis=1),
    "DepthToSpace": onnx("DepthToSpace", [_MAPS], lambda t, x: t.pixel_shuffle(x, 2), blocksize=2, mode="CRD"),
    "CumSum_reversed": onnx("CumSum", [_SQUARE], lambda _, x: x.flip(1).cumsum(1).flip(1), 1, reverse=1),
    "GatherND": onnx("GatherND", [normal(64, 64, 256), below(64, 2000, 2)], lambda _, x, at: x[at[:, 0], at[:, 1]]),
    "LayerNormalization": onnx(
        "LayerNormalization", [_SQUARE, normal(1024), normal(1024)], lambda t, x, w, b: t.layer_norm(x, [1024], w, b)
    ),
    "InstanceNormalization": onnx(
        "InstanceNormalization", [_MAPS, normal(64), normal(64)], lambda t, x, w, b: t.group_norm(x, 64, w, b)
    ),
    "LRN": onnx("LRN", [_MAPS], lambda t, x: t.nn.functional.local_response_norm(x, 5), size=5),
}
CASES = QUICK | SURVEY
