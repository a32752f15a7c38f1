"""Measure how fast the host's cores multiply and read, all at once.

Each thread repeats a small piece of work, and counts the pieces that end in each short window of time. The best window
gives the rate, so a thread that loses its core for a while does not lower it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tinygrad.device import Buffer
from tinygrad.dtype import dtypes

from autotune.compiler.device import cold, native
from autotune.model.target import Peaks

_PIECE_BYTES, _PIECE_FLOPS = 1 << 16, 3 << 17
_ALL_BYTES, _LEAST_THREAD_BYTES = 16 << 20, 2 << 20  # what is read from memory: by all threads together, and by each
_WAYS_TO_READ = 5  # which is the fastest differs from CPU to CPU
_STEADY = 0.75  # of the best window: what the median one reaches on a core that nothing else wants
_LEAST_SCALING = 0.45  # of one core's arithmetic for each core. Two hardware threads may share one core's units
_SOURCE = f"""
#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
#define SUMS 24
#else
#define SUMS 12
#endif
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)
typedef float vector __attribute__((vector_size(BYTES), aligned(4)));
typedef struct {{ long seconds, nanoseconds; }} moment;

// One piece of `length` bytes, which are read as several streams. The streams start in different sets of the cache.
#define READ(STREAMS, PREFETCH) {{ \\
  long piece = {_PIECE_BYTES} / BYTES, gap = (length / STREAMS - 320) / BYTES, step = 16 / STREAMS; \\
  const vector* at = data + done % (length / {_PIECE_BYTES}) * piece / STREAMS; \\
  for (long left = piece / 16; left; left--, at += step) EACH(i, 16) {{ \\
    const vector* next = at + i / step * gap + i % step; \\
    if (PREFETCH && i % step * BYTES % 64 == 0) __builtin_prefetch((const char*)next + PREFETCH); \\
    sums[i % 8] += *next; \\
  }} \\
}}

// With no `length`, it multiplies and adds. Otherwise it reads `data` in one of five ways: over and over, or `once`.
__attribute__((min_vector_width(BYTES * 8)))
void probe(int (*clock)(int, moment*), long clock_id, long start, long window, long windows, long* pieces,
           const vector* data, long length, long way, long once, vector* result) {{
  vector sums[SUMS], factor = data[SUMS], term = data[SUMS + 1];
  EACH(i, SUMS) sums[i] = data[i];
  moment now;
  do clock(clock_id, &now); while (now.seconds * 1000000000 + now.nanoseconds < start);
  for (long done = 0; !once || done < length / {_PIECE_BYTES}; done++) {{
    if (length) switch (way) {{
      case 0: READ(1, 0) break;
      case 1: READ(1, 2048) break;
      case 2: READ(4, 1024) break;
      case 3: READ(8, 0) break;
      default: READ(16, 0)
    }} else {{
      for (long left = {_PIECE_FLOPS} / (SUMS * BYTES / 2); left; left--)
        EACH(i, SUMS) sums[i] = sums[i] * factor + term;
    }}
    clock(clock_id, &now);
    long index = (now.seconds * 1000000000 + now.nanoseconds - start) / window;
    if (index >= windows) break;
    pieces[index]++;
  }}
  EACH(i, SUMS) result[i] = sums[i];
}}
"""


def measure(device: Any, count: int) -> Peaks:
    """On `count` cores of tinygrad's CPU. It takes about a twentieth of a second."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(count))
    size = max(_ALL_BYTES, count * _LEAST_THREAD_BYTES)
    data = Buffer(device.device, size, dtypes.uint8).allocate()
    ctypes.memset(data._buf.va_addr, 0x3F, size)  # every float is about 0.75, so no sum overflows or is denormal
    program = native.load(device, _SOURCE)
    one_core, _ = _Team(device, program, data, 1, allowed).flops()
    peaks = _Team(device, program, data, count, allowed).peaks()
    return replace(peaks, quiet=peaks.quiet and peaks.flops >= _LEAST_SCALING * count * one_core)


class _Team:
    """Some threads, each with its own part of the data."""

    def __init__(self, device: Any, program: Any, data: Buffer, count: int, allowed: Sequence[int]) -> None:
        self._device, self._program, self._data, self._count, self._allowed = device, program, data, count, allowed
        self._data_in_pieces = [
            data.view(_LEAST_THREAD_BYTES, dtypes.uint8, at).ensure_allocated()
            for at in range(0, data.nbytes, _LEAST_THREAD_BYTES)
        ]
        self._part = data.nbytes // count // _PIECE_BYTES * _PIECE_BYTES

    def flops(self) -> tuple[float, bool]:
        """With whether every thread had its core to itself."""
        pieces = self._run(window_us=500, windows=8)
        is_steady = all(sorted(each)[len(each) // 2 - 1] >= _STEADY * max(each) > 0 for each in pieces)
        return _best(pieces, 500) * _PIECE_FLOPS, is_steady

    def peaks(self) -> Peaks:
        flops, is_steady = self.flops()
        caches = []
        for size in _cache_sizes(self._allowed, self._count):
            length = max(1, min(size // 4 // self._count, self._part) // _PIECE_BYTES) * _PIECE_BYTES
            caches.append((size, _best(self._run(250, 16, length), 250) * _PIECE_BYTES))

        memory, ran_together = 0.0, False
        for way in range(_WAYS_TO_READ):
            cold.evict(self._device, self._data_in_pieces)
            pieces = self._run(100, 40, self._part, way, once=True)
            memory = max(memory, _best(pieces, 100) * _PIECE_BYTES)
            ran_together = ran_together or any(map(all, zip(*pieces)))
        caches = [(size, max(rate, memory)) for size, rate in caches]
        return Peaks(flops, memory, tuple(caches), self._count, is_steady and ran_together)

    def _run(self, window_us: int, windows: int, length: int = 0, way: int = 0, once: bool = False) -> list[list[int]]:
        """How many pieces each thread ended in each window."""
        clock = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0
        counts = [(ctypes.c_long * (windows + 16))() for _ in range(self._count)]  # padded: none share a cache line
        start = 0

        def set_the_start() -> None:
            nonlocal start
            start = time.clock_gettime_ns(time.CLOCK_MONOTONIC) + 200_000 * (1 + self._count)  # once all have woken

        def work(index: int) -> None:
            if self._count == len(self._allowed):  # of fewer, the system knows best which ones share no core
                with contextlib.suppress(AttributeError, OSError):
                    os.sched_setaffinity(0, {self._allowed[index]})  # of this thread alone
            result = ctypes.create_string_buffer(24 * 64)
            all_are_up.wait()
            timing = clock, time.CLOCK_MONOTONIC, start, 1000 * window_us, windows, ctypes.addressof(counts[index])
            reading = self._data._buf.va_addr + index * self._part, length, way, once
            self._program.fxn(*map(ctypes.c_uint64, (*timing, *reading, ctypes.addressof(result))))

        all_are_up = threading.Barrier(self._count, set_the_start)
        threads = [threading.Thread(target=work, args=(index,), daemon=True) for index in range(self._count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [each[:windows] for each in counts]


def _best(pieces: Sequence[Sequence[int]], window_us: int) -> float:
    """The pieces a second of all threads together, in their best window."""
    return max(map(sum, zip(*pieces))) / window_us * 1e6


def _cache_sizes(allowed: Sequence[int], count: int) -> list[int]:
    """The most that `count` of these cores have of each level from the second on, with the smaller levels added."""
    levels: defaultdict[int, dict[str, int]] = defaultdict(dict)
    for core in allowed:
        for cache in Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*"):
            with contextlib.suppress(OSError, ValueError):
                level, users, size = ((cache / n).read_text().strip() for n in ("level", "shared_cpu_list", "size"))
                levels[int(level)][users] = int(size.removesuffix("K")) << 10
    sizes = [sum(sorted(levels[level].values())[-count:]) for level in sorted(levels) if level > 1]
    return [sum(sizes[: at + 1]) for at in range(len(sizes))] or [cold.cache_bytes()]
