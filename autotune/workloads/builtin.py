"""The program that captures a built-in model. It schedules the model and runs nothing, so it opens no device."""

from __future__ import annotations

import gc
import json
import os
import sys
from dataclasses import replace

from autotune.workloads import recorder
from autotune.workloads.models import ModelSpec


def main(spec: ModelSpec) -> None:
    gc.disable()
    from tinygrad import Context

    from autotune.compiler.capture import dry_run
    from autotune.workloads.models.layers import Values

    with Context(DEFAULT_FLOAT=spec.dtype, TRACEMETA=0):
        with dry_run():
            model = spec.build(Values())
        with dry_run() as seen:
            model.forward(*model.inputs).realize()
        if model.follow_up:
            with dry_run() as later:
                model.follow_up().realize()
            seen += [replace(each, calls=each.calls * model.follow_ups) for each in later]
    recorder.report(os.environ[recorder.RELAY_VARIABLE], seen)
    os._exit(0)  # freeing the graph node by node takes a while, and nobody needs it


if __name__ == "__main__":
    main(ModelSpec(**json.loads(sys.argv[1])))
