"""Look for recipes that are wrong: random kernels, with any numbers that a record may hold, against a reference.

A vector kernel is also built with a check on every access, which stops the process if one leaves its buffer or array.
tinygrad's emulators check every access by themselves.
"""

from __future__ import annotations

import contextlib
import pickle
import random
import re
import subprocess
from dataclasses import replace
from typing import Any

import click
from tinygrad import Device, Tensor, dtypes
from tinygrad.uop.ops import UOp

from autotune.compiler import recipes
from autotune.compiler.codegen import parts
from autotune.compiler.codegen.lowering import Lowerer
from autotune.compiler.device import launch
from autotune.compiler.kernel import codec, inspection
from autotune.compiler.recipes.loops import Unfit
from autotune.model.candidate import BARE, Candidate, Recipe
from autotune.model.program import Program
from autotune.system import tools
from autotune.system.cores import usable_cores
from autotune.tune.measure import task_check
from autotune.tune.measure.cases import Case
from autotune.tune.measure.loaded import LoadedKernel, Outputs
from autotune.tune.space.moves import Space
from tests import odd_kernels, packed_kernels
from tests.fuzz import opts

_CHECKED = "-O1", "-fsanitize=local-bounds", "-fsanitize-trap=local-bounds"
_AS_TINYGRAD_DOES = "-c", "-x", "c", "-fPIC", "-ffreestanding", "-fno-math-errno", "-nostdlib"
_TASKS_IN_LINE = {  # as finely as they would be cut for 64 threads
    r"__attribute__\(\(noinline\)\)": "__attribute__((always_inline))",
    r"pool \? pool->threads : 1": "64",
    r"run\(pool, (phase\d+), &job, (.*), (.*)\);": r"for (int at = 0; at < \2; at++) \1(&job, at, at + 1, \3);",
}


class RecipeFuzzer(opts.Fuzzer):
    def open(self, name: str, tensor_cores: bool) -> None:
        super().open(name, tensor_cores)
        self._renderer = pickle.loads(self._device.renderer)

    def choose_kernel(self, seed: int) -> None:
        try:
            super().choose_kernel(seed)
        except RuntimeError as error:
            if "undefined symbol" not in str(error):  # see `_lacks_a_helper`
                raise
            self.choose_kernel(-1 - seed)

    def try_one(self, seed: int) -> opts.Pair:
        ast = codec.decode(self._instance.kernel, self._device.name)
        if (recipe := self._random_recipe(ast, random.Random(seed))) is None:
            return opts.Pair(self._name, self._title, "none", failure="no recipe fits")
        program = self._lowerer.lower(self._instance, Candidate.of(recipe))
        pair = opts.Pair(self._name, self._title, str(recipe))
        for each in parts.each(pickle.loads(program.payload)):
            if "typedef float vector" in each.src[2].arg:
                run_with_bounds_checked(each, [self._kernel.values(size) for size in ("least", "usual", "most")])
            elif self._lacks_a_helper(each):
                return replace(pair, failure="tinygrad's code for a part calls a helper that this machine lacks")
        judged = self._judged(pair, program)
        if program.has_tasks and (fault := task_check.why_wrong(self._kernel, program, 2)):
            raise AssertionError(f"{self._title} with {recipe}: {fault}")
        return judged

    def _lacks_a_helper(self, program: UOp) -> bool:
        """For PADTO on bfloat16, clang may call `__truncsfbf2`, which an older libgcc does not have."""
        try:
            Device[self._device.name].runtime(program.to_elf())
        except RuntimeError as error:
            if "undefined symbol" not in str(error):
                raise
            return True
        return False

    def _random_kernel(self, rng: random.Random) -> tuple[str, Tensor]:
        if rng.random() < 0.4:
            return packed_kernels.random_kernel(rng)
        return odd_kernels.random_kernel_for_recipes(rng, self._device.target.device == "CPU")

    def _exact(self, case: Case) -> Outputs:
        # numpy lacks bfloat16, and it rounds each step in float16, which tinygrad's C does not.
        # Nor does `exact` unpack weights.
        if {"bfloat16", "float16"} & self._kernel.buffers.float_types or self._kernel.buffers.operands.packed:
            return self._kernel.run(self._lowerer.lower(self._instance, BARE), case)[0]
        return super()._exact(case)

    def _random_recipe(self, ast: UOp, rng: random.Random, is_part: bool = False) -> Recipe | None:
        renderer = self._renderer
        for name in self._kinds_to_try(rng, is_part):
            kind = recipes.KINDS[name]
            with contextlib.suppress(Unfit):
                numbers = {each: self._random_number(each, its.values, rng) for each, its in kind.numbers.items()}
                recipes.written(ast, recipe := Recipe(name).with_numbers(**numbers), renderer)
                asts = recipes.parts_of(ast, recipe, renderer)
                return replace(recipe, parts=tuple(self._random_part(each, rng) for each in asts))
        return None

    def _random_number(self, name: str, allowed: tuple[int, ...], rng: random.Random) -> int:
        """An emulator takes as long over an idle thread as over a busy one, so it gets small workgroups."""
        return rng.choice(allowed[:3] if self._device.name == "PYTHON" and name != "width" else allowed)

    def _kinds_to_try(self, rng: random.Random, is_part: bool) -> list[str]:
        """Each comes several times, since its random numbers may not go together."""
        names = [name for name, kind in recipes.KINDS.items() if not (is_part and kind.makes == "parts")] * 4
        rng.shuffle(names)
        return sorted(names, key=lambda name: name in ("rows", "columns") and rng.random() < 0.8)

    def _random_part(self, ast: UOp, rng: random.Random) -> Candidate:
        if rng.random() < 0.5 and (recipe := self._random_recipe(ast, rng, is_part=True)):
            return Candidate.of(recipe)
        space = Space(inspection.read(ast, self._renderer, self._instance.bindings))
        return Candidate(space.opts(self._random_variant(space, rng)))


class GpuFuzzer(RecipeFuzzer):
    """Only layers of stored weights, with the kinds that are for GPUs. The reference runs on the CPU."""

    def open(self, name: str, tensor_cores: bool) -> None:
        super().open(name, tensor_cores)
        self._cpu = Lowerer()
        self._cpu.use("CPU", pickle.dumps(Device["CPU"].renderer))
        self._reference: tuple[LoadedKernel, Program] | None = None

    def _random_kernel(self, rng: random.Random) -> tuple[str, Tensor]:
        return packed_kernels.random_kernel(rng, only_weights=True, is_tiny=self._device.name == "PYTHON")

    def _exact(self, case: Case) -> Outputs:
        if self._reference is None or self._reference[0].buffers.instance != self._instance:
            kernel = LoadedKernel(launch.KernelBuffers("CPU", self._instance))
            # Where tinygrad emulates float16, it takes a subnormal scale for zero. So must the reference.
            flags = () if dtypes.half in self._renderer.supported_dtypes() else (("EMULATED_DTYPES", "half"),)
            self._reference = kernel, self._cpu.lower(replace(self._instance, flags=flags), BARE)
        kernel, bare = self._reference
        return kernel.run(bare, case)[0]

    def _kinds_to_try(self, rng: random.Random, is_part: bool) -> list[str]:
        return [] if is_part else ["unpack"] * (rng.random() < 0.6) + ["workgroups"] * 100


def run_with_bounds_checked(program: UOp, values: list[dict[str, int]]) -> None:
    """The kernel is inlined into a function that owns its buffers, so that clang knows the size of each."""
    device: Any = Device["CPU"]
    name = program.arg.function_name
    buffers = [each for each in program.src[1].src if each not in program.arg.vars]
    inlined = re.sub(
        rf"(?m)^.* void {name}\(", f"static inline __attribute__((always_inline)) void {name}(", program.src[2].arg
    )
    for pattern, replacement in _TASKS_IN_LINE.items():
        inlined = re.sub(pattern, replacement, inlined)
    arrays = [f"b{at}" for at in range(len(buffers))]
    lines = [inlined, "void start() {"]
    lines += [
        f"{device.renderer.render_dtype(each.dtype)} {array}[{each.max_numel()}] __attribute__((aligned(64)));"
        for each, array in zip(buffers, arrays)
    ]
    in_use = "".join(f'__asm__ volatile("" : : "r"({array}) : "memory");' for array in arrays)
    for each in {program.arg.vals(given) for given in values}:
        lines += [in_use, f"{name}({', '.join([*arrays, *map(str, each)])});", in_use]
    target = f"--target={device.compiler.arch}-none-unknown-elf", *device.compiler.args
    command = [tools.require("clang"), *_AS_TINYGRAD_DOES, *_CHECKED, *target, "-", "-o", "-"]
    binary = subprocess.check_output(command, input="\n".join([*lines, "}"]).encode())
    device.runtime(replace(program.to_elf(), lib=binary, signature=()))()


@click.command(help=__doc__)
@click.option("--device", "devices", multiple=True, help="Default: CPU and CL; with --cards, CL and the emulators.")
@click.option("--cards", is_flag=True, help="Only layers of stored weights, with the kinds that are for GPUs.")
@click.option("--pairs", default=1200, show_default=True, help="In all, shared equally among the devices.")
@click.option("--seed", default=0, show_default=True)
@click.option("--processes", default=usable_cores())
@click.option("--verbose", is_flag=True, help="Print every pair, and not only those that need a look.")
def main(devices: tuple[str, ...], cards: bool, pairs: int, seed: int, processes: int, verbose: bool) -> None:
    devices = devices or (opts.DEVICES[1:] if cards else ("CPU", "CL"))
    opts.report(devices, pairs, seed, cards, processes, verbose, GpuFuzzer if cards else RecipeFuzzer)


if __name__ == "__main__":
    from tests.fuzz import recipes as this  # by a name that its children can import

    this.main()
