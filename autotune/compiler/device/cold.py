"""Take weights out of the device's caches before a timing, as the rest of a large model's step does."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tinygrad import Tensor, dtypes

from autotune.compiler.device import native

_USUAL_CACHE_BYTES = 32 << 20
# These neither empty their caches on request nor tell their size. AMD, NV and CUDA are emptied by their clocks.
_SWEPT_DEVICES = "MetalDevice", "CLDevice"
_SWEPT_BUFFERS, _SWEPT_BYTES_EACH = 2, 128 << 20  # the largest buffer that OpenCL guarantees
_SOURCE = """
void evict(const char* at, const char* end) {
#if defined(__x86_64__)
#if defined(__CLFLUSHOPT__)
  for (; at < end; at += 64) __asm__ volatile("clflushopt %0" : : "m"(*at));
#else
  for (; at < end; at += 64) __asm__ volatile("clflush %0" : : "m"(*at));
#endif
  __asm__ volatile("mfence" : : : "memory");
#elif defined(__aarch64__)
  for (; at < end; at += 64) __asm__ volatile("dc civac, %0" : : "r"(at));
  __asm__ volatile("dsb ish" : : : "memory");
#endif
}
"""


def is_due(device: Any, step_bytes: int) -> bool:
    """Half of the cache goes to a step's other buffers, and to other programs."""
    return native.is_cpu(device) and step_bytes > cache_bytes() // 2


def is_evicted(size: int) -> bool:
    """A larger buffer pushes itself out."""
    return size < 2 * cache_bytes()


def evict(device: Any, buffers: Sequence[Any]) -> None:
    for buffer in buffers:
        if is_evicted(buffer.nbytes):
            start = buffer._buf.va_addr
            _evictor(device).fxn(ctypes.c_uint64(start), ctypes.c_uint64(start + buffer.nbytes))


def gpu_evictor(device: Any, step_bytes: int) -> Callable[[], None] | None:
    """What empties the caches of a GPU whose clock does not, if a step's weights are too large to stay in them."""
    is_cold = type(device).__name__ in _SWEPT_DEVICES and step_bytes > _USUAL_CACHE_BYTES // 2
    return _sweep(device) if is_cold else None


@functools.cache
def _sweep(device: Any) -> Callable[[], None]:
    """Read and write more memory than a GPU's cache holds."""
    size = _SWEPT_BYTES_EACH // dtypes.uint32.itemsize
    buffers = [Tensor.empty(size, dtype=dtypes.uint32, device=device.device) for _ in range(_SWEPT_BUFFERS)]

    def sweep() -> None:
        for each in buffers:
            each.assign(each + 1).realize()
        device.synchronize()

    sweep()  # so that no run's time limit includes its compile
    return sweep


@functools.cache
def cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(each.read_text().strip().removesuffix("K")) << 10 for each in sizes), default=_USUAL_CACHE_BYTES)


@functools.cache
def _evictor(device: Any) -> Any:
    return native.load(device, _SOURCE)
