"""A mixture of experts, with a prompt's tokens grouped by expert."""

import numpy as np
import pytest
from tinygrad import Device, Tensor, dtypes
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import ClangRenderer

from autotune.compiler.codegen import guess
from autotune.compiler.codegen.build import build_and_compile
from autotune.compiler.device import launch
from autotune.compiler.kernel import codec
from autotune.model.candidate import BARE, DEFAULT, Candidate, Recipe
from autotune.tune.measure import task_check
from autotune.tune.measure.cases import Case, Fill
from autotune.tune.measure.loaded import LoadedKernel
from tests import emulated_arm
from tests.packed_kernels import FORMATS, layer
from tests.support import instance_of

E, SIGNED = Tensor.empty, Case(Fill.SIGNED)


def ast_of(tensor):
    return codec.decode(instance_of(tensor).kernel, "CPU")


def guessed(tensor, renderer=None):
    return guess.by_rule(ast_of(tensor), renderer or Device["CPU"].renderer)


def routed(name):
    return layer(name, "routed prompt", rows=66, blocks=3 if "_K" in name else 9, tokens=32)


def run_with(kernel, program, choices, change=lambda activations: None):
    """On signed inputs, but for these choices of experts."""
    kernel.distrust_inputs()
    kernel.put(SIGNED)
    inputs = {slot.dtype: kernel.raw(slot) for slot in kernel.buffers.slots if not slot.written}
    inputs["int32"][:] = np.resize(choices, len(inputs["int32"]))
    change(inputs.get("float32"))
    kernel.buffers.launch(program, kernel.values("usual"))
    return kernel.outputs()


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0", "F16"])
def test_any_choice_of_experts_gives_the_default_s_result_on_any_number_of_threads(measurer, name):
    instance, candidate = instance_of(routed(name)), guessed(routed(name))
    assert candidate.recipe.kind == "experts"
    ours = measurer.program(instance, Candidate.of(candidate.recipe.with_numbers(grain=1, depth=256)))
    kernel, default = LoadedKernel(launch.KernelBuffers("CPU", instance)), measurer.program(instance, DEFAULT)
    assert task_check.why_wrong(kernel, ours, 2) == ""

    def not_finite(activations):
        activations[[0, len(activations) // 3, len(activations) // 2]] = np.inf, np.nan, -np.inf

    out_of_range = [-(2**31), -4, -3, -1, 3, 2**31 - 1]
    for choices in (np.random.default_rng(0).choice([0, 1, 2, *out_of_range], 64), [1], [0, 1, 2]):
        for change in (lambda activations: None, not_finite):
            found, expected = (run_with(kernel, each, choices, change) for each in (ours, default))
            assert len(np.unique(expected[0])) > 20 and kernel.error(found, expected, SIGNED) < 1


def test_a_token_s_bits_do_not_depend_on_the_other_tokens(measurer):
    instance = instance_of(tensor := routed("Q4_K"))
    kernel, program = LoadedKernel(launch.KernelBuffers("CPU", instance)), measurer.program(instance, guessed(tensor))
    alone, in_a_crowd = (run_with(kernel, program, [2] + [others] * 63)[0][:22] for others in (0, 2))
    np.testing.assert_array_equal(alone, in_a_crowd)


def test_a_scale_for_each_expert_goes_with_its_tokens(measurer):
    chosen = E(40, dtype=dtypes.int)
    weights = E(4, 24, 96, dtype=dtypes.int8)[chosen].float() * E(4, 1, 1)[chosen]
    instance = instance_of((weights * E(40, 1, 96)).sum(2))
    assert measurer.check(instance, 1e-4).why_wrong(measurer.program(instance, Candidate.of(Recipe("experts")))) == ""


def test_two_products_in_one_kernel_are_each_grouped():
    chosen, x = E(32, dtype=dtypes.int), E(32, 1, 256)
    gate, up = ((E(4, 64, 256)[chosen] * x).sum(2) for _ in range(2))
    parts = guessed(gate.silu() * up).recipe.parts
    assert [part.recipe.kind for part in parts if part.recipe].count("experts") == 2


def test_one_token_streams_its_experts(measurer):
    chosen = FORMATS["Q4_K"](8 * 600, 1).reshape(8, 600, 256)[E(2, dtype=dtypes.int)]
    instance = instance_of(tensor := E(1, 1, 256) @ chosen.transpose(1, 2))
    candidate = guessed(tensor)
    assert candidate.recipe.kind == "packed"
    kernel = LoadedKernel(launch.KernelBuffers("CPU", instance))
    for choices in ([7, 2], [8, -1]):
        found, expected = (run_with(kernel, measurer.program(instance, each), choices) for each in (candidate, BARE))
        assert kernel.error(found, expected, SIGNED) < 1


def test_it_compiles_for_avx512_and_is_right_on_neon(measurer, tmp_path):
    instance = instance_of(tensor := layer("Q4_K", "routed prompt", rows=54, blocks=1, tokens=9))
    wide, neon = ClangRenderer(Target("CPU", "CLANG", "x86_64,skylake-avx512")), emulated_arm.renderer("neoverse-n1")
    assert build_and_compile(ast_of(tensor), guessed(tensor, wide), wide).src[3].arg.startswith(b"\x7fELF")
    candidate = guessed(tensor, neon)
    assert candidate.recipe.kind == "experts"
    kernel = LoadedKernel(launch.KernelBuffers("CPU", instance))
    found = emulated_arm.outputs(build_and_compile(ast_of(tensor), candidate, neon), kernel, SIGNED, tmp_path)
    assert kernel.error(found, kernel.run(measurer.program(instance, BARE), SIGNED)[0], SIGNED) < 1
