"""The device, held in a child process that is restarted after a hang, a fault or memory growth."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from autotune import settings
from autotune.compiler import version
from autotune.compiler.device.devices import DeviceName
from autotune.errors import AutotuneError
from autotune.model.kernel import Work
from autotune.model.program import DeviceInfo, KernelInstance, Program
from autotune.model.target import Peaks, Target
from autotune.system.child import Child, ChildError, Raised
from autotune.system.tools import explain_device_error
from autotune.tune.measure.cases import USUAL, Case, Effort, Size
from autotune.tune.measure.deadline import Deadline

if TYPE_CHECKING:
    from autotune.tune.measure.glimpse import Glimpse

OPEN_LIMIT_S = 120.0
LOAD_LIMIT_S = 60.0
EXIT_LIMIT_S = 5.0
DEFAULT_RUN_LIMIT_S = 120.0
_LEAST_RUN_LIMIT_S, _RUN_LIMIT_FACTOR = 2.0, 20
_MEMORY_LIMIT = 2 << 30  # it starts afresh between kernels once it has held this much


class DeviceSick(AutotuneError):
    """The device does not open, or fails a known kernel. Nothing that it has just said can be trusted."""


def run_limit(default_s: float) -> float:
    """How long one run of a candidate may take."""
    return _LEAST_RUN_LIMIT_S + _RUN_LIMIT_FACTOR * default_s


def is_refusal(error: ChildError) -> bool:
    """Whether the driver only declined to start a kernel."""
    return isinstance(error, Raised) and error.kind == "Refused"


class Sandbox:
    @staticmethod
    def new_runner() -> object:
        """In the child, which alone loads tinygrad."""
        from autotune.tune.measure.runner import Runner

        return Runner()

    def __init__(self, device: DeviceName | None, environment: Mapping[str, str] | None = None) -> None:
        """`device` None is tinygrad's default device. Returns at once; `open` waits for the device."""
        settings.threads()  # a bad value is the user's to correct, and no fault of the device
        self._device, self._name = device, str(device) if device else None
        self._environment = environment or {}
        self._child: Child | None = self._spawn()
        self._info: DeviceInfo | None = None
        self._target: Target | None = None  # what the device was when it first opened
        self._instance: KernelInstance | None = None
        self.busy_s = 0.0
        self.deadline = Deadline()
        self.overhead_s = 0.0  # what the device's clock adds to a kernel, and is taken off again

    def open(self) -> DeviceInfo:
        if self._child is None:
            self._child = self._spawn()
        if self._info is None:
            try:
                self._info = self._child.receive(OPEN_LIMIT_S)
            except ChildError as error:
                self.close()
                version.require_supported()
                raise DeviceSick(explain_device_error(self._name, str(error))) from None
            self._pin(self._info)
        return self._info

    def _pin(self, info: DeviceInfo) -> None:
        """Left to choose again, tinygrad would pass over a GPU or a compiler that has failed, and take the next."""
        if self._device is None:
            kind, _, index = info.name.partition(":")
            self._device, self._name = DeviceName(kind, int(index or 0), kind), info.name
        self._target = self._target or info.target
        if info.target != self._target:
            self.close()
            raise DeviceSick(f"device {self._name} was {self._target} and is now {info.target}; restart the worker")

    def close(self) -> None:
        """End the sandbox's process.

        On a GPU it may exit by itself, so that tinygrad's drivers can shut the GPU down.
        """
        if self._child is not None:
            self._child.finish(EXIT_LIMIT_S if self._info and not self._info.on_host_cores else 0)
        self._child = self._info = None

    def self_test(self, instance: KernelInstance, program: Program) -> None:
        self.open()
        assert self._child is not None
        try:
            self._child.call("self_test", instance, program, timeout=LOAD_LIMIT_S)
        except ChildError:
            self.close()
            raise

    def peaks(self, cores: int) -> Peaks | None:
        self.open()
        assert self._child is not None
        try:
            return self._child.call("peaks", cores, timeout=LOAD_LIMIT_S)
        except ChildError:
            self.close()
            raise

    def work(self, instance: KernelInstance) -> Work:
        return self._call("work", instance, timeout=LOAD_LIMIT_S)

    def load(self, instance: KernelInstance, program: Program) -> None:
        self._call("load", instance, program, timeout=LOAD_LIMIT_S)

    def run_once(self, instance: KernelInstance, program: Program, limit_s: float) -> None:
        self.load(instance, program)
        self._call("run_once", instance, program, timeout=self._first_run_limit(limit_s))

    def examine(
        self, instance: KernelInstance, program: Program, default: Program | None, effort: Effort, limit_s: float
    ) -> str | None:
        """Why its output is wrong, or "". None if only the default can decide, and that was not given."""
        return self._call("examine", instance, program, default, effort, timeout=limit_s)

    def time_on_one_thread(self, instance: KernelInstance, program: Program, limit_s: float) -> float:
        self.load(instance, program)
        return self._call("time_on_one_thread", instance, program, timeout=limit_s)

    def time(self, instance: KernelInstance, program: Program, limit_s: float, case: Case = USUAL) -> float:
        self.load(instance, program)
        return self.times(instance, [program], limit_s, case)[0]

    def times(
        self, instance: KernelInstance, loaded: Sequence[Program], limit_s: float, case: Case = USUAL
    ) -> list[float]:
        """One sample of each, in one call."""
        found = self._call("times", instance, loaded, case, timeout=self._first_run_limit(limit_s))
        return [self._less_overhead(seconds) for seconds in found]

    def glimpse(self, instance: KernelInstance, program: Program, most_s: float, case: Case = USUAL) -> Glimpse:
        """On a CPU, one run that is cut short after this long."""
        self.load(instance, program)
        return self._call("glimpse", instance, program, most_s, case, timeout=DEFAULT_RUN_LIMIT_S + most_s)

    def other_sizes(self, instance: KernelInstance) -> list[Size]:
        """The bounds of a symbolic kernel's variables, where they differ from its usual size."""
        return self._call("other_sizes", instance, timeout=LOAD_LIMIT_S)

    def shares(self, instance: KernelInstance, program: Program, limit_s: float) -> tuple[float, ...]:
        return self._call("shares", instance, program, timeout=2 * limit_s)

    def _less_overhead(self, seconds: float) -> float:
        return max(seconds - self.overhead_s, seconds / 8)

    def _first_run_limit(self, limit_s: float) -> float:
        """A run's time limit. OpenCL gets more, because its drivers finish compiling during the first launch."""
        return limit_s + (LOAD_LIMIT_S / 4 if self.open().target.device == "CL" else 0)

    def _spawn(self) -> Child:
        environment = {"OPENBLAS_NUM_THREADS": "1", **({"DEV": self._device.dev} if self._device else {})}
        child = Child(self.new_runner, {**environment, **self._environment})
        child.send("open", self._name)
        return child

    def _call(self, method: str, instance: KernelInstance, *args: object, timeout: float) -> Any:
        self.deadline.enforce()
        if instance != self._instance and self._child is not None and self._child.peak_memory > _MEMORY_LIMIT:
            self.close()
        self._instance = instance
        self.open()
        assert self._child is not None
        start = time.monotonic()
        if self.open().on_host_cores:  # a GPU's driver may not survive being killed in a launch
            timeout = min(timeout, max(0.0, self.deadline.left_s))
        try:
            return self._child.call(method, instance, *args, timeout=timeout)
        except ChildError as error:
            # After a failed launch, a driver's state cannot be trusted.
            if not (is_refusal(error) or (isinstance(error, Raised) and method in ("load", "work"))):
                self.close()
            self.deadline.enforce()
            raise
        finally:
            self.busy_s += time.monotonic() - start
