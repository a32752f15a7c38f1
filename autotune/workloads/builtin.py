"""The program that captures a built-in model. It schedules the model and runs nothing, so it opens no device."""

from __future__ import annotations

import gc
import json
import os
import sys
from collections import Counter
from dataclasses import replace

from autotune.compiler import version
from autotune.errors import AutotuneError
from autotune.model.workload import Sighting
from autotune.workloads import recorder
from autotune.workloads.models import ModelSpec

_FEW_BLOCKS = 2


def sightings(spec: ModelSpec) -> list[Sighting]:
    """Scheduling a training step takes far longer than in proportion to its depth.

    So a few blocks are built, then one more, and each block that is left out is taken to add the same calls.
    """
    if not spec.train:
        return schedule(spec, None)[0]
    shallow, left_out = schedule(spec, _FEW_BLOCKS)
    if not left_out:
        return shallow
    before, after = _calls(shallow), _calls(schedule(spec, _FEW_BLOCKS + 1)[0])
    if before.keys() != after.keys() or not before <= after:
        return schedule(spec, None)[0]
    first = {each.data: each for each in shallow}
    return [replace(first[data], calls=calls + left_out * (after[data] - calls)) for data, calls in before.items()]


def schedule(spec: ModelSpec, most_blocks: int | None) -> tuple[list[Sighting], int]:
    """The kernels of one step, and how many blocks were left out."""
    from tinygrad import Context

    from autotune.compiler.kernel.capture import dry_run
    from autotune.workloads.models.layers import Values

    values = Values(most_blocks)
    with Context(DEFAULT_FLOAT=spec.dtype, TRACEMETA=0):
        with dry_run():
            model = spec.build(values)
        with dry_run() as seen:
            model.forward(*model.inputs).realize()
        if model.follow_up:
            with dry_run() as later:
                model.follow_up().realize()
            seen += [replace(each, calls=each.calls * model.follow_ups) for each in later]
    return seen, values.blocks_left_out


def _calls(seen: list[Sighting]) -> Counter[bytes]:
    calls = Counter[bytes]()
    for each in seen:
        calls[each.data] += each.calls
    return calls


def main(spec: ModelSpec) -> None:
    gc.disable()
    try:
        version.require_supported()
    except AutotuneError:
        return  # the hook has told the producer why
    seen = sightings(spec)
    recorder.report(os.environ[recorder.RELAY_VARIABLE], seen)
    os._exit(0)  # freeing the graph node by node takes a while, and nobody needs it


if __name__ == "__main__":
    main(ModelSpec(**json.loads(sys.argv[1])))
