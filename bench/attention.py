"""Time attention under `autotune run` with an empty store, beside PyTorch's `scaled_dot_product_attention`.

The two take turns, and their outputs are compared. Then each runs once more, to show its peak memory at two lengths.
There are 12 heads of 64. `--pytorch` names a Python that has torch and numpy. It takes about two minutes.
"""

from __future__ import annotations

import argparse
import contextlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.timing.launch import AUTOTUNE, ROOT, environment

_HEADS, _HEAD = 12, 64
_MASKS = "causal", "masked", "biased", "none"  # `masked` is a buffer of bools that hides a tenth of the scores
_LEAST_S = 0.1  # a shorter step is repeated, since the first one after a pause finds its threads asleep
_MOST_ERROR = 1e-4
_MEMORY_TOKENS = 1000, 10000


def _arrays(tokens: int, mask: str) -> Iterator[np.ndarray]:
    """The queries, keys and values, and the mask if that is a buffer."""
    rng = np.random.default_rng(0)
    yield from (rng.standard_normal((1, _HEADS, tokens, _HEAD), "float32") for _ in range(3))
    if mask == "masked":
        yield rng.random((tokens, tokens), "float32") > 0.1
    if mask == "biased":
        yield rng.standard_normal((tokens, tokens), "float32")


def _tinygrad(tokens: int, mask: str) -> tuple[Callable[[], Any], Callable[[], object]]:
    from tinygrad import Device, Tensor, TinyJit

    query, key, value, *given = (Tensor(each).realize() for each in _arrays(tokens, mask))

    @TinyJit
    def attend(query: Tensor) -> Tensor:
        return query.scaled_dot_product_attention(
            key, value, next(iter(given), None), is_causal=mask == "causal"
        ).realize()

    return lambda: attend(query), Device.default.synchronize


def _pytorch(tokens: int, mask: str) -> tuple[Callable[[], Any], Callable[[], object]]:
    import torch

    tensors = [torch.from_numpy(each) for each in _arrays(tokens, mask)]
    return lambda: torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=mask == "causal"), lambda: None


def _serve(side: str) -> None:
    """Answers lines on stdin: `start TOKENS MASK FILE` with the peak megabytes, and `time` with a step's seconds."""
    for line in sys.stdin:
        command, *words = line.rstrip("\n").split(" ", 3)
        if command == "start":
            step, wait = (_pytorch if side == "pytorch" else _tinygrad)(int(words[0]), words[1])
            step()
            np.save(words[2], step().numpy())  # TinyJit's second call records
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, flush=True)
            continue
        start, done = time.perf_counter(), 0
        while time.perf_counter() - start < _LEAST_S:
            step()
            wait()
            done += 1
        print((time.perf_counter() - start) / done, flush=True)


@contextlib.contextmanager
def _side(name: str, python: str, folder: Path) -> Iterator[Callable[[str], float]]:
    command = [*((*AUTOTUNE, "run", "--") if name == "ours" else ()), python, "-m", "bench.attention", "--side", name]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=environment("CPU", folder)
    ) as child:

        def ask(line: str) -> float:
            assert child.stdin and child.stdout
            print(line, file=child.stdin, flush=True)
            return float(child.stdout.readline() or sys.exit(f"the {name} side has failed"))

        yield ask


def _start_both(sides: list[Callable[[str], float]], tokens: int, mask: str, folder: Path) -> tuple[list[float], float]:
    """Their peak megabytes so far, and how far apart their outputs are."""
    paths = [folder / f"{at}.npy" for at in range(len(sides))]
    peaks = [ask(f"start {tokens} {mask} {path}") for ask, path in zip(sides, paths)]
    error = float(np.abs(np.load(paths[0]) - np.load(paths[1])).max())
    if not error <= _MOST_ERROR:
        sys.exit(f"the outputs differ by {error} at {tokens} tokens, {mask}")
    return peaks, error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pytorch", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 1024, 2048, 4096])
    parser.add_argument("--masks", nargs="+", choices=_MASKS, default=_MASKS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", type=int, nargs="*", default=_MEMORY_TOKENS, metavar="TOKENS")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        _serve(args.side)
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        @contextlib.contextmanager
        def both() -> Iterator[list[Callable[[str], float]]]:
            with _side("ours", sys.executable, folder) as ours, _side("pytorch", args.pytorch, folder) as theirs:
                yield [ours, theirs]

        with both() as sides:
            print("tokens  mask     ours ms  PyTorch ms  ratio  difference")
            for tokens, mask in ((tokens, mask) for tokens in args.tokens for mask in args.masks):
                _, error = _start_both(sides, tokens, mask, folder)
                rounds = [[ask("time") for ask in sides] for _ in range(args.rounds)]
                ours, theirs = (1e3 * statistics.median(each) for each in zip(*rounds))
                ratio = statistics.median(a / b for a, b in rounds)
                print(f"{tokens:6}  {mask:7} {ours:8.1f} {theirs:11.1f} {ratio:6.2f} {error:11.1e}", flush=True)
        for tokens in args.memory:
            with both() as sides:
                before, after = (_start_both(sides, each, "causal", folder)[0] for each in (64, tokens))
            ours, theirs = (b - a for a, b in zip(before, after))
            print(
                f"{tokens} causal tokens add {ours:.0f} MB of peak memory, and {theirs:.0f} MB to PyTorch's", flush=True
            )


if __name__ == "__main__":
    main()
