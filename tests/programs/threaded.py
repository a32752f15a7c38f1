"""habits.py's layer on the thread pool. The arguments name what to do, in turn. Each prints the pool's threads."""

import contextlib
import ctypes
import errno
import os
import re
import signal
import sys
import threading
import time

import habits
from habits import eager_forks, eager_threads, forks, small_stacks, threads  # noqa: F401 - they are called by name
from pool_threads import pool_threads


def steps():
    habits.Job(0).run(20)


def saved_jit():
    sys.argv[2:] = [os.environ["SAVED_JIT"]]
    habits.saved_jit()


def enable():
    import autotune

    autotune.enable(store=os.environ["STORE"], threads=int(os.environ["GIVEN"]) if "GIVEN" in os.environ else None)


def on_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def idle():
    """Every thread falls asleep, and is not woken again."""

    def switches():
        return [re.findall(r"State:\s*(\w)|ctxt_switches:\s*(\d+)", status) for status in pool_threads()]

    end = time.monotonic() + 20
    while any(each[0][0] != "S" for each in switches()):
        assert time.monotonic() < end
        time.sleep(0.01)
    time.sleep(0.05)
    before = switches()
    time.sleep(0.3)
    assert switches() == before


def fork_in_a_launch():
    """The child has none of the threads, and the pool was busy. It gets threads of its own."""
    job, other, stop, count = habits.Job(0), habits.Job(1), threading.Event(), len(pool_threads())
    busy = threading.Thread(target=lambda: [other.run(1) for _ in iter(stop.is_set, True)])
    busy.start()
    for _ in range(5):
        if not (child := os.fork()):
            with contextlib.suppress(BaseException):
                job.run(3)
                os._exit(len(pool_threads()) != count)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    stop.set()
    busy.join()


def interrupted():
    job = habits.Job(0)
    for _ in range(10):
        with contextlib.suppress(KeyboardInterrupt):
            threading.Timer(0.005, os.kill, (os.getpid(), signal.SIGINT)).start()
            job.run(10**9)
        job.run(3)


def exit_in_a_launch():
    threading.Thread(target=habits.Job(0).run, args=(10**9,), daemon=True).start()
    time.sleep(0.05)


def no_more_threads():
    """From here on, the system refuses to start one."""
    from autotune.compiler.device.thread_pool import POOL

    no_more_threads.refusal = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: errno.EAGAIN)
    POOL._team.pthread_create = ctypes.cast(no_more_threads.refusal, ctypes.c_void_p)
    POOL.use(8)


for name in sys.argv[1:]:
    globals()[name]()
    print(len(pool_threads()), flush=True)
