"""The embedded redis-server's parent. It stops the server if the last user was killed before it could.

Run as a script with no site packages, so that it starts in milliseconds: it may import only the standard library.
Every start, join and stop happens while holding `gate.lock`. Each user holds `users.lock` shared, and the keeper and
its server hold `server.lock` for as long as they live.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator

_POLL_S = 0.5
KILLED = "it died of the signal: "  # the log's last line, if so


def open_lock(folder: str, name: str) -> int:
    return os.open(os.path.join(folder, f"{name}.lock"), os.O_RDWR | os.O_CREAT, 0o600)


@contextlib.contextmanager
def gate(folder: str) -> Iterator[None]:
    descriptor = open_lock(folder, "gate")
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a process forked meanwhile would keep it locked past close()
        os.close(descriptor)


def is_held(folder: str, name: str) -> bool:
    descriptor = open_lock(folder, name)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def command(address: str, text: str, timeout: float) -> bytes:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        connection.connect(address)
        connection.sendall(f"{text}\r\n".encode())
        return connection.recv(4096)


def remove_socket(folder: str, address: str) -> None:
    """Remove the socket, and its temporary folder if it has one of its own."""
    with contextlib.suppress(OSError):
        os.unlink(address)
    if os.path.dirname(address) != folder:
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(address))


def _unused(folder: str) -> bool:
    """Whether the last user has gone. If so the gate stays locked, so that nobody joins a server that is stopping."""
    try:
        descriptor = open_lock(folder, "gate")
    except OSError:
        return True  # the folder was deleted
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not is_held(folder, "users"):
            return True
    os.close(descriptor)
    return False


def main(folder: str, address: str, lock: str, *server_command: str) -> None:
    ended, running = os.pipe()
    # Python ignores SIGXFSZ. The server must too, so that a limit on file size is an error that it reports.
    server = subprocess.Popen(server_command, cwd=folder, pass_fds=[int(lock), running], restore_signals=False)
    os.close(running)
    while not select.select([ended], [], [], _POLL_S)[0]:
        if _unused(folder):
            server.terminate()
            try:
                server.wait(30)
            except subprocess.TimeoutExpired:
                server.kill()
            remove_socket(folder, address)
            break
    if (code := server.wait()) < 0:
        print(f"{KILLED}{signal.strsignal(-code)}", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
