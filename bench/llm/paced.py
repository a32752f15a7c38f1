"""Run a model for each line on stdin and print its times as JSON, so that several engines can be timed in turn.

Usage: python -m bench.llm.paced ENGINE FILE THREADS [CONTEXT]
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from autotune.workloads.gguf import EARLIER_TOKENS, MAX_CONTEXT, TURN_TOKENS

ONNX_TOKENS = 128
_REPLY = 8
LONGEST_CONTEXT = MAX_CONTEXT - TURN_TOKENS - _REPLY - 1
Round = Callable[[], dict[str, float]]


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _turns(reply_to: Callable[[list[int]], Iterator[int]], context: int) -> Round:
    """Each round is a new prompt after the same earlier tokens, which both engines keep in their caches."""
    rng = np.random.default_rng(0)
    earlier = rng.integers(0, 256, context).tolist()
    firsts = iter(range(1 << 30))

    def turn() -> dict[str, float]:
        reply = reply_to([*earlier, next(firsts) % 256, *rng.integers(0, 256, TURN_TOKENS - 1).tolist()])
        prompt_s, *steps_s = (timed(lambda: next(reply)) for _ in range(1 + _REPLY))
        return {"prompt": prompt_s, "decoding": statistics.median(steps_s)}

    return turn


def app(path: str) -> Any:
    from autotune.compiler import llm_app

    llm_app.make_importable()
    from tinygrad.llm.model import Transformer

    return Transformer.from_gguf(path, MAX_CONTEXT)[0]


def _llama_cpp_at_its_best(path: str, threads: int, context: int) -> Round:
    """On a CPU its flash attention can be several times slower at a long context, so both ways are timed."""
    rounds = [_llama_cpp(path, threads, context, flash) for flash in (True, False)]

    def best() -> dict[str, float]:
        first, second = (each() for each in rounds)
        return {phase: min(first[phase], second[phase]) for phase in first}

    return best


def _llama_cpp(path: str, threads: int, context: int, flash: bool) -> Round:
    from llama_cpp import Llama

    model = Llama(path, n_ctx=MAX_CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False)

    def reply_to(tokens: list[int]) -> Iterator[int]:
        """It samples nothing, which favours it a little."""
        model.n_tokens = min(model.n_tokens, context)
        model.eval(tokens[model.n_tokens :])
        while True:
            yield 0
            model.eval([0])

    return _turns(reply_to, context)


def _onnx(path: str, threads: int, in_tinygrad: bool) -> Round:
    words, ones = np.random.default_rng(0).integers(1000, 20000, (1, ONNX_TOKENS)), np.ones((1, ONNX_TOKENS), "int64")
    inputs = {"input_ids": words, "attention_mask": ones, "token_type_ids": 0 * ones}
    if in_tinygrad:
        from tinygrad import Tensor, TinyJit
        from tinygrad.nn.onnx import OnnxRunner

        runner, given = OnnxRunner(path), {name: Tensor(each).realize() for name, each in inputs.items()}
        step: Any = TinyJit(lambda **tensors: next(iter(runner(tensors).values())).realize())
        return lambda: {"step": min(timed(lambda: step(**given).numpy()) for _ in range(3))}
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would spin during the other's turn
    session = onnxruntime.InferenceSession(path, options)
    return lambda: {"step": min(timed(lambda: session.run(None, inputs)) for _ in range(3))}


def main(engine: str, path: str, threads: str, context: str = str(EARLIER_TOKENS)) -> None:
    if engine == "words":
        reply = app(path).generate(list(range(40, 46)))
        print(json.dumps([next(reply) for _ in range(_REPLY)]))
        return
    if path.endswith(".onnx"):
        one_round = _onnx(path, int(threads), engine == "tinygrad")
    elif engine == "tinygrad":
        one_round = _turns(app(path).generate, int(context))
    else:
        one_round = _llama_cpp_at_its_best(path, int(threads), int(context))
    for _ in range(2):  # these compile and record
        one_round()
    print("ready", flush=True)
    for _ in sys.stdin:
        print(json.dumps(one_round()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
