"""The program that captures a built-in model. It schedules the model and runs nothing, so it opens no device."""

from __future__ import annotations

import gc
import json
import os
import sys

from autotune.workloads import recorder
from autotune.workloads.models import ModelSpec


def main(spec: ModelSpec) -> None:
    gc.disable()
    from tinygrad import Context

    from autotune.compiler import capture
    from autotune.workloads.models.layers import Values

    with Context(DEFAULT_FLOAT=spec.dtype, TRACEMETA=0):
        model = spec.build(Values())
        recorder.report(os.environ[recorder.RELAY_VARIABLE], capture.of_tensors([model.forward(*model.inputs)]))
    os._exit(0)  # freeing the graph node by node takes a while, and nobody needs it


if __name__ == "__main__":
    main(ModelSpec(**json.loads(sys.argv[1])))
