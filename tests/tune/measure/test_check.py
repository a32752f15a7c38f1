"""The output check against a corpus of broken kernels, and against the right ones that they were made from."""

from dataclasses import replace

import pytest
from tinygrad import Tensor, dtypes

from autotune.compiler.device import launch
from autotune.model.candidate import BARE, Opt
from autotune.tune.measure import choose_cases
from autotune.tune.measure.check import Uncheckable
from autotune.tune.measure.loaded import LoadedKernel
from tests import broken_kernels, exact, odd_kernels
from tests.support import candidate, instance_of, matmul

TYPES = [dtypes.float, dtypes.half, dtypes.int]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("kernel", broken_kernels.KERNELS)
def test_every_broken_kernel_is_caught_and_no_right_one_is_refused(measurer, kernel, dtype):
    instance = instance_of(odd_kernels.make(kernel, dtype, 21, 5, 255))
    check, bare = measurer.check(instance, 1e-4), measurer.program(instance, BARE)
    damages = broken_kernels.damages_of(kernel)
    assert damages and broken_kernels.passes(check, bare)
    assert broken_kernels.escapes(check, {each: broken_kernels.damaged(bare, each) for each in damages}) == []
    # A compiler may get these opts wrong, as clang 19 does one of them for AVX512-FP16. So a reference decides.
    tiled = measurer.program(instance, candidate(Opt("UNROLL", 0, 5), Opt("UPCAST", 0, 3)))
    assert broken_kernels.passes(check, tiled) or is_wrong(instance, tiled, bare)


def is_wrong(instance, program, bare):
    """Whether it differs from the exact result on a case that the kernel with no opts gets right."""
    kernel = LoadedKernel(launch.KernelBuffers("CPU", instance))

    def differs(each, case):
        return kernel.error(kernel.run(each, case)[0], exact.outputs(kernel, case), case) > 1

    cases = choose_cases.choose(kernel, lambda case: exact.outputs(kernel, case))
    return any(differs(program, case) and not differs(bare, case) for case in cases)


def test_the_exact_reference_tells_a_wrong_kernel_from_a_right_one(measurer):
    instance = instance_of(odd_kernels.make("all", dtypes.half, 21, 5, 255))
    bare = measurer.program(instance, BARE)
    assert is_wrong(instance, broken_kernels.damaged(bare, "skips its last output"), bare)
    assert not is_wrong(instance, measurer.program(instance, candidate(Opt("UPCAST", 0, 7))), bare)


@pytest.mark.parametrize("kernel", ["max", "argmax", "count", "hinge", "product"])
def test_a_miscompile_is_caught_by_its_output_even_if_it_is_not_listed(measurer, kernel):
    instance = instance_of(odd_kernels.make(kernel, dtypes.float, 64, 1, 509))
    program = measurer.program(instance, candidate(Opt("PADTO", 1, 8), Opt("UNROLL", 0, 8)))
    assert program.miscompile
    assert "differs" in measurer.check(instance, 1e-4).why_wrong(replace(program, miscompile=""))


@pytest.mark.parametrize("code", ["data0_1536[1536] = 0;", "data1_2048[2047] = 0;"])
def test_a_write_outside_the_output_is_caught(measurer, code):
    instance = instance_of(matmul())
    program = broken_kernels.edited(measurer.program(instance, BARE), r"\}\s*$", code + "}")
    assert broken_kernels.escapes(measurer.check(instance, 1e-4), {code: program}) == []


def test_a_kernel_whose_output_no_input_moves_is_not_vouched_for(measurer):
    x = Tensor.empty(16, 64, dtype=dtypes.int)
    instance = instance_of(((x * x * 31 + x) == 123_456_789).sum(1))
    with pytest.raises(Uncheckable):
        measurer.check(instance, 1e-4).why_wrong(
            measurer.program(
                instance,
                candidate(
                    Opt("UPCAST", 0, 2),
                ),
            )
        )
