"""Which kernels get which kinds, and that whatever a record says, the result is right code or a refusal."""

import pickle
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tinygrad import Device, Tensor, Variable, dtypes
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import ClangRenderer

from autotune.compiler import codec, launch, recipes
from autotune.compiler.build import build_and_compile
from autotune.compiler.recipes.loops import Unfit
from autotune.measure.cases import Case, Fill
from autotune.measure.loaded import LoadedKernel
from autotune.types import BARE, Candidate, Opt, Part, Recipe
from bench import fuzz, odd_kernels
from tests import broken_kernels
from tests.support import ROOT, instance_of, matmul

TILES = Recipe("tiles", 1, (0, 8, 2, 6, 32, 64, 64, 0))
EXAMPLES = {  # a kernel for each kind of recipe, and numbers
    "tiles": ("convolution", (1, 8, 2, 5, 32, 64, 64, 1)),
    "rows": ("softmax sum", (8, 4)),
    "columns": ("column sum", (0, 8, 2, 256, 8)),
    "split": ("gated", ()),
    "hoist": ("attention", ()),
    "transpose": ("matmul", (0,)),
}


def ast_of(tensor):
    return codec.decode(instance_of(tensor).kernel, "CPU")


def build(tensor, recipe):
    return recipes.build(ast_of(tensor), recipe, Device["CPU"].renderer)


@pytest.mark.parametrize(
    ("kind", "kernels"),
    [
        ("tiles", ["matmul", "batched matmul", "masked matmul", "convolution", "strided convolution", "gated"]),
        ("tiles", ["grouped convolution", "padded output", "attention", "int8 weights", "symbolic rows"]),
        ("rows", ["matrix times vector", "layer norm", "max", "softmax sum"]),
        ("columns", ["depthwise", "pooling", "column sum", "transpose"]),
        ("split", ["max of sums"]),
    ],
)
def test_the_first_try_suits_the_kernel(kind, kernels):
    for name in kernels:
        ast = ast_of(odd_kernels.make(name, dtypes.half, 33, 37, 72))
        assert recipes.seeds(ast, Device["CPU"].renderer, ())[0].recipe.kind == kind, name


def test_a_kernel_that_the_generators_cannot_handle_gets_none():
    empty = Tensor.empty(8, 64)[:, : Variable("length", 0, 64).bind(5)].sum(1)
    assert recipes.seeds(ast_of(empty), Device["CPU"].renderer, ()) == ()
    with pytest.raises(Unfit, match="matrix product"):
        build(matmul(dtype=dtypes.int), TILES)


@pytest.mark.parametrize("kind", recipes.KINDS)
def test_the_check_passes_each_kind_and_catches_it_when_it_is_broken(measurer, kind):
    name, numbers = EXAMPLES[kind]
    instance = instance_of(odd_kernels.make(name, dtypes.float, 67, 21, 75))
    parts = (Part(), Part()) if recipes.KINDS[kind].HAS_PARTS else ()
    program = measurer.program(instance, Candidate.of(Recipe(kind, 1, numbers, parts)))
    check = measurer.check(instance, 1e-4)
    assert check.why_wrong(program) == ""
    damages = broken_kernels.of_recipe(program)
    assert len(damages) >= 3
    assert [name for name, damaged in damages.items() if not check.why_wrong(damaged)] == []


@pytest.mark.parametrize("recipe", [TILES, Recipe("rows", 1, (8, 2)), Recipe("columns", 1, (0, 8, 1, 256, 8))], ids=str)
def test_nan_and_infinity_keep_their_meaning(measurer, recipe):
    instance = instance_of(matmul(5, 19, 11))
    kernel, found = LoadedKernel(launch.KernelBuffers("CPU", instance)), []
    kernel.put(Case(Fill.POSITIVE))
    rows = np.ones((5, 19), "float32")
    rows[0, 18], rows[1, 0], rows[2, 3], rows[2, 17] = np.nan, np.inf, np.inf, -np.inf
    output, left = (next(slot for slot in kernel.buffers.slots if slot.index == at) for at in (0, 1))
    kernel.buffers.write(left, rows.data.cast("B"))
    for candidate in (Candidate.of(recipe), BARE):
        kernel.buffers.launch(measurer.program(instance, candidate), {})
        found.append(np.empty(output.size, "float32"))
        kernel.buffers.read(output, found[-1].data.cast("B"))
    np.testing.assert_allclose(found[0][:55], found[1][:55], rtol=1e-5)
    assert [np.isnan(found[0][:55]).sum(), np.isinf(found[0][:55]).sum()] == [22, 11]


@pytest.mark.parametrize("arch", ["x86_64,znver3", "x86_64,skylake-avx512", "arm64,neoverse-n1"])
def test_one_generator_serves_avx2_avx512_and_neon(arch):
    ast = ast_of(odd_kernels.make("convolution", dtypes.half, 33, 37, 9))
    renderer = ClangRenderer(Target("CPU", "CLANG", arch))
    first = recipes.seeds(ast, renderer, ())[0].recipe
    assert first.numbers[1] == {"x86_64,znver3": 8, "x86_64,skylake-avx512": 16, "arm64,neoverse-n1": 4}[arch]
    assert build_and_compile(ast, Candidate.of(first), renderer).src[3].arg.startswith(b"\x7fELF")


@settings(max_examples=60)
@given(st.integers(0, 7), st.integers(-(2**63), 2**64) | st.integers(-2, 70) | st.booleans())
def test_any_number_outside_its_list_is_refused(at, number):
    allowed = list(recipes.KINDS["tiles"].NUMBERS.values())[at]
    if type(number) is bool or number not in allowed:
        with pytest.raises(Unfit, match="is not one of"):
            build(matmul(), replace(TILES, numbers=(*TILES.numbers[:at], number, *TILES.numbers[at + 1 :])))


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("os.system", 1),
        Recipe("loops", 1),
        replace(TILES, numbers=TILES.numbers[1:]),
        replace(TILES, parts=(Part(),)),
        Recipe("split", 1, (), (Part(),)),
        Recipe("split", 1, (), (Part(), Part(recipe=("transpose", 1, (0,))))),
        Recipe("split", 1, (), (Part((Opt("PADTO", 2, 8), Opt("UNROLL", 0, 8))), Part())),
        Recipe("tiles", 1, (0, 16, 4, 6, 512, 1024, 1024, 0)),
    ],
    ids=str,
)
def test_a_malformed_miscompiling_or_too_large_recipe_is_refused(recipe):
    with pytest.raises(Unfit):
        build(odd_kernels.make("gated", dtypes.float, 1024, 1024, 1021), recipe)


def test_a_program_with_small_thread_stacks_gets_no_vector_kernel():
    threading.stack_size(1 << 20)
    try:
        with pytest.raises(Unfit, match="stack"):
            build(matmul(), TILES)
    finally:
        assert threading.stack_size(0) == 1 << 20


@pytest.mark.parametrize(("device", "kernels"), [("CPU", 4), ("CL", 1)])
def test_random_recipes_are_right_and_stay_within_their_buffers(device, kernels):
    pairs = fuzz.fuzz(device, range(kernels), False, "bench.fuzz_recipes:RecipeFuzzer")
    assert {pair.verdict for pair in pairs} - {"did not run"} == {"right"}  # in capitals, it would be a recipe's fault


def test_the_fuzzer_s_bounds_check_sees_an_array_that_is_too_small(measurer):
    program = measurer.program(instance_of(matmul()), Candidate.of(TILES))
    lowered = pickle.loads(broken_kernels.edited(program, r"float packed\[\d+\]", "float packed[2048]").payload)
    script = "import pickle, sys; from bench import fuzz_recipes as f; "
    script += "f.run_with_bounds_checked(pickle.load(sys.stdin.buffer), [{}])"
    assert subprocess.run([sys.executable, "-c", script], input=pickle.dumps(lowered), cwd=ROOT).returncode < 0
