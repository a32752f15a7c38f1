"""Run a user's program with a hook in each of its Python processes, and answer what those hooks ask."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import msgpack

_BOOT = Path(__file__).parents[1] / "serve" / "boot"
_LAST_REQUEST_S = 0.2


class Relay:
    """A private socket whose requests `answer` serves, one at a time. boot/sitecustomize.py reads `variable`."""

    def __init__(self, variable: str, answer: Callable[[Any], Any]) -> None:
        self._variable, self._answer = variable, answer
        self._address = os.path.join(private_socket_folder(), "relay")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._address)
        self._listener.listen(128)
        self._answering = threading.Lock()
        self._serving: list[threading.Thread] = []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(os.path.dirname(self._address), ignore_errors=True)
        with contextlib.suppress(OSError):  # Linux needs this to wake accept(); macOS refuses it
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for thread in self._serving:  # the program did not wait for its last requests
            thread.join(_LAST_REQUEST_S)

    def environment(self) -> dict[str, str]:
        """What to add to the program's environment."""
        path = os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH"))))
        packages = str(Path(msgpack.__file__).parents[1])
        return {"PYTHONPATH": path, "AUTOTUNE_PACKAGES": packages, self._variable: self._address}

    def _accept(self) -> None:
        while True:
            try:
                connection = self._listener.accept()[0]
            except OSError:
                return
            thread = threading.Thread(target=self._serve, args=(connection,), daemon=True)
            thread.start()
            self._serving = [*(each for each in self._serving if each.is_alive()), thread]

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            try:
                request = _receive(connection)
                with self._answering:
                    reply = self._answer(request)
                connection.sendall(msgpack.packb(reply), getattr(socket, "MSG_NOSIGNAL", 0))
            except (OSError, ValueError):
                return  # the asking process died mid-message


def ask(address: str, request: Any, timeout: float, wait: bool = True) -> Any:
    """Send one request to a relay, and unless told not to `wait`, return its reply.

    Each has its own connection, so that threads and forks cannot mix their replies up.
    """
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        connection.connect(address)
        connection.sendall(msgpack.packb(request), getattr(socket, "MSG_NOSIGNAL", 0))
        connection.shutdown(socket.SHUT_WR)
        return _receive(connection) if wait else None


def private_socket_folder() -> str:
    """A new folder for a socket. A socket's path may hold only about 100 bytes, so a long TMPDIR is avoided."""
    return tempfile.mkdtemp(prefix="autotune-", dir="/tmp" if len(tempfile.gettempdir()) > 60 else None)


def _receive(connection: socket.socket) -> Any:
    return msgpack.unpackb(b"".join(iter(lambda: connection.recv(1 << 16), b"")))
