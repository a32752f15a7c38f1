"""A model's heaviest tuned matmuls as a share of single-threaded OpenBLAS. It first tunes the model.

Unset OPENBLAS_CORETYPE, if this machine sets it, so that OpenBLAS picks its best kernel.
"""

from __future__ import annotations

import os
import re
import shutil
import statistics
import time
from pathlib import Path

import click
import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from autotune.compiler.device.devices import DeviceName
from autotune.db.connection import Connection
from autotune.measure.measurer import Measurer
from autotune.program import KernelInstance
from autotune.store import Store
from autotune.types import Record
from bench.workloads import AUTOTUNE, OUT, environment, wall_time

ROUNDS = 21


@click.command(help=__doc__)
@click.option("--model", default="bert", show_default=True)
@click.option("--batch-size", default=1, show_default=True)
@click.option("--budget", default="20s", show_default=True)
@click.option("--out", type=Path, default=OUT)
def main(model: str, batch_size: int, budget: str, out: Path) -> None:
    shutil.rmtree(out / "blas", ignore_errors=True)
    env = environment("CPU", out / "blas")
    wall_time([*AUTOTUNE, "tune", "--model", model, "--batch-size", str(batch_size), "--budget", budget], env)
    os.environ.pop("AUTOTUNE_REDIS_URL", None)
    os.environ["AUTOTUNE_HOME"] = env["AUTOTUNE_HOME"]
    print("OpenBLAS kernel:", threadpool_info()[0].get("architecture"))
    with Connection() as connection, Measurer(DeviceName.parse("CPU")) as measurer, threadpool_limits(1):
        store = Store(connection.redis)
        measurer.open()
        records = [each for each in store.all_records() if isinstance(each, Record) and "matmul" in each.label]
        for record in sorted(records, key=lambda each: -each.tuned_s)[:3]:
            rows, columns, inner = map(int, re.findall(r"\d+", record.shape))
            left, right, product = (np.ones(s, np.float32) for s in ((rows, inner), (columns, inner), (rows, columns)))
            instance, ours, theirs = KernelInstance(store.kernel(record.kernel)), [], []
            for _ in range(ROUNDS):
                ours.append(measurer.sandbox.time(instance, measurer.program(instance, record.best), 60))
                start = time.perf_counter()
                np.matmul(left, right.T, out=product)
                theirs.append(time.perf_counter() - start)
            share = statistics.median(blas / tuned for blas, tuned in zip(theirs, ours))
            gflops = 2 * rows * columns * inner / statistics.median(theirs) / 1e9
            print(f"{record.label:12}{record.shape:18}{share:.0%} of OpenBLAS's {gflops:.0f} GFLOPS")


if __name__ == "__main__":
    main()
