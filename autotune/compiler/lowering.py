"""Turn a kernel and its opts into a launchable program, with no device open."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle

from tinygrad import Tensor
from tinygrad.helpers import ansistrip
from tinygrad.runtime.support.compiler_cuda import NVRTCCompiler

from autotune.compiler import capture, codec, flags, inspection, miscompiles, parts, recipes
from autotune.compiler.build import build_and_compile, code_hash, launchable
from autotune.compiler.opts import from_native
from autotune.compiler.program import KernelInstance, Program, Seed
from autotune.types import DEFAULT, Candidate, Kernel, KernelStructure

_COLLECT_AFTER_OBJECTS = 1_500_000


class Lowerer:
    """Lives in each process of the compile pool."""

    def __init__(self) -> None:
        # Lowering makes millions of short-lived nodes, and runs faster when the collector does not chase them.
        gc.disable()
        gc.freeze()

    def use(self, device: str, renderer: bytes) -> None:
        """`renderer` is a pickle from our own sandbox process, never from Redis."""
        self._device, self._renderer = device, pickle.loads(renderer)
        if isinstance(self._renderer.compiler, NVRTCCompiler):
            self._renderer.compiler.ptx = False  # the driver would compile PTX in the sandbox, one candidate at a time
        # tinygrad compiles each rewrite rule when it is first tried. Pay for that before a search is waiting.
        x = Tensor.empty(8, 8, device=device)
        with contextlib.suppress(Exception):
            self.lower(KernelInstance(Kernel(capture.of_tensors([(x @ x.T + 1).relu()])[0].data)), DEFAULT)

    def smallest_kernel(self) -> tuple[KernelInstance, Program]:
        """It reads one number and writes one, so no other kernel can take less time."""
        instance = KernelInstance(Kernel(capture.of_tensors([Tensor.empty(1, device=self._device) + 1])[0].data))
        return instance, self.lower(instance, DEFAULT)

    def structure(self, instance: KernelInstance) -> KernelStructure:
        with flags.applied(instance.flags):
            return inspection.read(codec.decode(instance.kernel, self._device), self._renderer, instance.bindings)

    def seeds(self, instance: KernelInstance) -> tuple[Seed, ...]:
        with flags.applied(instance.flags):
            return recipes.seeds(codec.decode(instance.kernel, self._device), self._renderer, instance.bindings)

    def text(self, instance: KernelInstance) -> str:
        return codec.decode(instance.kernel, self._device).pyrender()

    def lower(self, instance: KernelInstance, candidate: Candidate) -> Program:
        if gc.get_count()[0] > _COLLECT_AFTER_OBJECTS:
            gc.collect()
        start = _cpu_seconds()
        ast = codec.decode(instance.kernel, self._device)
        with flags.applied(instance.flags):
            miscompile = miscompiles.of_ast(ast, candidate.opts or (), self._renderer)
            program = build_and_compile(ast, candidate, self._renderer)
        return Program(
            opts=() if candidate.recipe else from_native(program.src[0].arg.applied_opts),
            recipe=candidate.recipe,
            binary=code_hash(program),
            name=ansistrip(parts.each(program)[-1].arg.name),
            source="\n".join(part.src[2].arg for part in parts.each(program)),
            payload=pickle.dumps(launchable(program)),
            miscompile=miscompile,
            compile_s=_cpu_seconds() - start,
        )


def _cpu_seconds() -> float:
    """Ours and the compiler's. Wall time would count the pauses for timing."""
    return sum(os.times()[:4])
