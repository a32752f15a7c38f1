"""Turn a kernel and its opts into a launchable program, with no device open."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
from dataclasses import replace

from tinygrad import Tensor
from tinygrad.helpers import DEV, ansistrip
from tinygrad.uop.ops import UOp

from autotune.compiler import recipes
from autotune.compiler.codegen import miscompiles, parts
from autotune.compiler.codegen.build import build_and_compile, compiles_to_ptx, launchable
from autotune.compiler.codegen.code_hashes import binary_hash, code_hash
from autotune.compiler.codegen.guess import guess
from autotune.compiler.kernel import capture, codec, flags, groups, inspection
from autotune.compiler.opts import from_native
from autotune.model.candidate import DEFAULT, Candidate
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance, Program, Seed
from autotune.model.structure import KernelStructure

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
        # A Python number in a tensor expression asks for the default device, and this process may not look for one.
        DEV.value = self._renderer.target.device
        # tinygrad compiles each rewrite rule when it is first tried. Pay for that before a search is waiting.
        x = Tensor.empty(8, 8, device=device)
        self.lower(_instance_of((x @ x.T + 1).relu()), DEFAULT)

    def smallest_kernel(self) -> tuple[KernelInstance, Program]:
        """It reads one number and writes one, so no other kernel can take less time."""
        instance = _instance_of(Tensor.empty(1, device=self._device) + 1)
        return instance, self.lower(instance, DEFAULT)

    def known_kernel(self) -> tuple[KernelInstance, Program]:
        """The self-test's kernel. It adds up its input."""
        instance = _instance_of(Tensor.empty(3, device=self._device).sum())
        return instance, self.lower_as_served(instance, DEFAULT)

    def structure(self, instance: KernelInstance) -> KernelStructure:
        with flags.applied(instance.flags):
            return inspection.read(codec.decode(instance.kernel, self._device), self._renderer, instance.bindings)

    def seeds(self, instance: KernelInstance) -> tuple[Seed, ...]:
        with flags.applied(instance.flags):
            return recipes.seeds(codec.decode(instance.kernel, self._device), self._renderer, instance.bindings)

    def guess(self, instance: KernelInstance) -> Candidate | None:
        with flags.applied(instance.flags):
            return guess(codec.decode(instance.kernel, self._device), self._renderer)

    def text(self, instance: KernelInstance) -> str:
        return codec.decode(instance.kernel, self._device).pyrender()

    def lower(self, instance: KernelInstance, candidate: Candidate) -> Program:
        """For a trial. On CUDA it gives a cubin, since the driver would compile PTX in the sandbox, one at a time."""
        compiler = self._renderer.compiler
        with contextlib.ExitStack() as undo:
            if is_early := compiles_to_ptx(self._renderer):
                capture.patch(undo, compiler, "ptx", False)
            return replace(self.lower_as_served(instance, candidate), is_as_served=not is_early)

    def lower_as_served(self, instance: KernelInstance, candidate: Candidate) -> Program:
        """Exactly what a user's program would load."""
        if gc.get_count()[0] > _COLLECT_AFTER_OBJECTS:
            gc.collect()
        start = _cpu_seconds()
        ast = codec.decode(instance.kernel, self._device)
        with flags.applied(instance.flags):
            miscompile = miscompiles.of_ast(ast, candidate.opts or (), self._renderer)
            program = build_and_compile(ast, candidate, self._renderer)
        return Program(
            opts=() if candidate.recipe or groups.is_group(ast) else from_native(program.src[0].arg.applied_opts),
            recipe=candidate.recipe,
            code=code_hash(program),
            binary=binary_hash(program),
            name=ansistrip(parts.searched(program)[-1].arg.name),
            source="\n".join(part.src[2].arg for part in parts.each(program)),
            payload=pickle.dumps(parts.changed(launchable(program), _without_estimates)),
            miscompile=miscompile,
            compile_s=_cpu_seconds() - start,
        )


def _without_estimates(program: UOp) -> UOp:
    """A symbolic kernel's are large expressions, which tinygrad prints in full to name the program that it loads."""
    sink, *rest = program.src
    return program.replace(src=(sink.replace(arg=replace(sink.arg, estimates=None)), *rest))


def _instance_of(tensor: Tensor) -> KernelInstance:
    return KernelInstance(Kernel(capture.of_tensors([tensor])[0].data))


def _cpu_seconds() -> float:
    """Ours and the compiler's. Wall time would count the pauses for timing."""
    return sum(os.times()[:4])
