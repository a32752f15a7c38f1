"""Check a kernel on this machine before its first use, unless its binary is the one that a worker checked.

Our generators change, and the same source can be compiled wrongly by another compiler. The very binary that the program
would run is checked in a child process, so that a crash or a hang costs it nothing, and numpy stays out of it.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.compiler.codegen.builder import Builder, pickled
from autotune.compiler.codegen.code_hashes import binary_hash
from autotune.compiler.device.place import Place
from autotune.compiler.runtime import schedules
from autotune.errors import AutotuneError
from autotune.model.candidate import DEFAULT
from autotune.serve import check_results
from autotune.serve.choices import Choice, Reason, Rejected, rejecting

if TYPE_CHECKING:
    from autotune.system.child import Child

_OPEN_LIMIT_S, _CHECK_LIMIT_S = 60.0, 600.0  # the child keeps tighter limits, on processor time
_FAULTS = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP
_NOTICE = "checking tuned kernels whose binaries are new to this machine, once each, before their first use"


class Checker:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._has_said = say, False
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._children: dict[Place, Child] = {}  # each ends by itself once it is idle
        self._closed: dict[Place, str] = {}  # why no child can open this device

    def on(self, device: str) -> Callable[[Builder, Choice], None]:
        """What loads and checks a choice's program, on a device that is open in this process."""
        return functools.partial(self._load_and_check, device)

    def _load_and_check(self, device: str, builder: Builder, choice: Choice) -> None:
        with rejecting(Reason.NOT_LOADED):
            schedules.load(device, choice.code)
        self.check(Place.of(device), builder, choice)

    def check(self, place: Place, builder: Builder, choice: Choice) -> None:
        """Raises Rejected unless the choice's program may be used."""
        assert choice.offer is not None
        if choice.candidate == DEFAULT or (binary := binary_hash(choice.code)) == choice.offer.binary:
            return
        with rejecting(Reason.UNCHECKED):
            binary += place.drivers_own_hash(choice.code)
            name = check_results.name(builder.kernel, builder.target, place.driver, binary)
            if (wrong := check_results.read(name)) is None:
                self._notice_a_fork()
                with self._lock:
                    wrong = self._why_wrong(place, builder, choice)
                check_results.write(name, wrong)
        if wrong:
            raise Rejected(Reason.WRONG_HERE, wrong)

    def announce(self) -> None:
        if not self._has_said:
            self._has_said = True
            self._say(_NOTICE)

    def close(self) -> None:
        self._notice_a_fork()
        while self._children:
            place, child = self._children.popitem()
            child.finish(5.0 if place.driver else 0)  # a card's driver may have to shut it down

    def _why_wrong(self, place: Place, builder: Builder, choice: Choice) -> str:
        from autotune.system.child import ChildError, Died

        if place in self._closed:
            raise AutotuneError(self._closed[place])
        is_new = place not in self._children
        child = self._child(place)
        self.announce()
        try:
            child.call("open", place.device, timeout=_OPEN_LIMIT_S)
        except ChildError as error:
            self._children.pop(place).kill()
            if is_new:
                self._closed[place] = f"a second process cannot use {place.device}: {error}"
            return self._why_wrong(place, builder, choice)
        try:
            arguments = builder.kernel, builder.target.flags, pickled(choice.code), choice.candidate
            return child.call("why_wrong", *arguments, timeout=_CHECK_LIMIT_S)
        except ChildError as error:
            self._children.pop(place).kill()  # after a failed launch, a driver's state cannot be trusted
            if isinstance(error, Died) and (fault := _fault(str(error))):
                return fault
            raise
        except BaseException:  # Ctrl-C. Its reply would be taken for that of the next kernel
            self._children.pop(place).kill()
            raise

    def _child(self, place: Place) -> Child:
        from autotune.system.child import Child

        if place not in self._children:
            if getattr(sys, "frozen", False) or not sys.executable:
                raise AutotuneError("this program has no Python to start")
            environment = place.environment | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": _python_path()}
            self._children[place] = Child(_spot_check, environment)
        return self._children[place]

    def _notice_a_fork(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._lock, self._children = os.getpid(), threading.Lock(), {}


def _spot_check() -> object:
    """In the child, which alone loads numpy."""
    from autotune.tune.measure.spot_check import SpotCheck

    return SpotCheck()


def _fault(cause_of_death: str) -> str:
    """How the kernel ended the child. It is "" if something else may have, such as a lack of memory."""
    if cause_of_death.startswith(str(signal.strsignal(signal.SIGVTALRM))):
        return "it does not end"
    names = (str(signal.strsignal(number)) for number in _FAULTS)
    return next((f"it crashes: {name}" for name in names if cause_of_death.startswith(name)), "")


def _python_path() -> str:
    """Where the child finds its packages. The program may have put them on `sys.path` itself, or lack numpy."""
    folders = [os.environ.get("PYTHONPATH", "")]
    for name in ("numpy", "msgpack"):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            folders.append(str(Path(spec.origin).parents[1]))
        elif name == "numpy" and "AUTOTUNE_PACKAGES" not in os.environ:
            raise AutotuneError("the check needs numpy; run: pip install numpy")
    folders += [os.environ.get("AUTOTUNE_PACKAGES", ""), str(Path(__file__).parents[2])]
    return os.pathsep.join(dict.fromkeys(filter(None, folders)))
