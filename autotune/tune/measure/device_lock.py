"""One worker at a time on a device, even among separate commands with separate stores."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

from autotune.model.program import DeviceInfo

_STALE_S = 20.0  # a holder that has not renewed for this long is frozen, and its lease has run out too


class DeviceLock:
    def __init__(self, device: DeviceInfo) -> None:
        card = (device.card or device.name).replace("NV", "CUDA")  # two back ends for the same GPUs
        name = "host" if device.on_host_cores else re.sub(r"\W", "-", card)
        self._path = os.path.join(tempfile.gettempdir(), f"autotune-device-{name}.lock")
        self._descriptor: int | None = None

    @contextlib.contextmanager
    def held(self, give_up: Callable[[], bool] = lambda: False) -> Iterator[bool]:
        """Wait for the device and hold it. Yields False if `give_up` returned True before the device came free."""
        start = time.monotonic()
        # A holder that has only just taken the lock has not renewed it yet, so wait a second before calling it stale.
        while not self._try(may_break=time.monotonic() - start > 1) and not give_up():
            time.sleep(0.02)
        try:
            yield self._descriptor is not None
        finally:
            descriptor, self._descriptor = self._descriptor, None
            if descriptor is not None:
                os.close(descriptor)

    @contextlib.contextmanager
    def held_and_renewed(self) -> Iterator[None]:
        with self.held(), self.renewed():
            yield

    @contextlib.contextmanager
    def renewed(self) -> Iterator[None]:
        """Keep the lock fresh from a thread, whenever it is held."""
        stopped = threading.Event()

        def keep_renewing() -> None:
            while not stopped.wait(_STALE_S / 5):
                self.renew()

        threading.Thread(target=keep_renewing, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def renew(self) -> None:
        if (descriptor := self._descriptor) is not None:
            with contextlib.suppress(OSError):
                os.utime(descriptor)

    def _try(self, may_break: bool) -> bool:
        try:
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW)  # with O_CREAT, /tmp refuses another user's
        except FileNotFoundError:
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT)
            os.fchmod(descriptor, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if may_break and time.time() - os.fstat(descriptor).st_mtime > _STALE_S:
                with contextlib.suppress(OSError):
                    os.unlink(self._path)
            os.close(descriptor)
            return False
        if not os.fstat(descriptor).st_nlink:  # another process removed it as stale while we were opening it
            os.close(descriptor)
            return False
        self._descriptor = descriptor
        self.renew()
        return True
