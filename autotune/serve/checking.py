"""Check a kernel on this machine before its first use, unless its binary is the one that a worker checked.

Our generators change, and the same source can be compiled wrongly by another compiler. The very binary that the program
would run is checked in a child process, so that a crash or a hang costs it nothing, and numpy stays out of it.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from autotune.compiler.device.place import Place
from autotune.compiler.runtime import start_up
from autotune.compiler.runtime.builder import Builder, Code, pickled
from autotune.errors import AutotuneError
from autotune.model.candidate import Candidate
from autotune.system.child import Child, ChildError, Died
from autotune.system.cores import usable_cores

_LIMIT_S = 600.0  # for a stall. A child keeps tighter limits of its own, on processor time
_MOST_CHILDREN = 4  # on a CPU. Each holds a kernel's buffers
_CHECKS_FOR_A_CHILD = 6  # starting one takes about as long as this many checks
_FAULTS = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP
_NOTICE = "checking tuned kernels whose binaries are new to this machine, once each, before their first use"


@dataclass(eq=False)
class Check:
    place: Place
    arguments: tuple[object, ...]  # of SpotCheck.why_wrong
    result: str | Exception | None = None


class _CheckingChild:
    """A child, and what it has been asked. It opens the device before each check, since an idle one ends itself."""

    def __init__(self, place: Place) -> None:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise AutotuneError("this program has no Python to start")
        environment = place.environment | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": _python_path()}
        self.place, self.child = place, Child(_spot_check, environment)
        self.check: Check | None = None
        self.is_opening, self.deadline = False, 0.0
        self.is_new = False  # it was started for the check that it has, so it cannot have ended from being idle

    def take(self, check: Check) -> None:
        self.check, self.is_opening, self.deadline = check, True, time.monotonic() + _LIMIT_S
        self.child.send("open", self.place.device)
        self.child.send("why_wrong", *check.arguments)

    def hear(self) -> None:
        """Take its next answer. Raises ChildError."""
        assert self.check is not None
        answer = self.child.receive(max(0.0, self.deadline - time.monotonic()))
        if self.is_opening:
            self.is_opening = False
        else:
            self.check.result, self.check = answer, None

    def end(self) -> None:
        if self.place.driver:
            self.child.finish()
        else:
            self.child.kill()


class Checker:
    """Runs checks side by side, in as many children as pay."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._has_said = say, False
        self._closed: dict[Place, Exception] = {}  # why no child can check on this device
        self._start_afresh()

    def expect(self, place: Place) -> None:
        """A check will probably follow, so a child may as well start now."""
        with self._turn():
            self._expected += 1
            self._staff(place, self._expected)

    def start(self, builder: Builder, candidate: Candidate, program: Code) -> Check:
        check = Check(builder.place, (builder.kernel, builder.target.flags, pickled(program), candidate))
        with self._turn():
            self._expected = 0
            self._waiting.append(check)
            self._advance(wait_s=0)
        return check

    def why_wrong(self, check: Check) -> str:
        """It is "" if the program is right. Raises why it could not be checked."""
        with self._turn():
            while check.result is None:
                self._advance(wait_s=1)
        if isinstance(check.result, Exception):
            raise check.result
        return check.result

    def announce(self) -> None:
        if not self._has_said:
            self._has_said = True
            self._say(_NOTICE)

    def close(self) -> None:
        with self._turn():
            while self._children:
                self._children.pop().end()

    def leave_gpus(self) -> None:
        """Call it before the program goes on. Even an idle child holds GPU memory, which the model may need."""
        with self._turn():
            for one in [each for each in self._children if each.place.driver and not each.check]:
                self._children.remove(one)
                one.end()

    def _advance(self, wait_s: float) -> None:
        self._deal()
        busy = [each for each in self._children if each.check]
        heard = wait([each.child.connection for each in busy], wait_s) if busy else []
        for one in (each for each in busy if each.child.connection in heard or time.monotonic() > each.deadline):
            try:
                one.hear()
            except ChildError as error:
                self._dismiss(one, error)
        self._deal()

    def _deal(self) -> None:
        for check in list(self._waiting):
            started = self._staff(check.place, len(self._waiting))
            if check.place in self._closed:
                check.result = self._closed[check.place]
            elif idle := next((each for each in self._children if each.place == check.place and not each.check), None):
                self.announce()
                idle.is_new = idle is started
                idle.take(check)
            else:
                continue
            self._waiting.remove(check)

    def _dismiss(self, one: _CheckingChild, error: ChildError) -> None:
        """After a failed launch, a driver's state cannot be trusted."""
        assert one.check is not None
        one.end()
        self._children.remove(one)
        if not one.is_opening:
            one.check.result = (isinstance(error, Died) and _fault(str(error))) or error
            return
        self._waiting.appendleft(one.check)
        if one.is_new:
            self._closed[one.place] = AutotuneError(f"a second process cannot use {one.place.device}: {error}")

    def _staff(self, place: Place, checks: int) -> _CheckingChild | None:
        most = 1 if place.driver else min(usable_cores(), _MOST_CHILDREN, 1 + checks // _CHECKS_FOR_A_CHILD)
        if place not in self._closed and sum(each.place == place for each in self._children) < most:
            try:
                self._children.append(_CheckingChild(place))
                return self._children[-1]
            except (AutotuneError, OSError) as error:
                self._closed[place] = error
        return None

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if self._pid != os.getpid():  # a fork may not use its parent's children
            self._start_afresh()
        with self._lock:
            try:
                yield
            except BaseException as error:  # Ctrl-C, perhaps in the middle of a message
                while self._children:
                    (one := self._children.pop()).end()
                    if one.check:
                        one.check.result = AutotuneError(f"the check was stopped by {type(error).__name__}")
                raise

    def _start_afresh(self) -> None:
        self._pid, self._lock, self._expected = os.getpid(), threading.Lock(), 0
        self._children: list[_CheckingChild] = []
        self._waiting: deque[Check] = deque()


def _spot_check() -> object:
    """In the child, which alone loads numpy."""
    from autotune.tune.measure.spot_check import SpotCheck

    start_up.keep_the_cpu_s_own_programs(contextlib.ExitStack())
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
