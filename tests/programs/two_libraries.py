"""Enables each file that it is given, and runs two products in a spawned child. Prints what the child and it saw."""

import json
import multiprocessing
import sys

import autotune


def work(results):
    from tinygrad import Tensor

    for rows in (32, 34):
        assert (Tensor.ones(rows, 64).contiguous() @ Tensor.ones(48, 64).contiguous().T).tolist()[-1][-1] == 64
    from autotune.compiler.device.thread_pool import POOL

    results.put(POOL.interface.threads)


if __name__ == "__main__":
    autotune.enable(store=sys.argv[1], threads=3)
    for path in sys.argv[2:]:
        autotune.enable(store=path)
    context = multiprocessing.get_context("spawn")
    child = context.Process(target=work, args=(results := context.SimpleQueue(),))
    child.start()
    child.join()
    assert child.exitcode == 0
    print(json.dumps({"threads": results.get(), "stats": autotune.stats()}))
