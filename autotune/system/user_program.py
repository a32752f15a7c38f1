"""The user's program as a child process that gets each signal once, and that never outlives this process.

An exec would deliver signals with no work. But then nothing would be left to write the summary and the statistics
after the program ends, and before its caller goes on.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from autotune.system.processes import die_with_parent

_JOB_CONTROL = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}  # sent to the group
_OUR_OWN_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGPIPE, signal.SIGXFSZ}
_PASSED_ON = signal.valid_signals() - _JOB_CONTROL - _OUR_OWN_FAULTS - {signal.SIGKILL, signal.SIGCHLD}
_SWEEP_S = 0.05  # systemd and Slurm signal a job's processes one by one, so the witness may get it a little after us


class UserProgram:
    """It stays in our process group, so the terminal treats it as it would without us."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Takes over this process's signals. Raises OSError if the command cannot be started."""
        parent = os.getpid()
        # Python writes each signal's number to this pipe, whichever thread it interrupts. The handlers do nothing.
        self._received, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        inherited = {number: signal.signal(number, lambda *_: None) for number in _PASSED_ON}
        inherited[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it loses the exit code

        def prepare() -> None:
            for number, handler in inherited.items():  # what `nohup` ignored stays ignored
                signal.signal(number, signal.SIG_IGN if handler == signal.SIG_IGN else signal.SIG_DFL)
            die_with_parent(parent, signal.SIGKILL)

        self._process = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
        self._witness = _Witness(command)
        threading.Thread(target=self._pass_signals_on, daemon=True).start()

    def wait(self) -> int:
        """Its exit code, or minus the signal that ended it."""
        code = self._process.wait()
        self._witness.close()
        return code

    def _pass_signals_on(self) -> None:
        while numbers := os.read(self._received, 256):
            time.sleep(_SWEEP_S)
            for number in numbers:
                with contextlib.suppress(OSError):  # the program has ended
                    if not self._witness.also_received(number) or os.getpgid(self._process.pid) != os.getpgrp():
                        self._process.send_signal(number)


class _Witness:
    """Tells a signal that was sent to this process alone from one that the program was sent too. See witness.py."""

    def __init__(self, command: Sequence[str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._process: subprocess.Popen[bytes] | None = None
        # `pkill -f` must match the witness only if it also matches the program. So the witness's command line includes
        # the program's, and has no path with "autotune" in it.
        words = [os.path.realpath(sys.executable), "-I", "-S", "witness.py", *command]
        blocked = signal.pthread_sigmask(signal.SIG_SETMASK, _PASSED_ON)
        with theirs, contextlib.suppress(OSError):  # without a witness, every signal is passed on
            end = theirs.fileno()
            self._process = subprocess.Popen(
                words, stdin=end, stdout=end, stderr=subprocess.DEVNULL, cwd=Path(__file__).parent
            )
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked - _PASSED_ON)

    def also_received(self, number: int) -> bool:
        try:
            self._socket.sendall(bytes([number]))
            return self._socket.recv(1) == b"\1"
        except OSError:
            return False

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


def end_like(code: int) -> NoReturn:
    """Exit with this code, or die of this signal. A shell leaves a loop only if its command died of Ctrl-C."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core file would overwrite the program's
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
        code = 128 - code  # a container's first process cannot kill itself
    sys.exit(code)
