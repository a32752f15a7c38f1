"""The sandbox's inside: the only code that opens the device. Each call stands alone, so a restart loses nothing."""

from __future__ import annotations

import time
import typing
from collections.abc import Sequence

from autotune.compiler.device import launch, limits
from autotune.model.kernel import Work
from autotune.model.program import DeviceInfo, KernelInstance, Program
from autotune.model.target import Peaks
from autotune.tune.measure import glimpse, task_check
from autotune.tune.measure.cases import USUAL, Case, Effort, Size
from autotune.tune.measure.examination import Examination
from autotune.tune.measure.loaded import LoadedKernel

_KEPT_BUFFER_BYTES = {True: 192 << 20, False: 4 << 30}  # of other kernels: on the host's cores, and on a GPU
_MOST_KERNELS = 32
_SAMPLE_S, _MOST_LAUNCHES = 1e-3, 20


class _NoDefault(Exception):
    pass


class Runner:
    def __init__(self) -> None:
        self._kernels: dict[KernelInstance, LoadedKernel] = {}  # the last used comes last

    def open(self, device: str | None) -> DeviceInfo:
        info = launch.open_device(device)
        self._device, self._most_kept_bytes = info.name, _KEPT_BUFFER_BYTES[info.on_host_cores]
        self._threads = info.threads
        return info

    def self_test(self, instance: KernelInstance, program: Program) -> None:
        """The program must add up its input."""
        kernel = LoadedKernel(launch.KernelBuffers(self._device, instance))
        [terms] = (kernel.contents(slot, USUAL) for slot in kernel.buffers.slots if not slot.written)
        if (answer := kernel.run(program, USUAL)[0][0][0]) != terms.sum():
            raise RuntimeError(f"the sum of {terms.tolist()} came out as {answer}")

    def peaks(self, cores: int) -> Peaks | None:
        return limits.peaks(self._device, cores)

    def work(self, instance: KernelInstance) -> Work:
        return limits.work_of(self._device, instance)

    def load(self, instance: KernelInstance, program: Program) -> None:
        """Allocate and fill the buffers and load the program, so that the run limit covers only the run."""
        kernel = self._loaded(instance)
        kernel.buffers.load(program)
        kernel.put_inputs(USUAL)

    def run_once(self, instance: KernelInstance, program: Program) -> None:
        kernel = self._loaded(instance)
        kernel.buffers.launch(program, kernel.values(USUAL.size))

    def examine(
        self, instance: KernelInstance, program: Program, default: Program | None, effort: Effort
    ) -> str | None:
        """Why its output is wrong, or "". None if only the default can decide, and that was not given."""

        def the_default() -> Program:
            if default is None:
                raise _NoDefault
            return default

        try:
            return Examination(self._loaded(instance), program, the_default, self._threads).why_wrong(effort)
        except _NoDefault:
            return None

    def time_on_one_thread(self, instance: KernelInstance, program: Program) -> float:
        with task_check.on_threads(1):
            return self._sample(self._loaded(instance), program, USUAL)

    def times(self, instance: KernelInstance, programs: Sequence[Program], case: Case) -> list[float]:
        return [self._sample(self._loaded(instance), program, case) for program in programs]

    def glimpse(self, instance: KernelInstance, program: Program, most_s: float, case: Case) -> glimpse.Glimpse:
        kernel = self._loaded(instance)
        return glimpse.take(kernel.buffers, program, kernel.values(case.size), most_s)

    def other_sizes(self, instance: KernelInstance) -> list[Size]:
        kernel = self._loaded(instance)
        return [size for size in typing.get_args(Size) if kernel.values(size) != kernel.values(USUAL.size)]

    def shares(self, instance: KernelInstance, program: Program) -> tuple[float, ...]:
        """How a program's time divides among the parts that its recipe lists."""
        kernel = self._loaded(instance)
        runs = [kernel.buffers.launch_parts(program, kernel.values(USUAL.size)) for _ in range(2)]
        times = [min(each) for each, is_repair in zip(zip(*runs), launch.repairs(program)) if not is_repair]
        return tuple(each / sum(times) for each in times)

    @staticmethod
    def _sample(kernel: LoadedKernel, program: Program, case: Case) -> float:
        """One timing. A short kernel is launched several times and the fastest counts, which also warms it up."""
        values, end = kernel.values(case.size), time.perf_counter() + _SAMPLE_S
        times = [kernel.buffers.launch(program, values)]
        while len(times) < _MOST_LAUNCHES and time.perf_counter() < end:
            times.append(kernel.buffers.launch(program, values))
        return min(times)

    def _loaded(self, instance: KernelInstance) -> LoadedKernel:
        if (kernel := self._kernels.pop(instance, None)) is None:
            self._keep_at_most(self._most_kept_bytes)
            try:
                kernel = LoadedKernel(launch.KernelBuffers(self._device, instance))
            except MemoryError:
                self._keep_at_most(0)
                kernel = LoadedKernel(launch.KernelBuffers(self._device, instance))
        self._kernels[instance] = kernel
        return kernel

    def _keep_at_most(self, limit: int) -> None:
        """One that is too large by itself goes first, so that it does not push all the others out."""
        self._kernels = {instance: each for instance, each in self._kernels.items() if each.buffers.bytes <= limit}
        while len(self._kernels) > _MOST_KERNELS or sum(each.buffers.bytes for each in self._kernels.values()) > limit:
            del self._kernels[next(iter(self._kernels))]
        launch.release_memory(self._device)
