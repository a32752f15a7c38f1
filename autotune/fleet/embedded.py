"""A private redis-server on a Unix socket, shared by every command on this machine and gone after the last one."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import quote

from autotune import settings, tools
from autotune.errors import AutotuneError
from autotune.fleet import keeper
from autotune.relay import private_socket_folder

_START_LIMIT_S, _STOP_LIMIT_S = 60.0, 10.0
_LONGEST_SOCKET_PATH = 100
_SETTINGS = {
    "port": "0",
    "unixsocketperm": "700",
    "appendonly": "yes",
    "save": "",
    "auto-aof-rewrite-min-size": "2mb",  # every start replays this log, and a lookup waits for that
    "loglevel": "warning",
}


def folder() -> Path:
    return settings.home() / "redis"


def has_data() -> bool:
    return any(folder().glob("appendonly*"))


class Embedded:
    """One user's hold on the server. The first starts it, and the last one's `close` stops it."""

    def __init__(self) -> None:
        self._folder = str(folder())
        self._keeper: subprocess.Popen[bytes] | None = None
        self._hold: int | None = None
        try:
            folder().mkdir(0o700, parents=True, exist_ok=True)
            with keeper.gate(self._folder):
                self._address = self._running_address() if keeper.is_held(self._folder, "server") else self._start()
                self._hold = keeper.open_lock(self._folder, "users")
                fcntl.flock(self._hold, fcntl.LOCK_SH)
        except OSError as error:
            message = f"cannot use {self._folder} for the embedded Redis: {error.strerror}; set AUTOTUNE_HOME"
            raise AutotuneError(message) from None
        self.url = f"unix://{quote(self._address)}"
        self._wait_until_ready()

    def close(self) -> None:
        if self._hold is None:
            return
        hold, self._hold = self._hold, None
        with contextlib.suppress(OSError, subprocess.TimeoutExpired), keeper.gate(self._folder):
            os.close(hold)
            if not keeper.is_held(self._folder, "users"):
                keeper.command(self._address, "SHUTDOWN", _STOP_LIMIT_S)
                end = time.monotonic() + _STOP_LIMIT_S
                while keeper.is_held(self._folder, "server") and time.monotonic() < end:
                    time.sleep(0.002)
                if self._keeper is not None:
                    self._keeper.wait(1)

    def _running_address(self) -> str:
        return Path(self._folder, "address").read_text()

    def _start(self) -> str:
        server = tools.require("redis-server")
        address = os.path.join(self._folder, "socket")
        if len(address.encode()) > _LONGEST_SOCKET_PATH:
            address = os.path.join(private_socket_folder(), "socket")
        Path(self._folder, "address").write_text(address)
        options = [
            part for name, value in {**_SETTINGS, "unixsocket": address}.items() for part in (f"--{name}", value)
        ]
        lock = keeper.open_lock(self._folder, "server")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with open(os.path.join(self._folder, "log"), "wb") as log:
                self._keeper = subprocess.Popen(
                    [sys.executable, "-I", "-S", keeper.__file__, self._folder, address, str(lock), server, *options],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    pass_fds=[lock],
                    start_new_session=True,
                )
        finally:
            os.close(lock)
        return address

    def _wait_until_ready(self) -> None:
        end = time.monotonic() + _START_LIMIT_S
        while time.monotonic() < end and keeper.is_held(self._folder, "server"):
            with contextlib.suppress(OSError):
                if keeper.command(self._address, "PING", 5).startswith(b"+PONG"):
                    return
            time.sleep(0.003)
        self.close()
        log = Path(self._folder, "log")
        last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise AutotuneError(f"the embedded Redis did not start: {last_words or 'no answer'} (see {log})")
