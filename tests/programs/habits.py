"""Things that programs do, and that stock tinygrad allows. The argument names one. It fails if an answer is wrong.

It prints the kinds of program that ran.
"""

import ctypes
import itertools
import json
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tinygrad import Device, Tensor, TinyJit, UOp, dtypes
from tinygrad.engine import realize

launched, get_runtime = set(), realize.get_runtime


def noting(device, program, *args, **options):
    opts = [opt.op.name for opt in program.src[0].arg.applied_opts if opt.op.name != "THREAD"]
    launched.add(" ".join([program.arg.function_name.partition("_")[0], *opts]))
    return get_runtime(device, program, *args, **options)


def layer(a, b):
    return (a @ b).relu().sum(1).realize()


def seen(tensor):
    """Reading a result with `numpy` would run more of tinygrad than is safe beside another thread."""
    return np.frombuffer(tensor.uop.buffer.as_memoryview(), "f")


class Job:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        a, b = (rng.integers(-3, 4, shape).astype("f") for shape in ((128, 96), (96, 160)))
        self.inputs, self.want = [Tensor(each).realize() for each in (a, b)], np.maximum(a @ b, 0).sum(1)
        self.step = TinyJit(layer)
        self.run(3)

    def run(self, steps=300):
        assert all(np.array_equal(seen(self.step(*self.inputs)), self.want) for _ in range(steps))


class EagerJob(Job):
    """Scheduling is not safe in threads, even in stock tinygrad. Running a schedule is."""

    def run(self, steps=200):
        if not hasattr(self, "linear"):
            self.output = (self.inputs[0] @ self.inputs[1]).relu().sum(1)
            self.linear = self.output.schedule_linear()
        for _ in range(steps):
            realize.run_linear(self.linear)
            assert np.array_equal(seen(self.output), self.want)


def threads(kind=Job):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(kind.run, [kind(0), kind(1)]))


def eager_threads():
    threads(EagerJob)


def forks(kind=Job):
    kept = kind(0)  # noqa: F841 - its scratch is alive, or freed for reuse, at the fork
    for (size, options), freed in Device["CPU"].allocator.cache.items():
        if options is None and size:
            freed.clear()  # stock tinygrad's own freed buffers stay shared after a fork
    children = []
    for seed in (1, 2):
        children.append(os.fork())
        if not children[-1]:
            try:
                kind(seed).run()
                os._exit(0)
            finally:
                os._exit(1)
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]


def eager_forks():
    forks(EagerJob)


def small_stacks():
    """Python sets the size of one thread's stack, and C that of another."""
    job, done = Job(0), []
    threading.stack_size(256 << 10)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(job.run, 2).result()
    libc, attributes, thread = ctypes.CDLL(None), ctypes.create_string_buffer(256), ctypes.c_ulong()
    start = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: done.append(job.run(2)))
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(128 << 10))
    assert libc.pthread_create(ctypes.byref(thread), attributes, start, None) == 0
    libc.pthread_join(thread, None)
    assert done == [None]


def views():
    """Slices, blobs, and a JIT whose input moves after capture."""
    flat = np.random.default_rng(0).integers(-3, 4, 64 + 252 * 512).astype("f")
    flat = flat[-flat.ctypes.data % 64 // 4 :]
    whole, step = Tensor(flat).realize(), TinyJit(lambda matrix, vector: (matrix @ vector).realize())
    for start in (0, 0, 0, 1, 2, 0):
        matrix, vector = slice(start, start + 251 * 512), slice(start + 251 * 512, start + 252 * 512)
        want = flat[matrix].reshape(251, 512) @ flat[vector]
        sliced = whole[matrix].reshape(251, 512).contiguous().realize(), whole[vector].contiguous().realize()
        blobs = [
            Tensor.from_blob(flat[each].ctypes.data, shape, dtype=dtypes.float)
            for each, shape in ((matrix, (251, 512)), (vector, (512,)))
        ]
        for result in (sliced[0] @ sliced[1], blobs[0] @ blobs[1], step(*blobs)):
            assert np.array_equal(result.numpy(), want)


def nans():
    """It saves its result, for comparison with stock tinygrad's."""
    images = np.random.default_rng(0).standard_normal((6, 1, 23, 23), "f")
    images[0], images[1, 0, ::5, ::3] = np.nan, np.nan
    np.save(sys.argv[2], Tensor(images).max_pool2d(3, stride=1, padding=1).numpy())


def saved_jit():
    UOp.unique_num = itertools.count(1 << 20)  # past the numbers of the pickle's buffers
    job = Job(0)
    with open(sys.argv[2], "rb") as file:
        job.step = pickle.load(file)
    launched.clear()
    job.run(3)


if __name__ == "__main__":
    realize.get_runtime = noting
    globals()[sys.argv[1]]()
    print(json.dumps(sorted(launched)))
