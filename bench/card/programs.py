"""The programs that bench/card/ tunes and times.

Usage: python -m bench.card.programs PROGRAM full|small FOLDER RESULT.npz SECONDS

Each has one or more steps, which take turns for that long. The result holds each step's output and its median time.
"""

from __future__ import annotations

import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from tinygrad import Context, Device, Tensor, TinyJit, UOp

from autotune.compiler import llm_app
from autotune.compiler.kernel import llm_steps
from autotune.workloads.gguf import EARLIER_TOKENS, MAX_CONTEXT, TURN_TOKENS
from autotune.workloads.models import ModelSpec
from autotune.workloads.models.layers import SeededValues, Values
from bench.card.sizes import FORMATS, LANGUAGE_MODEL, SIZES, Sizes
from bench.llm import gguf_files

Steps = dict[str, Callable[[], Tensor]]
_WARMING_STEPS = 3  # a TinyJit's first two calls compile and record


def layers(sizes: Sizes) -> Steps:
    """A step goes through so many layers that no cache holds their weights. Each waits for the one before it."""
    from tinygrad.llm.gguf import ggml_data_to_tensor

    rng, (rows, terms) = np.random.default_rng(0), sizes.layer

    def step_through(format_: str, count: int, tokens: int) -> Callable[[], Tensor]:
        stored = gguf_files.random_blocks(rng, sizes.layer, format_).ravel()
        copies = (Tensor(stored).realize() for _ in range(count))
        kind = gguf.GGMLQuantizationType[format_].value
        weights = [ggml_data_to_tensor(each, rows * terms, kind).reshape(rows, -1) for each in copies]
        x, first = (Tensor(rng.standard_normal((tokens, n), "float32")).realize() for n in (terms, rows))

        def step() -> Tensor:
            total = first
            for each in weights:
                total = (total + x @ each.half().T).realize()
            return total

        return TinyJit(step)

    source = Tensor.ones(sizes.copied_bytes // 4).contiguous().realize()

    @TinyJit
    def copy() -> Tensor:
        last = source
        for _ in range(sizes.layers):
            last = (last + 1).realize()
        return last

    return {
        "copy": lambda: copy()[:16],
        **{each: step_through(each, sizes.layers, 1) for each in FORMATS},
        "prompt": step_through(FORMATS[0], 1, TURN_TOKENS),
    }


def decoding(path: Path) -> Steps:
    """tinygrad.llm's own step for one token. It reads no prompt, whose kernels JITBEAM would search too."""
    llm_app.make_importable()
    from tinygrad.llm.model import Transformer

    if Device.DEFAULT == "NULL":  # it holds no data, so the file's header is read from the disk
        with contextlib.ExitStack() as undo:
            model = llm_steps._load(path, MAX_CONTEXT, undo)[0]
    else:
        model = Transformer.from_gguf(path, MAX_CONTEXT)[0]
    position, temperature = UOp.variable("start_pos", 0, model.max_context - 1), Tensor([0.0]).realize()
    places, token = itertools.cycle(range(EARLIER_TOKENS, 2 * EARLIER_TOKENS)), Tensor([[40]]).realize()

    def step() -> Tensor:
        nonlocal token
        token = model(token, position.bind(next(places)), temperature).realize()
        token.item()  # the app waits for each token
        return token

    return {"token": step}


def built_in(spec: ModelSpec, values: Values) -> Steps:
    with Context(DEFAULT_FLOAT=spec.dtype, BEAM=0):
        model = spec.build(values)
    forward = TinyJit(model.forward)

    def step() -> Tensor:
        with Context(DEFAULT_FLOAT=spec.dtype):
            return forward(*model.inputs)

    return {"step": step}


def _timed(steps: Steps, seconds: float, in_a_row: int) -> dict[str, float]:
    """Several calls are queued back to back, so that the wait for the last one hardly counts."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    end = time.monotonic() + seconds
    while not all(times.values()) or time.monotonic() < end:
        for name, step in steps.items():
            start = time.perf_counter()
            for _ in range(in_a_row):
                step()
            Device.default.synchronize()
            times[name].append((time.perf_counter() - start) / in_a_row)
    return {name: statistics.median(each) for name, each in times.items()}


def main(program: str, size: str, folder: str, result: str, seconds: str) -> None:
    """With `-` for the result, a built-in model runs once on unwritten weights, as it starts under `tune --model`."""
    sizes = SIZES[size]
    if result == "-":
        built_in(sizes.models[program], Values())["step"]().realize()
        return
    if program in sizes.models:
        steps = built_in(sizes.models[program], SeededValues())
    else:
        steps = layers(sizes) if program == "layers" else decoding(Path(folder) / LANGUAGE_MODEL)
    found: dict = {}
    for name, step in steps.items():
        found[f"output of {name}"] = np.stack([step().numpy() for _ in range(_WARMING_STEPS)]).astype("float32")
    np.savez(result, **found, **_timed(steps, float(seconds), sizes.in_a_row))  # type: ignore[arg-type]


if __name__ == "__main__":
    main(*sys.argv[1:])
