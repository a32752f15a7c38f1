"""An object in a disposable process. It is spawned, never forked, and dies with its parent."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection
from typing import Any

from autotune.errors import one_line
from autotune.system.processes import TINYGRAD_VARIABLE, describe_exit, die_with_parent, peak_memory

# The compile cache would serve another compiler's binaries, and its lock could be held by a paused process.
_ENVIRONMENT = {"CCACHE": "0", "BEAM": "0", "DEBUG": "0", "VIZ": "0", "PROFILE": "0", "HCQ2": "0", "PARALLEL": "0"}
# Inside a user's program this module may have a private name, under which `python -m` could not run it.
_START = f"import sys, {__name__} as child; child._serve(*sys.argv[1:])"
_EXIT_LIMIT_S = 5.0


class ChildError(Exception):
    """The call did not return a result."""


class Raised(ChildError):
    """The call raised, and the process lives."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Died(ChildError):
    pass


class TimedOut(ChildError):
    pass


class Child:
    """An object in a child process, whose methods are called through a socket."""

    def __init__(self, make: Callable[[], object], environment: Mapping[str, str]) -> None:
        """The child calls `make`, which pickle must be able to name. It starts in the background."""
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by kill()
        inherited = {name: value for name, value in os.environ.items() if name != "AUTOTUNE_RUN_RELAY"}  # no hook here
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**inherited, **_ENVIRONMENT, **environment},
                process_group=0,  # Ctrl-C is the parent's business, and a signal to the group reaches the compiler
            )
        self.connection = Connection(ours.detach())
        self.peak_memory = 0
        with contextlib.suppress(OSError):  # receive() reports the death
            self.connection.send(make)

    def send(self, method: str, *args: object) -> None:
        self._output.truncate(0)
        with contextlib.suppress(OSError):  # receive() reports the death
            self.connection.send((method, args, True))

    def notify(self, method: str, *args: object) -> None:
        """A call with no reply. If it raises, the process ends, and the next `receive` says why."""
        with contextlib.suppress(OSError):
            self.connection.send((method, args, False))

    def receive(self, timeout: float) -> Any:
        try:
            if not self.connection.poll(timeout):
                self.kill()
                raise TimedOut(f"no answer in {timeout:.3g} s")
            error, result, self.peak_memory = self.connection.recv()
        except (EOFError, OSError):
            raise Died(self._cause_of_death()) from None
        if error:
            raise Raised(error, result)
        return result

    def call(self, method: str, *args: object, timeout: float) -> Any:
        self.send(method, *args)
        return self.receive(timeout)

    def signal(self, number: int) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def finish(self, timeout: float = _EXIT_LIMIT_S) -> None:
        """Let it end by itself, so that a GPU's driver can shut down. It is killed if it takes longer."""
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        self.kill()

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process inside a hung driver cannot be reaped
            self._process.wait(5)
        self.connection.close()
        self._output.close()

    def _cause_of_death(self) -> str:
        self._output.seek(0)
        last_words = self._output.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
        self.kill()
        cause = describe_exit(self._process.returncode or 0)
        return f"{cause}: {last_words}" if last_words else cause


class _TinygradFinder:
    """Takes tinygrad from another folder. Putting that on the path would bring its other packages along."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return PathFinder.find_spec(name, [os.environ[TINYGRAD_VARIABLE]]) if name == "tinygrad" else None


def _serve(descriptor: str, parent: str) -> None:
    import resource

    die_with_parent(int(parent), signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if TINYGRAD_VARIABLE in os.environ:
        sys.meta_path.insert(0, _TinygradFinder())
    connection = Connection(int(descriptor))
    served = connection.recv()()
    while True:
        try:
            method, args, wants_reply = connection.recv()
        except (EOFError, OSError):
            return
        if not wants_reply:
            getattr(served, method)(*args)
            continue
        try:
            reply = "", getattr(served, method)(*args)
        except Exception as error:
            reply = type(error).__name__, one_line(error)
        connection.send((*reply, peak_memory()))
