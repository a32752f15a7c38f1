"""The sandbox's inside: the only code that opens the device. Each call stands alone, so a restart loses nothing."""

from __future__ import annotations

import time
import typing
from collections.abc import Sequence

import numpy as np

from autotune.compiler.device import launch, limits
from autotune.model.kernel import Work
from autotune.model.program import DeviceInfo, KernelInstance, Program
from autotune.model.target import Peaks
from autotune.tune.measure import choose_cases, glimpse, same_bits, task_check
from autotune.tune.measure.cases import USUAL, Case, Fill, Size
from autotune.tune.measure.loaded import LoadedKernel, Outputs

_OUTPUT_CACHE_BYTES, _MOST_OUTPUTS = 128 << 20, 512
_KEPT_BUFFER_BYTES = {True: 192 << 20, False: 4 << 30}  # of other kernels: on the host's cores, and on a card
_MOST_KERNELS = 32
_SAMPLE_S, _MOST_LAUNCHES = 1e-3, 20


class Runner:
    def __init__(self) -> None:
        self._kernels: dict[KernelInstance, LoadedKernel] = {}  # the last used comes last
        self._outputs: dict[tuple[KernelInstance, tuple[str, bool], Case], Outputs] = {}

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

    def cases(self, instance: KernelInstance, reference: Program) -> list[Case]:
        return choose_cases.choose(self._loaded(instance), lambda case: self._output(instance, reference, case))

    def remember(self, instance: KernelInstance, program: Program, case: Case) -> float | None:
        """Run on a case and keep the outputs. Returns the time, or None if they were already kept."""
        key, seconds = (instance, program.key, case), None
        if (found := self._outputs.pop(key, None)) is None:
            found, seconds = self._loaded(instance).run(program, case)
        self._outputs[key] = found
        while len(self._outputs) > _MOST_OUTPUTS or (
            len(self._outputs) > 3 and self._kept_bytes() > _OUTPUT_CACHE_BYTES
        ):
            del self._outputs[next(iter(self._outputs))]
        return seconds

    def error(self, instance: KernelInstance, program: Program, reference: Program, case: Case) -> float:
        """How far two programs' outputs differ, in units of the kernel's tolerance."""
        kernel, theirs = self._loaded(instance), self._output(instance, reference, case)
        if (error := kernel.error(self._output(instance, program, case), theirs, case)) <= 1:
            return error
        # A wrong kernel that was only timed may have written to the inputs, so both run again on fresh ones.
        fresh = []
        for each in (program, reference):
            kernel.distrust_inputs()
            fresh.append(kernel.run(each, case)[0])
            self._outputs[instance, each.key, case] = fresh[-1]
        kernel.distrust_inputs()
        return kernel.error(fresh[0], fresh[1], case)

    def first_difference(
        self, instance: KernelInstance, program: Program, reference: Program, cases: Sequence[Case]
    ) -> tuple[int, float] | None:
        """The first of the cases on which their outputs differ by more than the tolerance, and by how much."""
        errors = ((at, self.error(instance, program, reference, case)) for at, case in enumerate(cases))
        return next(((at, error) for at, error in errors if error > 1), None)

    def keeps_nans(self, instance: KernelInstance, program: Program, default: Program) -> bool:
        """Whether inputs that are all NaN give a NaN wherever the default gives one. Only a maximum can lose them."""
        if not self._loaded(instance).buffers.operands.has_maximum:
            return True
        ours, theirs = (self._output(instance, each, Case(Fill.NAN)) for each in (program, default))
        return all(np.isnan(mine[np.isnan(other)]).all() for mine, other in zip(ours, theirs))

    def keeps_its_inputs(self, instance: KernelInstance, program: Program) -> bool:
        kernel = self._loaded(instance)
        for _ in range(2):  # the first time, an earlier kernel may be to blame
            kernel.run(program, USUAL)
            if kernel.inputs_are_intact(USUAL):
                return True
            kernel.distrust_inputs()
        return False

    def fault_in_rounding(self, instance: KernelInstance, program: Program, default: Program) -> str:
        return same_bits.why_wrong(self._loaded(instance), program, default)

    def fault_in_tasks(self, instance: KernelInstance, program: Program) -> str:
        return task_check.why_wrong(self._loaded(instance), program, self._threads)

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

    def _output(self, instance: KernelInstance, program: Program, case: Case) -> Outputs:
        self.remember(instance, program, case)
        return self._outputs[instance, program.key, case]

    def _kept_bytes(self) -> int:
        return sum(array.nbytes for found in self._outputs.values() for array in found)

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
        while len(self._kernels) > _MOST_KERNELS or sum(each.buffers.bytes for each in self._kernels.values()) > limit:
            del self._kernels[next(iter(self._kernels))]
        launch.release_memory(self._device)
