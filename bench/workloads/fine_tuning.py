"""A fine-tuning step of a model with distilgpt2's shape and random weights, as a user would write it in each framework.

Usage: python -m bench.workloads.fine_tuning tinygrad|pytorch float32|bfloat16 adamw|sgd TOKENS

It prints the losses of its first steps. Then, for each line on stdin, it makes a step and prints its seconds.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

LAYERS, WIDTH, HEADS, VOCABULARY, CONTEXT = 6, 768, 12, 50257, 1024
RATES = {"adamw": 1e-4, "sgd": 1e-2}
_FIRST_STEPS = 3  # TinyJit's first two compile and record


def random_weights() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    matrices, norms = {"tokens": (VOCABULARY, WIDTH), "positions": (CONTEXT, WIDTH)}, ["norm"]
    for at in range(LAYERS):
        shapes = {"qkv": (1, 3), "mix": (1, 1), "up": (1, 4), "down": (4, 1)}
        matrices |= {f"{at}.{name}": (rows * WIDTH, columns * WIDTH) for name, (rows, columns) in shapes.items()}
        norms += [f"{at}.norm1", f"{at}.norm2"]
    weights = {name: (rng.random(shape, "float32") - 0.5) * 0.07 for name, shape in matrices.items()}
    weights |= {name: np.ones(WIDTH, "float32") for name in norms}
    biased = (name for name in list(weights) if name not in ("tokens", "positions"))
    return weights | {f"{name}.bias": np.zeros(weights[name].shape[-1], "float32") for name in biased}


def logits_of(weights: dict[str, Any], embedded: Any, normalised: Any, attend: Any, gelu: Any) -> Any:
    """In either framework, given its functions. The output layer shares the embedding's weights."""
    batch, count, _ = embedded.shape

    def linear(x: Any, name: str) -> Any:
        return x @ weights[name] + weights[f"{name}.bias"]

    def norm(x: Any, name: str) -> Any:
        return normalised(x, weights[name], weights[f"{name}.bias"])

    x = embedded + weights["positions"][:count]
    for at in range(LAYERS):
        parts = linear(norm(x, f"{at}.norm1"), f"{at}.qkv").split(WIDTH, 2)
        heads = (part.reshape(batch, count, HEADS, -1).transpose(1, 2) for part in parts)
        x = x + linear(attend(*heads, is_causal=True).transpose(1, 2).reshape(batch, count, WIDTH), f"{at}.mix")
        x = x + linear(gelu(linear(norm(x, f"{at}.norm2"), f"{at}.up")), f"{at}.down")
    return norm(x, "norm") @ weights["tokens"].T


def _tinygrad(dtype: str, optimiser_name: str, ids: np.ndarray) -> Callable[[], float]:
    from tinygrad import Context, Tensor, TinyJit, nn

    weights = {name: Tensor(each).cast(dtype).contiguous().realize() for name, each in random_weights().items()}
    embedding = nn.Embedding(VOCABULARY, WIDTH)
    embedding.weight = weights["tokens"]
    make: Any = {"adamw": nn.optim.AdamW, "sgd": nn.optim.SGD}[optimiser_name]
    optimiser = make(list(weights.values()), lr=RATES[optimiser_name])
    inputs, labels = (Tensor(each.astype("int32")).realize() for each in (ids[:, :-1], ids[:, 1:]))

    def normalised(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return x.layernorm() * scale + bias

    @TinyJit
    def step(inputs: Tensor, labels: Tensor) -> Tensor:
        with Context(TRAINING=1):
            optimiser.zero_grad()
            logits = logits_of(weights, embedding(inputs), normalised, Tensor.scaled_dot_product_attention, Tensor.gelu)
            loss = logits.float().sparse_categorical_crossentropy(labels).backward()
            return loss.realize(*optimiser.schedule_step())

    return lambda: float(step(inputs, labels).item())


def _pytorch(dtype: str, optimiser_name: str, ids: np.ndarray) -> Callable[[], float]:
    import torch
    from torch.nn import functional

    weights = {
        name: torch.from_numpy(each).to(getattr(torch, dtype)).requires_grad_()
        for name, each in random_weights().items()
    }
    make = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimiser_name]
    optimiser = make(weights.values(), lr=RATES[optimiser_name])
    inputs, labels = torch.from_numpy(ids[:, :-1]), torch.from_numpy(ids[:, 1:])

    def normalised(x: Any, scale: Any, bias: Any) -> Any:
        return functional.layer_norm(x, (WIDTH,), scale, bias)

    def step() -> float:
        optimiser.zero_grad()
        embedded, gelu = functional.embedding(inputs, weights["tokens"]), torch.nn.GELU("tanh")
        logits = logits_of(weights, embedded, normalised, functional.scaled_dot_product_attention, gelu)
        loss = functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def make_step(framework: str, dtype: str, optimiser: str, tokens: int) -> Callable[[], float]:
    """A function that makes a step, always on the same tokens, and returns its loss."""
    ids = np.random.default_rng(1).integers(0, VOCABULARY, (1, tokens + 1))
    return {"tinygrad": _tinygrad, "pytorch": _pytorch}[framework](dtype, optimiser, ids)


def main(framework: str, dtype: str, optimiser: str, tokens: str) -> None:
    step = make_step(framework, dtype, optimiser, int(tokens))
    print(json.dumps([step() for _ in range(_FIRST_STEPS)]), flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        step()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
