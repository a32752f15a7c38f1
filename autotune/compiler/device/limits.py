"""What an open device can do in a second, and what a kernel asks of it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tinygrad import Device, dtypes

from autotune.compiler.device import card_peaks, cold, cpu_peaks, target
from autotune.compiler.kernel import codec, groups, work
from autotune.model.kernel import Work
from autotune.model.program import KernelInstance
from autotune.model.target import Peaks

_BEYOND_A_CARD_S_CACHE = 1 << 30  # four times the largest. CUDA's clock empties the cache before each run


def peaks(name: str, cores: int) -> Peaks | None:
    """None for an emulator, whose timings say nothing of any hardware."""
    if target.of_device(name).model.startswith("emulated "):
        return None
    return cpu_peaks.measure(Device["CPU"], cores) if target.runs_on_host_cores(name) else card_peaks.measure(name)


def work_of(name: str, instance: KernelInstance) -> Work:
    """As the kernel is timed: its weights are cold only if they are taken out of the caches before each run."""
    device: Any = Device[name]
    weights = instance.weights.slots if cold.is_due(device, instance.weights.step_bytes) else ()
    kernel = codec.decode(instance.kernel, name)
    counted = work.count(kernel, instance.bindings, lambda slot, size: slot in weights and cold.is_evicted(size))
    if groups.is_group(kernel):  # its AST repeats what several members read, and a recipe may skip what is masked
        flops = sum(work.count(each, instance.bindings, lambda *_: False).flops for each in codec.members_of(kernel))
        counted = replace(counted, flops=flops, exact_flops=False, exact_bytes=False)
    if any(each.dtype_in == dtypes.float32 for each in device.renderer.tensor_cores):
        counted = replace(counted, exact_flops=False)  # they can beat the peak
    if target.runs_on_host_cores(name):
        return counted
    may_be_cached = target.of_device(name).device != "CUDA" and counted.bytes < _BEYOND_A_CARD_S_CACHE
    return replace(counted, exact_bytes=counted.exact_bytes and not may_be_cached)
