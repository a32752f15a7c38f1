"""Which kernels get which kinds, and that whatever a record says, the result is right code or a refusal."""

import contextlib
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tinygrad import Device, Tensor, Variable, dtypes
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import ClangRenderer

from autotune.compiler import recipes
from autotune.compiler.codegen.build import build_and_compile
from autotune.compiler.device import launch
from autotune.compiler.kernel import codec
from autotune.compiler.recipes.kind import has_workgroups
from autotune.compiler.recipes.loops import Unfit
from autotune.model.candidate import BARE, Candidate, Opt, Recipe
from autotune.tune.measure.cases import Case, Fill
from autotune.tune.measure.loaded import LoadedKernel
from tests import broken_kernels, odd_kernels
from tests.fuzz.opts import PAIRS_PER_KERNEL
from tests.fuzz.recipes import RecipeFuzzer
from tests.support import ROOT, instance_of, matmul

TILES = Recipe.of("tiles", side=0, lanes=8, vectors=2, rows=6, width=32, height=64, depth=64, pack=0)
EXAMPLES = {  # a kernel for each kind of recipe, and numbers. GPUs and groups have files of their own
    "tiles": ("convolution", dict(side=1, lanes=8, vectors=2, rows=5, width=32, height=64, depth=64, pack=1)),
    "rows": ("softmax sum", dict(lanes=8, rows=4)),
    "columns": ("column sum", dict(axis=0, lanes=8, vectors=2, block=256, depth=8)),
    "stencil": ("depthwise", dict(axis=0, lanes=8, vectors=2, rows=3, block=2)),
    "turned": ("channel norm", dict(axis=1, lanes=8, height=16, width=32)),
    "packed": ("matrix times vector", dict(lanes=8, rows=2, ahead=512)),
    "experts": ("experts", dict(lanes=8, rows=8, depth=128, tokens=3, grain=1)),
    "threaded": ("matmul", dict(grain=16)),
    "scatter": ("embedding gradient", dict(lanes=8, block=4096)),
    "overwrite": ("overwriting scatter", {}),
    "copies": ("reflection", {}),
    "scan": ("running sum", dict(rows=4)),
    "join": ("equal pairs", dict(slots=2)),
    "gather": ("gather by two indices", {}),
    "split": ("gated", {}),
    "hoist": ("attention", {}),
    "transpose": ("matmul", {"side": 0}),
    "windows": ("convolution gradient", {"apart": 1}),
}


def ast_of(tensor):
    return codec.decode(instance_of(tensor).kernel, "CPU")


def build(tensor, recipe):
    return recipes.build(ast_of(tensor), recipe, Device["CPU"].renderer)


@pytest.mark.parametrize(
    ("kind", "kernels"),
    [
        ("tiles", ["matmul", "batched matmul", "masked matmul", "convolution", "strided convolution", "gated"]),
        ("tiles", ["padded output", "attention", "int8 weights", "symbolic rows"]),
        ("rows", ["layer norm", "max", "softmax sum"]),
        ("packed", ["matrix times vector"]),
        ("columns", ["column sum", "transpose"]),
        ("turned", ["channel norm", "resize"]),
        ("stencil", ["depthwise", "pooling", "depthwise block", "grouped convolution", "transposed convolution"]),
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
        build(matmul(dtype=dtypes.int64), TILES)


@pytest.mark.parametrize(
    "kind", [name for name, kind in recipes.KINDS.items() if kind.suits is not has_workgroups and not kind.fusion]
)
def test_the_check_passes_each_kind_and_catches_it_when_it_is_broken(measurer, kind):
    name, numbers = EXAMPLES[kind]
    instance = instance_of(odd_kernels.make(name, dtypes.float, 67, 21, 75))
    ast = codec.decode(instance.kernel, "CPU")
    parts = (BARE,) * len(recipes.parts_of(ast, Recipe.of(kind, **numbers), Device["CPU"].renderer))
    program = measurer.program(instance, Candidate.of(Recipe.of(kind, parts, **numbers)))
    check = measurer.check(instance, 1e-4)
    assert broken_kernels.passes(check, program)
    damages = broken_kernels.of_recipe(program)
    assert len(damages) >= 3
    assert broken_kernels.escapes(check, damages) == []


@pytest.mark.parametrize(
    "recipe",
    [TILES, Recipe.of("rows", lanes=8, rows=2), Recipe.of("columns", axis=0, lanes=8, vectors=1, block=256, depth=8)],
    ids=str,
)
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
@pytest.mark.parametrize("name", ["convolution", "depthwise", "transposed convolution", "channel norm"])
def test_one_generator_serves_avx2_avx512_and_neon(arch, name):
    ast = ast_of(odd_kernels.make(name, dtypes.half, 33, 37, 9))
    renderer = ClangRenderer(Target("CPU", "CLANG", arch))
    first = recipes.seeds(ast, renderer, ())[0].recipe
    assert (
        dict(first.numbers)["lanes"] == {"x86_64,znver3": 8, "x86_64,skylake-avx512": 16, "arm64,neoverse-n1": 4}[arch]
    )
    assert build_and_compile(ast, Candidate.of(first), renderer).src[3].arg.startswith(b"\x7fELF")


@settings(max_examples=60)
@given(st.integers(0, 7), st.integers(-(2**63), 2**64) | st.integers(-2, 70) | st.booleans())
def test_any_number_outside_its_list_becomes_the_nearest_in_it(at, number):
    name, its = list(recipes.KINDS["tiles"].numbers.items())[at]
    allowed = its.values
    found = recipes.KINDS["tiles"].nearest_numbers({name: number, "unheard_of": 1})
    assert found[name] in allowed and all(abs(found[name] - number) <= abs(each - number) for each in allowed)
    assert "unheard_of" not in found


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("os.system"),
        Recipe("loops"),
        replace(TILES, parts=(BARE,)),
        Recipe("split", (), (BARE,)),
        Recipe("split", (), (BARE, Candidate.of(Recipe.of("transpose", side=0)))),
        Recipe("split", (), (Candidate((Opt("PADTO", 2, 8), Opt("UNROLL", 0, 8))), BARE)),
        Recipe.of("tiles", side=0, lanes=16, vectors=4, rows=6, width=512, height=1024, depth=1024, pack=0),
    ],
    ids=str,
)
def test_a_malformed_miscompiling_or_too_large_recipe_is_refused(recipe):
    with pytest.raises(Unfit):
        build(odd_kernels.make("gated", dtypes.float, 1024, 1024, 1021), recipe)


def test_a_number_that_is_left_out_has_its_default():
    assert build(matmul(), Recipe.of("rows", lanes=8)) is build(matmul(), Recipe.of("rows", lanes=8, rows=1))


@pytest.mark.parametrize(("device", "kernels"), [("CPU", 4), ("CL", 1)])
def test_random_recipes_are_right_and_stay_within_their_buffers(fuzz, device, kernels):
    """Seeds for which no recipe fits do not count, so no change of the generators leaves it little to try."""
    pairs = fuzz(device, range(10 * kernels), False, RecipeFuzzer)
    with contextlib.closing(pairs):
        tried = (pair for pair in pairs if pair.verdict != "did not run")  # in capitals, it would be a recipe's fault
        for _ in range(kernels * PAIRS_PER_KERNEL):
            assert (pair := next(tried)).verdict == "right", pair


def test_the_fuzzer_s_bounds_check_sees_an_array_that_is_too_small(measurer):
    """A kernel runs on its own buffers, and then on those of a kernel with one row fewer."""
    ours, smaller = (
        pickle.loads(measurer.program(instance_of(matmul(rows)), Candidate.of(TILES)).payload) for rows in (32, 31)
    )
    programs = pickle.dumps([ours, ours.replace(src=(ours.src[0], smaller.src[1], *ours.src[2:]))])
    script = "import pickle, sys; from tests.fuzz.recipes import run_with_bounds_checked as run\n"
    script += "for each in pickle.load(sys.stdin.buffer): run(each, [{}]); print('within', flush=True)"
    done = subprocess.run([sys.executable, "-c", script], input=programs, cwd=ROOT, stdout=subprocess.PIPE)
    assert (done.stdout, done.returncode < 0) == (b"within\n", True)
