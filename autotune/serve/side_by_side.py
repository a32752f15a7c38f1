"""Take many kernels along their ways at once. tinygrad's caches belong to one thread, so they take turns in it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor

from autotune.compiler.runtime.builder import Builder, Code
from autotune.serve.choices import Choice
from autotune.system.cores import usable_cores

# Given threads for the C compiler, its steps. Each yields the code that it is about to compile, if any.
Way = Callable[[Executor], Generator[Code | None, None, Choice]]


def side_by_side(
    ways: Mapping[Builder, Way], compile_: Callable[[Mapping[Builder, Code]], None] = lambda wanted: None
) -> list[Choice]:
    """Each one's choice. After each round of steps, `compile_` may compile together what they are about to need."""
    if not ways:
        return []
    choices: dict[Builder, Choice] = {}
    with ThreadPoolExecutor(usable_cores()) as threads:
        going = {builder: way(threads) for builder, way in ways.items()}
        while len(choices) < len(ways):
            wanted = {}
            for builder, steps in going.items():
                try:
                    if builder not in choices and (code := next(steps)) is not None:
                        wanted[builder] = code
                except StopIteration as end:
                    choices[builder] = end.value
            compile_(wanted)
    return [choices[builder] for builder in ways]
