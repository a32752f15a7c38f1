"""A GGUF file as a workload: one turn of a chat with `tinygrad.llm`. Run as a program, it lists those kernels."""

from __future__ import annotations

import gc
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.compiler import version
from autotune.errors import AutotuneError
from autotune.model.workload import Sighting
from autotune.system import scripts
from autotune.workloads import model_files, recorder

MAX_CONTEXT = 4096  # the app's own default
# A turn reads as many tokens as it writes, and comes after this many.
TURN_TOKENS, EARLIER_TOKENS = 32, 256


@dataclass(frozen=True)
class GgufFile:
    path: str
    max_context: int = MAX_CONTEXT

    @classmethod
    def parse(cls, path: str, max_context: int | None) -> GgufFile:
        model_files.require(path)
        return cls(path, max_context or MAX_CONTEXT)

    def __str__(self) -> str:
        return scripts.file_name(self.path) + (
            f" context={self.max_context}" if self.max_context != MAX_CONTEXT else ""
        )


def sightings(model: GgufFile, on_step: Callable[[list[Sighting]], None] = lambda seen: None) -> list[Sighting]:
    from autotune.compiler.kernel import llm_steps

    steps = llm_steps.steps(Path(model.path), model.max_context, EARLIER_TOKENS, on_step)
    once = (replace(each, startup=True) for each in steps.once)
    return [*once, *steps.prompt, *(replace(each, calls=each.calls * TURN_TOKENS) for each in steps.decoding)]


def main(model: GgufFile) -> None:
    gc.disable()
    address = os.environ[recorder.RELAY_VARIABLE]

    def announce(seen: list[Sighting]) -> None:
        """With no calls yet, so that their defaults can be compiled meanwhile."""
        recorder.report(address, [replace(each, calls=0, values={}) for each in seen])

    try:
        version.require_supported()
        from autotune.compiler.kernel import capture

        capture.stand_in(os.environ.get("DEV", "CPU"))  # a git checkout's app asks an AMD GPU for its architecture
        recorder.report(address, sightings(model, announce))
    except AutotuneError as refusal:
        recorder.refuse(address, refusal)
    os._exit(0)  # freeing the graph node by node takes a while, and nobody needs it


if __name__ == "__main__":
    main(GgufFile(**json.loads(sys.argv[1])))
