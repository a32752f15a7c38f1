"""Small helpers for the processes that autotune starts."""

from __future__ import annotations

import os
import resource
import signal
import sys

TINYGRAD_VARIABLE = "AUTOTUNE_TINYGRAD"  # tells one of our child processes which folder to import tinygrad from


def python_command(module: str, *args: str) -> list[str]:
    """Run one of our modules. -P keeps a user's `random.py` in the working directory from shadowing a library."""
    return [sys.executable, "-P", "-m", module, *args]


def die_with_parent(parent: int, signal_number: int) -> None:
    """Have Linux send this process a signal when `parent` ends, even by SIGKILL."""
    if sys.platform == "linux":
        import ctypes

        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal_number)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal_number)


def describe_exit(code: int) -> str:
    return signal.strsignal(-code) or f"signal {-code}" if code < 0 else f"exit code {code}"


def one_math_thread() -> None:
    """Load numpy with one thread: its pool would spin on the cores that time kernels. Children are not affected."""
    name = "OPENBLAS_NUM_THREADS"
    before, os.environ[name] = os.environ.get(name), "1"
    import numpy  # noqa: F401

    if before is None:
        del os.environ[name]
    else:
        os.environ[name] = before


def drop_beam_and_debug() -> None:
    """For a command that uses tinygrad in its own process. A user's BEAM would search, and DEBUG would print."""
    for name in ("BEAM", "JITBEAM", "DEBUG"):
        os.environ.pop(name, None)


def peak_memory() -> int:
    """The most bytes that this process has held. Linux's `ru_maxrss` would count its parent's peak too."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status", "rb") as status:
        return 1024 * int(status.read().partition(b"VmHWM:")[2].split()[0])
