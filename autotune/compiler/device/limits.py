"""What an open device can do in a second, and what a kernel asks of it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tinygrad import Device

from autotune.compiler.device import card_peaks, cold, cpu_peaks, target
from autotune.compiler.kernel import codec, work
from autotune.program import KernelInstance
from autotune.types import Peaks, Work

_BEYOND_A_CARD_S_CACHE = 1 << 30  # four times the largest, whose size no driver is asked for


def peaks(name: str) -> Peaks | None:
    """None for an emulator, whose timings say nothing of any hardware."""
    if target.of_device(name).model.startswith("emulated "):
        return None
    return cpu_peaks.measure(Device["CPU"]) if target.runs_on_host_cores(name) else card_peaks.measure(name)


def work_of(name: str, instance: KernelInstance) -> Work:
    """As the kernel is timed: with its weights out of the cache where they are so in its model."""
    device: Any = Device[name]
    cold_slots = instance.weights.slots if cold.is_due(device, instance.weights.step_bytes) else ()
    counted = work.count(codec.decode(instance.kernel, name), instance.bindings, cold_slots)
    if target.runs_on_host_cores(name):
        return counted
    may_be_cached = target.of_device(name).device != "CUDA" and counted.bytes < _BEYOND_A_CARD_S_CACHE
    return replace(counted, exact_bytes=counted.exact_bytes and not may_be_cached)
