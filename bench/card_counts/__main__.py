"""Compile a matrix of stored weights times a vector for two GPUs, and count what runs for each weight.

These are counts from the machine code, and not timings. It needs NVRTC, nvidia-cuda-nvdisasm and LLVM, and no GPU.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import click
import gguf
from tinygrad import Tensor
from tinygrad.codegen.opt import KernelOptError
from tinygrad.helpers import Target
from tinygrad.llm.gguf import _GGML_QUANT, ggml_data_to_tensor
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import CUDARenderer
from tinygrad.renderer.llvmir import AMDLLVMRenderer
from tinygrad.uop.ops import UOp

from autotune.compiler import recipes
from autotune.compiler.codegen.build import build_and_compile
from autotune.compiler.kernel import capture, codec, inspection
from autotune.model.candidate import DEFAULT, Candidate, Opt, show_opts
from autotune.model.kernel import Kernel
from bench.card_counts import assembly

ROWS, TERMS = 4096, 14336
FORMATS = [each.name for each in gguf.GGMLQuantizationType if each in _GGML_QUANT or each.name in ("F16", "F32")]
ARCHES = "sm_90", "gfx1100"
MOST_LOADS, MOST_INSTRUCTIONS = 1 / 8, 8  # for each weight of Q4_K
_ACTIVATIONS, _WEIGHTS = 1, 2  # among the kernel's arguments
_MOST_UNROLLED = 256  # weights


class PerWeight(NamedTuple):
    instructions: float
    weight_loads: float
    loads: float
    registers: int
    spills: int

    def __str__(self) -> str:
        return (
            f"{self.instructions:5.2f} instructions, {self.weight_loads:.3f} loads of weights, "
            f"{self.loads:.3f} in all; {self.registers:3} registers, {self.spills:3} spills"
        )


def renderer_for(arch: str) -> Renderer:
    if arch.startswith("sm_"):
        return CUDARenderer(Target("CUDA", arch=arch))
    return AMDLLVMRenderer(Target("AMD", arch=arch))


def kernel_of(format_: str) -> UOp:
    kind = gguf.GGMLQuantizationType[format_]
    per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    stored = Tensor.empty(ROWS * TERMS // per_block * block_bytes, dtype="uint8")
    weights = ggml_data_to_tensor(stored, ROWS * TERMS, kind.value).reshape(ROWS, TERMS).half()
    layer = Tensor.empty(TERMS) @ weights.T + Tensor.empty(ROWS)
    return codec.decode(Kernel(capture.of_tensors([layer])[-1].data), "NULL")


def per_weight(kernel: UOp, candidate: Candidate, renderer: Renderer) -> PerWeight:
    program = build_and_compile(kernel, candidate, renderer)
    found = assembly.counted(program, renderer.compiler, _ACTIVATIONS)
    share = math.prod(program.arg.global_size) * math.prod(program.arg.local_size) / (ROWS * TERMS)
    loads = found.loads[_WEIGHTS] * share, found.loads.total() * share
    return PerWeight(found.instructions * share, *loads, found.registers, found.spills)


def likely_opts(kernel: UOp, renderer: Renderer) -> Iterator[Candidate]:
    """As near as opts come to the recipe: a row is shared among threads, which each unroll more or less of a block."""
    sizes = [axis.size for axis in inspection.read(kernel, renderer, ()).axes if axis.kind == "REDUCE"]
    for rows, axes in itertools.product((1, 4), range(1, len(sizes))):
        if 64 <= rows * math.prod(sizes[-axes:]) <= _MOST_UNROLLED:
            unrolls = [Opt("UNROLL", len(sizes) - 1 - at, 0) for at in range(axes)]
            yield Candidate((*unrolls, Opt("GROUP", 0, 8), *[Opt("UPCAST", 0, rows)] * (rows > 1), Opt("LOCAL", 0, 8)))


def _best_opts(kernel: UOp, renderer: Renderer) -> str:
    """Of those with the fewest spills, the one with the fewest instructions."""
    found = {}
    for candidate in likely_opts(kernel, renderer):
        with contextlib.suppress(KernelOptError, assembly.Uncountable):
            found[show_opts(candidate.opts or ())] = per_weight(kernel, candidate, renderer)
    best = min(found, key=lambda each: (found[each].spills, found[each].instructions), default=None)
    return "none" if best is None else f"{found[best]}  {best}, the best of {len(found)}"


@click.command(help=__doc__)
@click.argument("formats", nargs=-1, type=click.Choice(FORMATS))
@click.option("--arch", "arches", multiple=True, default=ARCHES, type=click.Choice(ARCHES), show_default=True)
@click.option("--rivals/--no-rivals", default=True, help="Also count tinygrad's default, and the best of a few opts.")
@click.option("--tries", type=click.IntRange(1), default=3, show_default=True, help="Of the recipe's first tries.")
def main(formats: tuple[str, ...], arches: tuple[str, ...], rivals: bool, tries: int) -> None:
    misses = []
    for format_, arch in itertools.product(formats or ("Q4_K", "Q6_K", "Q8_0"), arches):
        kernel, renderer = kernel_of(format_), renderer_for(arch)
        click.echo(f"{format_}, {ROWS}x{TERMS}, on {arch}. For each weight:")
        if rivals:
            click.echo(f"  default  {per_weight(kernel, DEFAULT, renderer)}")
            click.echo(f"  opts     {_best_opts(kernel, renderer)}")
        for at, seed in enumerate([each for each in recipes.seeds(kernel, renderer, ()) if not each.parts][:tries]):
            found = per_weight(kernel, Candidate.of(seed.recipe), renderer)
            click.echo(f"  try {at + 1}    {found}  {seed.recipe}")
            is_over = found.weight_loads > MOST_LOADS or found.instructions > MOST_INSTRUCTIONS
            if found.spills or (is_over and format_ == "Q4_K" and not at):
                misses.append(f"{seed.recipe} for {format_} on {arch}")
    if misses:
        raise SystemExit(f"these spill, or miss the targets for Q4_K: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
