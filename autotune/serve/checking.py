"""Check a kernel on this machine before its first use, unless its binary is the one that a worker checked.

Our generators change, and the same source can be compiled wrongly by another compiler. The very binary that the program
would run is checked in a child process, so that a crash or a hang costs it nothing, and numpy stays out of it.
"""

from __future__ import annotations

import importlib.util
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tinygrad import Device
from tinygrad.engine import realize
from tinygrad.helpers import CCACHE, DEV
from tinygrad.uop.ops import UOp

from autotune.compiler import version
from autotune.compiler.codegen import parts
from autotune.compiler.codegen.build import build_and_compile, launchable
from autotune.compiler.codegen.code_hashes import binary_hash
from autotune.compiler.device import target as targets
from autotune.serve import check_results
from autotune.serve.choices import Choice, Chooser, FailedCheck, Reason
from autotune.errors import AutotuneError
from autotune.types import DEFAULT, digest

if TYPE_CHECKING:
    from autotune.system.child import Child

_PACKAGE = __name__.partition(".")[0]  # inside a user's program it may have a private name
_OPEN_LIMIT_S, _CHECK_LIMIT_S = 60.0, 120.0
_MOST_RUNS = 200  # of the default, that one check may take on top of its limit
_FAULTS = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP
_NOTICE = "checking tuned kernels whose binaries are new to this machine, once each, before their first use"


class Place(NamedTuple):
    """How another process opens the device that the program uses."""

    device: str
    dev: str  # the value for tinygrad's DEV
    driver: str  # a card's driver may compile the binary again. Empty for a CPU

    @classmethod
    def of(cls, device: str) -> Place:
        kind = device.partition(":")[0]
        return cls(device, repr(DEV.target(kind)), "" if kind == "CPU" else targets.driver(device))


class FirstUse:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._has_said = say, False
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._children: dict[Place, Child] = {}  # each ends by itself once it is idle
        self._closed: dict[Place, str] = {}  # why no child can open this device

    def on(self, device: str) -> Callable[[Chooser, Choice], None]:
        """The check to give to a chooser, for a device that is open in this process."""
        return lambda chooser, choice: self.check(Place.of(device), chooser, choice)

    def check(self, place: Place, chooser: Chooser, choice: Choice) -> None:
        """Returns if the choice's program may be used. Otherwise it raises FailedCheck, or why it was not checked."""
        assert choice.offer is not None
        if (binary := binary_hash(choice.ast)) == choice.offer.binary:
            return
        name = check_results.name(chooser.kernel, chooser.target, place.driver, binary + _drivers_own(place, choice))
        if (wrong := check_results.read(name)) is None:
            self._notice_a_fork()
            with self._lock:
                wrong = self._why_wrong(place, chooser, choice)
            check_results.write(name, wrong)
        if wrong:
            raise FailedCheck(Reason.WRONG_HERE, wrong)

    def announce(self) -> None:
        if not self._has_said:
            self._has_said = True
            self._say(_NOTICE)

    def close(self) -> None:
        self._notice_a_fork()
        while self._children:
            place, child = self._children.popitem()
            child.finish(5.0 if place.driver else 0)  # a card's driver may have to shut it down

    def _why_wrong(self, place: Place, chooser: Chooser, choice: Choice) -> str:
        from autotune.system.child import ChildError, Died

        if place in self._closed:
            raise AutotuneError(self._closed[place])
        is_new = place not in self._children
        child = self._child(place)
        self.announce()
        # This process lowers far sooner than a new one, and does so while the child starts.
        default = _pickled(build_and_compile(chooser.ast, DEFAULT, chooser.renderer))
        try:
            child.call("open", place.device, timeout=_OPEN_LIMIT_S)
        except ChildError as error:
            self._children.pop(place).kill()
            if is_new:
                self._closed[place] = f"a second process cannot use {place.device}: {error}"
            return self._why_wrong(place, chooser, choice)
        is_to_blame = False
        try:
            default_s = child.call("run_default", chooser.kernel, chooser.target.flags, default, timeout=_CHECK_LIMIT_S)
            is_to_blame = True
            limit_s = _CHECK_LIMIT_S + _MOST_RUNS * default_s
            return child.call("why_wrong", _pickled(choice.ast), choice.candidate, timeout=limit_s)
        except ChildError as error:
            self._children.pop(place).kill()  # after a failed launch, a driver's state cannot be trusted
            if is_to_blame and isinstance(error, Died) and (fault := _fault(str(error))):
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
            environment = {"DEV": place.dev, "CCACHE": str(CCACHE.value), "OPENBLAS_NUM_THREADS": "1"}
            environment |= {"PYTHONPATH": _python_path(), **version.installation().environment}
            self._children[place] = Child(f"{_PACKAGE}.measure.spot_check:SpotCheck", environment)
        return self._children[place]

    def _notice_a_fork(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._lock, self._children = os.getpid(), threading.Lock(), {}


def _drivers_own(place: Place, choice: Choice) -> str:
    """OpenCL compiles as it loads. Two of its compilers may report one version, but their binaries differ."""
    if not place.device.startswith("CL") or place.device not in Device._opened_devices:
        return ""
    return digest(*(realize.get_runtime(place.device, part).lib for part in parts.each(choice.ast)))


def _pickled(program: UOp) -> bytes:
    return pickle.dumps(launchable(program))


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
    folders += [os.environ.get("AUTOTUNE_PACKAGES", ""), str(Path(__file__).parents[3])]
    return os.pathsep.join(dict.fromkeys(filter(None, folders)))
