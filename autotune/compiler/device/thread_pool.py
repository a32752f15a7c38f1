"""This process's thread pool, which thread_pool.c implements. It is built when the first kernel that uses it loads."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tinygrad import Device
from tinygrad.device import TinyELF
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import pool_slot
from autotune.compiler.device import native
from autotune.compiler.kernel import capture
from autotune.errors import one_line
from autotune.settings import MOST_THREADS

Phase = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, Phase, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
_TEAM_BYTES = 256 * MOST_THREADS + 4096
_C_FUNCTIONS = (
    *("pthread_create", "pthread_attr_init", "pthread_attr_setstacksize", "pthread_sigmask"),
    *("pthread_mutex_init", "pthread_mutex_lock", "pthread_mutex_unlock"),
    *("pthread_cond_init", "pthread_cond_wait", "pthread_cond_signal", "clock_gettime", "sched_yield"),
)


class Interface(ctypes.Structure):
    """`struct pool`: what a kernel sees. With one thread, it never calls `run`."""

    _fields_ = (("run", Run), ("threads", ctypes.c_int))


class _Team(ctypes.Structure):
    """The start of `struct team`."""

    _fields_ = (
        ("pool", Interface),
        *((name, ctypes.c_void_p) for name in _C_FUNCTIONS),
        ("monotonic_clock", ctypes.c_int),
        ("set_mask", ctypes.c_int),
        ("rouse", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
    )


class ThreadPool:
    def __init__(self) -> None:
        self._team = _Team.from_buffer(mmap.mmap(-1, _TEAM_BYTES, mmap.MAP_ANON | mmap.MAP_PRIVATE))
        self.interface: Interface = self._team.pool
        self.interface.threads = self._wanted = 1
        self.warn: Callable[[str], None] = lambda problem: None
        self._device = ""  # of the first kernel that wanted the pool
        self._program: Any = None
        self._has_failed, self._building = False, threading.Lock()
        os.register_at_fork(after_in_child=self._after_a_fork)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # its threads outlive the interpreter's last object

    def use(self, threads: int) -> None:
        """It holds for the kernels that are already loaded too."""
        with self._building:
            self._wanted = threads
            if threads > 1 and self._device and not (self._program or self._has_failed):
                self._build()
            self.interface.threads = threads if self._program else 1

    def bound(self, elf: TinyELF) -> TinyELF:
        """The program with this pool in its slot, if it has one."""
        if not pool_slot.is_in(elf.lib):
            return elf
        if not self._device:
            self._device = elf.target.device
            self.use(self._wanted)
        return replace(elf, lib=pool_slot.filled(elf.lib, ctypes.addressof(self._team)))

    def bind_what_tinygrad_loads(self, undo: contextlib.ExitStack) -> None:
        to_elf = UOp.to_elf
        capture.patch(undo, UOp, "to_elf", lambda program: self.bound(to_elf(program)))

    def rouse(self) -> None:
        """Before a timing. In a model the kernel before would have woken the threads."""
        if self._program and 1 < self.interface.threads <= self._wanted:
            self._team.rouse(ctypes.addressof(self._team))

    def _build(self) -> None:
        limits = f"MOST_THREADS = {MOST_THREADS}, OWN_SCRATCH_BYTES = {pool_slot.OWN_SCRATCH_BYTES}"
        try:
            library = ctypes.CDLL(None)
            for name in _C_FUNCTIONS:
                setattr(self._team, name, ctypes.cast(library[name], ctypes.c_void_p))
            self._team.monotonic_clock, self._team.set_mask = time.CLOCK_MONOTONIC, signal.SIG_SETMASK
            head = f"{pool_slot.INTERFACE}\nenum {{ {limits}, TEAM_BYTES = {_TEAM_BYTES} }};\n"
            self._program = native.load(Device[self._device], head + Path(__file__).with_suffix(".c").read_text())
        except Exception as error:  # whatever it is, the kernels can do their tasks themselves
            self._has_failed = True
            self.warn(f"kernels run on one thread, since the thread pool could not be built ({one_line(error)})")
        else:
            self._program.fxn(ctypes.byref(self._team))

    def _after_a_fork(self) -> None:
        self._building = threading.Lock()
        if self._program:
            self._program.fxn(ctypes.byref(self._team))


POOL = ThreadPool()
