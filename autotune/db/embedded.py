"""A private redis-server on a Unix socket, shared by every command on this machine and gone after the last one."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from urllib.parse import quote

from autotune import settings
from autotune.db import append_log, keeper, log_layout
from autotune.errors import AutotuneError, FormatError
from autotune.system import tools
from autotune.system.relay import private_socket_folder

_START_LIMIT_S, _STOP_LIMIT_S = 60.0, 10.0
_LONGEST_SOCKET_PATH = 100
_MOST_REVIVALS, _REVIVALS_WITHIN_S = 3, 60.0
_DID_NOT_START = "the embedded Redis did not start"
_PARTS_OPTION, _REWRITE_WANTED = "appenddirname", "rewrite-wanted"
_SETTINGS = {
    "port": "0",
    "unixsocketperm": "700",
    "appendonly": "yes",
    "aof-load-truncated": "no",  # Redis would take a damaged length for the end, and cut all that follows in silence
    "aof-use-rdb-preamble": "no",  # see log_layout
    "save": "",
    "auto-aof-rewrite-min-size": "2mb",  # every start replays this log, and a lookup waits for that
    "loglevel": "warning",
}
# Not below the "autotune" logger, which some commands silence: a repair must always be seen.
log = logging.getLogger("autotune-redis")


def folder() -> Path:
    return settings.home() / "redis"


def has_data() -> bool:
    return any(folder().glob("appendonly*"))


def is_busy() -> bool:
    """Whether the server is being started or stopped. Whoever starts it holds the gate until it answers."""
    with contextlib.suppress(OSError):
        return keeper.is_held(str(folder()), "gate")
    return False


class Embedded:
    """One user's hold on the server. Any user starts it when it is not running, and the last one's `close` stops it."""

    def __init__(self) -> None:
        self._folder = str(folder())
        self._keeper: subprocess.Popen[bytes] | None = None
        self._hold: int | None = None
        self._revivals: list[float] = []
        try:
            with self._explained():
                folder().mkdir(0o700, parents=True, exist_ok=True)
                with keeper.gate(self._folder):
                    self.address = self._choose_address()
                    self._refuse_another_machines()
                    self._hold = keeper.open_lock(self._folder, "users")
                    fcntl.flock(self._hold, fcntl.LOCK_SH)
            self._ensure_running()
        except BaseException:
            self.close()
            raise
        self.url = f"unix://{quote(os.fsencode(self.address))}"

    def revive(self) -> None:
        """Start the server again after a failed connection. It comes back at the same address, with its data."""
        cause = f" ({words})" if (words := self._last_words()).startswith(keeper.KILLED) else ""
        self._revivals = [each for each in self._revivals if each > time.monotonic() - _REVIVALS_WITHIN_S]
        if len(self._revivals) >= _MOST_REVIVALS:
            raise self._failure("the embedded Redis keeps stopping")
        if self._ensure_running():
            self._revivals.append(time.monotonic())
            log.warning("autotune: the embedded Redis had stopped%s, and was started again", cause)

    def delete_log_copies(self, holding: Collection[str]) -> None:
        """Delete the copies from before a repair that hold any of these texts. The log has all their whole writes."""
        for copy in append_log.copies(Path(self._folder)) if holding else ():
            with contextlib.suppress(FileNotFoundError):
                data = copy.read_bytes()
                if any(text.encode() in data for text in holding):
                    copy.unlink()
                    log.warning(
                        "autotune: deleted %s, an old copy of the log with a removed name", _printable(str(copy))
                    )

    def close(self) -> None:
        if self._hold is None:
            return
        hold, self._hold = self._hold, None
        with contextlib.suppress(OSError, subprocess.TimeoutExpired), keeper.gate(self._folder):
            os.close(hold)
            if not keeper.is_held(self._folder, "users"):
                with contextlib.suppress(OSError):  # it was killed, or never started
                    keeper.command(self.address, "SHUTDOWN", _STOP_LIMIT_S)
                end = time.monotonic() + _STOP_LIMIT_S
                while keeper.is_held(self._folder, "server") and time.monotonic() < end:
                    time.sleep(0.002)
                keeper.remove_socket(self._folder, self.address)
                if self._keeper is not None:
                    self._keeper.wait(1)

    def _choose_address(self) -> str:
        """The socket's path. The first user chooses it, and it stays until the last user has left."""
        noted = Path(self._folder, "address")
        if not (keeper.is_held(self._folder, "users") or keeper.is_held(self._folder, "server")):
            address = os.path.join(self._folder, "socket")
            if len(os.fsencode(address)) > _LONGEST_SOCKET_PATH:
                address = os.path.join(private_socket_folder(), "socket")
            noted.write_bytes(os.fsencode(address))
        return os.fsdecode(noted.read_bytes())

    def _ensure_running(self) -> bool:
        """Start the server unless it is running, and return whether this call started it."""
        end = time.monotonic() + _START_LIMIT_S
        while not self._answers():
            with self._explained(), keeper.gate(self._folder):
                if self._hold is None:
                    return False  # a thread that outlived `close`
                if not keeper.is_held(self._folder, "server"):
                    self._start()
                    self._make_log_portable()
                    return True
                self._refuse_another_machines()
            if time.monotonic() > end:
                raise self._failure()
            time.sleep(0.003)
        return False

    def _refuse_another_machines(self) -> None:
        """A home on a network file system shares its locks with other machines, but not its socket."""
        noted = Path(self._folder, "host")
        if not (keeper.is_held(self._folder, "server") and noted.exists()):
            return
        if (host := os.fsdecode(noted.read_bytes())) != socket.gethostname() and not self._answers():
            message = (
                f"the store in {self._folder} is in use on the machine {host}, and serves one machine at a time. "
                "Wait until autotune ends there; or set AUTOTUNE_HOME to a folder of this machine's own; "
                "or, to share records, run a Redis and set AUTOTUNE_REDIS_URL on both"
            )
            raise AutotuneError(_printable(message))

    def _start(self) -> None:
        data = Path(self._folder)
        (data / "host").write_bytes(os.fsencode(socket.gethostname()))
        if second := log_layout.prepare(data):
            log.warning(
                "autotune: Redis 6 had started a second store beside this one. It was moved; to keep its records, run "
                "`store export` with AUTOTUNE_HOME=%s, and then `store import` here",
                _printable(str(second)),
            )
        if self._launch():
            return
        if f"'{_PARTS_OPTION} " in self._output():  # Redis 6, which quotes the option that it does not know
            if writer := log_layout.snapshot_writer(data):
                raise self._unreadable(writer)
            log_layout.join_parts(data)
            if self._launch():
                return
        if "RDB format version" in self._output() and (writer := log_layout.snapshot_writer(data)):
            raise self._unreadable(writer)
        if "Unknown command" in self._output():
            (data / _REWRITE_WANTED).touch()
            raise self._unreadable("a newer server")
        if not keeper.is_held(self._folder, "server") and (repair := append_log.cut_damaged_tail(data)):
            log.warning(
                "autotune: the embedded Redis's log had a damaged end, as after a power cut; "
                "cut off the last %d bytes, and kept a copy of the whole as %s",
                repair.cut_bytes,
                _printable(str(repair.copy)),
            )
            if self._launch():
                return
        raise self._failure()

    def _make_log_portable(self) -> None:
        """Have the server rewrite a log that starts with a snapshot, or has a command that another did not know."""
        wanted = Path(self._folder, _REWRITE_WANTED)
        if not (wanted.exists() or log_layout.snapshot_writer(Path(self._folder))):
            return
        wanted.unlink(missing_ok=True)
        end = time.monotonic() + _START_LIMIT_S
        with contextlib.suppress(OSError):
            keeper.command(self.address, "BGREWRITEAOF", 5)
            while b"aof_rewrite_in_progress:1" in keeper.command(self.address, "INFO persistence", 5):
                if time.monotonic() > end:
                    break
                time.sleep(0.01)

    def _unreadable(self, writer: str) -> AutotuneError:
        message = (
            f"{_DID_NOT_START}: {writer} wrote the store in {self._folder}, in a form that "
            f"{tools.require('redis-server')} cannot read. No data is lost. Run `autotune store ls` once with "
            "that server first on PATH, which converts the store for every server"
        )
        return AutotuneError(_printable(message))

    def _launch(self) -> bool:
        """Start the server, and return whether it came to answer."""
        server = tools.require("redis-server")
        chosen = {**_SETTINGS, "unixsocket": self.address}
        if log_layout.is_in_parts(Path(self._folder)):
            chosen[_PARTS_OPTION] = log_layout.PARTS_FOLDER  # stops Redis 6, which would otherwise start empty
        options = [part for name, value in chosen.items() for part in (f"--{name}", value)]
        script = [sys.executable, "-I", "-S", keeper.__file__]
        lock = keeper.open_lock(self._folder, "server")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with open(os.path.join(self._folder, "log"), "wb") as output:
                self._keeper = subprocess.Popen(
                    [*script, self._folder, self.address, str(lock), server, *options],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd="/",
                    env=os.environ | {"LC_ALL": "C"},  # Redis exits if LANG names a locale that is not installed
                    pass_fds=[lock],
                    start_new_session=True,
                )
        finally:
            os.close(lock)
        end = time.monotonic() + _START_LIMIT_S
        while time.monotonic() < end and keeper.is_held(self._folder, "server"):
            if self._answers():
                return True
            time.sleep(0.003)
        return False

    def _answers(self) -> bool:
        with contextlib.suppress(OSError):
            return keeper.command(self.address, "PING", 5).startswith(b"+PONG")
        return False

    def _failure(self, what: str = _DID_NOT_START) -> AutotuneError:
        return AutotuneError(_printable(f"{what}: {self._last_words() or 'no answer'} (see {self._folder}/log)"))

    def _last_words(self) -> str:
        return self._output().strip().rpartition("\n")[2]

    def _output(self) -> str:
        with contextlib.suppress(OSError):
            return Path(self._folder, "log").read_text(errors="replace")
        return ""

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            raise AutotuneError(_printable(f"{_DID_NOT_START}: {error}")) from None
        except OSError as error:
            message = f"cannot use {self._folder} for the embedded Redis: {error.strerror}; set AUTOTUNE_HOME"
            raise AutotuneError(_printable(message)) from None


def _printable(text: str) -> str:
    """A path may hold bytes that are not UTF-8, which neither a terminal nor JSON takes."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
