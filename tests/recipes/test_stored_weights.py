"""Sums over quantised weights, and sums of integers."""

import re
import subprocess

import numpy as np
import pytest
from tinygrad import Device, Tensor, Variable, dtypes
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.uop import Ops

from autotune.compiler import recipes
from autotune.compiler.codegen import guess
from autotune.compiler.codegen.build import build_and_compile
from autotune.compiler.device import launch
from autotune.compiler.kernel import codec
from autotune.compiler.recipes import weights
from autotune.compiler.recipes.loops import loops_of
from autotune.model.candidate import BARE, Candidate, Recipe
from autotune.tune.measure.cases import Case, Fill
from autotune.tune.measure.loaded import LoadedKernel
from tests import broken_kernels, emulated_arm, exact, odd_kernels, packed_kernels
from tests.packed_kernels import MAIN_FORMATS, OTHERS, layer
from tests.support import instance_of

SIGNED = Case(Fill.SIGNED)


def ast_of(tensor):
    return codec.decode(instance_of(tensor).kernel, "CPU")


def first_try(tensor, renderer=None):
    return recipes.seeds(ast_of(tensor), renderer or Device["CPU"].renderer, ())[0].recipe


def error_of(measurer, tensor, recipe, case=SIGNED):
    """Against the kernel with no opts, in tolerances."""
    instance = instance_of(tensor)
    kernel = LoadedKernel(launch.KernelBuffers("CPU", instance))
    ours, theirs = (kernel.run(measurer.program(instance, each), case)[0] for each in (Candidate.of(recipe), BARE))
    assert len(np.unique(theirs[0])) > 2
    return kernel.error(ours, theirs, case)


@pytest.mark.parametrize(
    ("name", "period", "group", "has_offset", "has_table"),
    [
        ("Q4_0", 32, 32, False, False),
        ("Q8_0", 32, 32, False, False),
        ("Q4_K", 256, 32, True, False),
        ("Q5_K", 256, 32, True, False),
        ("Q6_K", 256, 16, False, False),
        ("IQ4_XS", 256, 32, False, True),
        ("F16", 1, 0, False, False),
        ("nibbles in words", 64, 64, True, False),
    ],
)
def test_a_format_s_structure_is_found_from_its_kernel(name, period, group, has_offset, has_table):
    loops = loops_of(ast_of(layer(name)), Device["CPU"].renderer)
    found = weights.matrix_times_vector(loops, loops.sums[0]).weights
    assert (found.period, found.group, found.offset is not None) == (period, group, has_offset)
    assert (found.table is not None) == has_table


@pytest.mark.parametrize("name", packed_kernels.FORMATS)
def test_decoding_is_right_in_every_format(measurer, name):
    tensor = layer(name, "normed", blocks=5)
    recipe = first_try(tensor)
    assert recipe.kind == "packed"
    assert error_of(measurer, tensor, recipe) < 0.5


@pytest.mark.parametrize("name", [name for name in MAIN_FORMATS if name != "IQ4_XS"])  # tinygrad unpacks that one first
def test_a_prompt_unpacks_its_weights_once_for_all_of_its_tokens(measurer, name):
    tensor = layer(name, "prompt", blocks=5, tokens=32)
    recipe = first_try(tensor)
    assert (recipe.kind, dict(recipe.numbers)["unpack"]) == ("tiles", 1)
    assert error_of(measurer, tensor, recipe) < 0.5


@pytest.mark.parametrize("use", ["rotary", "gated", "into a cache", "experts"])
def test_what_is_fused_around_a_layer_goes_with_it(measurer, use):
    assert error_of(measurer, layer("Q4_K", use, blocks=2), Recipe.of("packed", lanes=16, rows=2, ahead=512)) < 1


@pytest.mark.parametrize("name", MAIN_FORMATS)
def test_the_check_sees_any_wrong_mask_shift_place_or_offset(measurer, name):
    instance = instance_of(layer(name, blocks=4 if "_K" in name or "XS" in name else 32))
    right, check = measurer.program(instance, BARE), measurer.check(instance, 1e-4)
    faults = broken_kernels.of_unpacking(right)
    assert len(faults) >= 2 and broken_kernels.passes(check, right)
    assert broken_kernels.escapes(check, faults) == []


@pytest.mark.parametrize("name", ["Q6_K", "Q4_K", "F16", "F32"])
def test_bytes_that_become_floats_are_ordinary_and_codes_use_every_bit(name):
    unpacked = instance_of(packed_kernels.FORMATS[name](64, 40).float().contiguous())
    kernel = LoadedKernel(launch.KernelBuffers("CPU", unpacked))
    [stored] = (slot for slot in kernel.buffers.slots if slot.dtype == "uint8")
    for fill in (Fill.POSITIVE, Fill.SIGNED):
        raw = kernel.contents(stored, Case(fill))
        kind, count = packed_kernels.GGML_TYPES[name], next(s.size for s in kernel.buffers.slots if s.written) - 256
        sizes = np.abs(packed_kernels.gguf.ggml_data_to_tensor(Tensor(raw), count, kind).float().numpy())
        assert len(set(raw)) == 256 and sizes[sizes > 0].min() > 1e-12 and sizes.max() < 20


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("name", ["MatMulInteger", "bytes by bytes", "integer convolution"])
def test_a_sum_of_integers_is_exact_however_large_they_are(measurer, name, bits):
    instance = instance_of(tensor := OTHERS[name](21, 45, 150))
    recipe = first_try(tensor)
    assert recipe.kind == "tiles"
    program = measurer.program(instance, Candidate.of(recipe.with_numbers(bits=bits, depth=64)))
    kernel = LoadedKernel(launch.KernelBuffers("CPU", instance))
    for case in (SIGNED, Case(Fill.SIGNED, whole_bytes=True), Case(Fill.WIDE)):
        np.testing.assert_array_equal(kernel.run(program, case)[0][0], exact.outputs(kernel, case)[0])


def test_a_matrix_of_integers_times_a_vector_gets_rows(measurer):
    tensor = OTHERS["integer vector"](21, 1, 45)
    recipe = first_try(tensor)
    assert recipe.kind == "rows"
    assert error_of(measurer, tensor, recipe, Case(Fill.WIDE)) == 0


@pytest.mark.parametrize("name", ["grouped attention", "causal mask"])
def test_divisions_by_a_symbolic_length_are_taken_out(measurer, name):
    tensor = OTHERS[name](1, 45, 64)

    def divisions(loops):
        return sum(node.op in (Ops.FLOORDIV, Ops.FLOORMOD) for node in loops.ast.toposort())

    loops = loops_of(ast_of(tensor), Device["CPU"].renderer)
    assert divisions(loops.as_scheduled) > 0 == divisions(loops)
    assert error_of(measurer, tensor, first_try(tensor), Case(Fill.SIGNED, "most")) < 0.5


def test_a_division_that_is_needed_stays(measurer):
    length = Variable("length", 2, 40).bind(37)
    wrapping = Tensor.empty(40)[:length].repeat(3).reshape(length, 3).sum(1)
    assert error_of(measurer, wrapping, Recipe.of("columns", lanes=8)) < 0.5


ON_ARM = {
    "tiles": lambda: odd_kernels.make("convolution", dtypes.half, 33, 37, 9),
    "tiles of Q5_K": lambda: layer("Q5_K", "prompt", tokens=17),
    "tiles of bytes": lambda: OTHERS["MatMulInteger"](21, 45, 150),
    "rows": lambda: odd_kernels.make("softmax sum", dtypes.float, 33, 37, 75),
    "columns": lambda: odd_kernels.make("column sum", dtypes.float, 33, 37, 75),
    "stencil": lambda: odd_kernels.make("depthwise", dtypes.float, 33, 37, 75),
    "turned": lambda: odd_kernels.make("channel norm", dtypes.float, 33, 37, 75),
    **{f"packed {name}": lambda name=name: layer(name) for name in MAIN_FORMATS},
}


@pytest.mark.parametrize(
    ("name", "cpu"), [*((name, "neoverse-n1") for name in ON_ARM), ("tiles of bytes", "cortex-a72")]
)
def test_neon_code_is_right_under_qemu(measurer, name, cpu, tmp_path):
    instance, renderer = instance_of(tensor := ON_ARM[name]()), emulated_arm.renderer(cpu)
    recipe = first_try(tensor, renderer)
    assert (recipe.kind, dict(recipe.numbers)["lanes"]) == (name.split()[0], 4)
    assert dict(recipe.numbers).get("bits") == ({"neoverse-n1": 8}.get(cpu, 16) if "bytes" in name else None)
    kernel, case = LoadedKernel(launch.KernelBuffers("CPU", instance)), Case(Fill.SIGNED, whole_bytes=True)
    found = emulated_arm.outputs(
        build_and_compile(ast_of(tensor), Candidate.of(recipe), renderer), kernel, case, tmp_path
    )
    assert kernel.error(found, kernel.run(measurer.program(instance, BARE), case)[0], case) < 1


@pytest.mark.parametrize(
    ("arch", "kernel", "instruction"),
    [
        ("x86_64,sapphirerapids", "tiles of bytes", r"vpdpbusd.*zmm"),
        ("x86_64,alderlake", "tiles of bytes", r"vpdpbusd.*ymm"),
        ("x86_64,skylake-avx512", "tiles of bytes", r"vpmaddwd.*zmm"),
        ("x86_64,znver3", "tiles of bytes", r"vpmaddwd.*ymm"),
        ("arm64,neoverse-n1", "tiles of bytes", r"sdot"),
        ("x86_64,sapphirerapids", "packed IQ4_XS", r"vperm(d|ps).*zmm"),
        ("x86_64,znver3", "packed IQ4_XS", r"vpshufb.*ymm"),
        ("arm64,neoverse-n1", "packed IQ4_XS", r"tbl"),
    ],
)
def test_each_cpu_gets_its_own_instruction(arch, kernel, instruction):
    tensor, renderer = ON_ARM[kernel](), ClangRenderer(Target("CPU", "CLANG", arch))
    program = build_and_compile(ast_of(tensor), Candidate.of(first_try(tensor, renderer)), renderer)
    target = f"--target={renderer.compiler.arch}-none-unknown-elf", *renderer.compiler.args
    command = ["clang", "-S", "-x", "c", "-O2", "-ffreestanding", *target, "-", "-o", "-"]
    assert re.search(instruction, subprocess.check_output(command, input=program.src[2].arg, text=True))


def test_a_long_causal_mask_s_positions_are_counted_in_one_pass(measurer):
    length = Variable("earlier", 0, 600).bind(300) + Variable("tokens", 1, 32).bind(7)
    instance = instance_of(tensor := Tensor.arange(1, length + 1).clone("CPU"))
    candidate = guess.by_rule(ast_of(tensor), Device["CPU"].renderer)
    assert candidate.recipe.kind == "scan"
    kernel, program = LoadedKernel(launch.KernelBuffers("CPU", instance)), measurer.program(instance, candidate)
    for size, count in (("least", 1), ("usual", 307), ("most", 632)):
        [found], _ = kernel.run(program, Case(Fill.SIGNED, size))
        np.testing.assert_array_equal(found[:count], np.arange(1, count + 1))
    assert broken_kernels.passes(measurer.check(instance, 1e-4), program)
