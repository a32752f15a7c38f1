"""How one launch is timed. Most back ends time it on the device, so tinygrad's own figure is used.

AMD and NV submit two timestamps in one batch with the kernel. METAL times a command buffer that holds only the kernel,
and CL the kernel's profiling event. Each counts the device's own dispatch, and none the host's cost of launching.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

Launch = Callable[[bool], Any]  # starts the kernel. Given True, it waits and returns tinygrad's time for it

_LEAST_FLUSH_BYTES, _CACHES_PER_FLUSH = 64 << 20, 4
_MOST_FLUSHES = 8


@functools.cache
def of_device(device: Any) -> Callable[[Launch], float]:
    if type(device).__name__ == "CUDADevice" and not device.renderer.target.interface.startswith("MOCK"):
        return _QueuedClock(device)

    def timed_by_tinygrad(launch: Launch) -> float:
        if hasattr(device, "invalidate_caches"):
            device.invalidate_caches()
        return float(launch(True))

    return timed_by_tinygrad


class _QueuedClock:
    """On an idle GPU, CUDA's events also count the time that Python takes to launch, which is 4 us or more.

    So the launch is queued behind a large fill. That empties the cache too, as the other layers of a model would.
    """

    def __init__(self, device: Any) -> None:
        from tinygrad.device import Buffer
        from tinygrad.dtype import dtypes
        from tinygrad.runtime.autogen import cuda
        from tinygrad.runtime.ops_cuda import check

        self._cuda, self._check = cuda, check
        cache_bytes = ctypes.c_int()
        attribute = cuda.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
        check(cuda.cuDeviceGetAttribute(ctypes.byref(cache_bytes), attribute, device.cu_device))
        size = max(_LEAST_FLUSH_BYTES, _CACHES_PER_FLUSH * cache_bytes.value) // 4
        self._flush = Buffer(device.device, size, dtypes.uint32).allocate()
        self._start, self._end = cuda.CUevent(), cuda.CUevent()
        for event in (self._start, self._end):
            check(cuda.cuEventCreate(ctypes.byref(event), 0))

    def __call__(self, launch: Launch) -> float:
        """Time one launch. If the fills ended before the launch was queued, try again with more of them."""
        flushes = 2
        while not self._queue(launch, flushes) and flushes < _MOST_FLUSHES:
            flushes *= 2
        milliseconds = ctypes.c_float()
        self._check(self._cuda.cuEventElapsedTime(ctypes.byref(milliseconds), self._start, self._end))
        return milliseconds.value * 1e-3

    def _queue(self, launch: Launch, flushes: int) -> bool:
        cuda, check = self._cuda, self._check
        for _ in range(flushes):
            check(cuda.cuMemsetD32Async(self._flush._buf, 0, self._flush.size, None))
        check(cuda.cuEventRecord(self._start, None))
        launch(False)
        check(cuda.cuEventRecord(self._end, None))
        in_time = cuda.cuEventQuery(self._start) == cuda.CUDA_ERROR_NOT_READY
        check(cuda.cuEventSynchronize(self._end))
        return in_time
