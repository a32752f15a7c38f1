"""Measure how fast a GPU multiplies and reads, with kernels that do little else. Its own clock times them."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterable

from tinygrad import Device, Tensor, dtypes
from tinygrad.codegen.opt import KernelOptError

from autotune.compiler.codegen.build import build_and_compile, launchable
from autotune.compiler.device import launch
from autotune.compiler.kernel import capture, codec
from autotune.model.candidate import Candidate, Opt
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance, Program
from autotune.model.target import Peaks

_CHAIN, _STEPS, _ROWS = 32, 256, 16
_RUNS = 5


def measure(device: str, size: int = 512 << 20) -> Peaks:
    """`size` is the bytes to read, which must be more than the GPU's caches hold."""
    threads = size // 128
    factors, terms = (Tensor.empty(count, dtype=dtypes.float32, device=device) for count in (threads, _STEPS))
    chain = terms[None, :]
    for _ in range(_CHAIN):
        chain = chain * factors[:, None] + terms[None, :]
    flops = 2 * _CHAIN * _STEPS * threads / _least_seconds(device, chain.sum(1), [(Opt("UPCAST", 0, 8),)])

    rows = Tensor.empty(_ROWS, size // 4 // _ROWS, dtype=dtypes.float32, device=device)
    ways = [(Opt("UPCAST", 0, 4),), (Opt("UPCAST", 0, 4), Opt("UNROLL", 0, 0))]
    return Peaks(flops, (size + size // _ROWS) / _least_seconds(device, rows.sum(0), ways))


def _least_seconds(device: str, tensor: Tensor, ways: Iterable[tuple[Opt, ...]]) -> float:
    instance = KernelInstance(Kernel(capture.of_tensors([tensor])[0].data))
    ast, buffers, times = codec.decode(instance.kernel, device), launch.KernelBuffers(device, instance), []
    for slot in (slot for slot in buffers.slots if not slot.written):
        buffers.write(slot, memoryview(bytearray(b"\x3f") * (4 * slot.size)))  # about 0.75
    for opts in ((*way, Opt("LOCAL", 0, 128)) for way in ways):
        with contextlib.suppress(KernelOptError, launch.Refused):
            lowered = build_and_compile(ast, Candidate(opts), Device[device].renderer)
            program = Program(opts, str(opts), "peak", 0.0, "", pickle.dumps(launchable(lowered)))
            times += [buffers.launch(program, {}) for _ in range(_RUNS)]
    del buffers
    launch.release_memory(device)
    return min(times)
