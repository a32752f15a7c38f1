"""The check's cases with infinite, huge and tiny inputs."""

import pytest
from tinygrad import Tensor

from autotune.compiler.device import launch
from autotune.model.candidate import Candidate, Recipe
from autotune.tune.measure import choose_cases, extremes
from autotune.tune.measure.loaded import LoadedKernel
from tests import broken_kernels
from tests.packed_kernels import layer
from tests.recipes.test_windows import CONVOLUTIONS, gradient
from tests.support import instance_of

PACKED = Recipe.of("packed", lanes=8)
WINDOWS = Recipe.of("windows", (Candidate.of(Recipe.of("tiles", lanes=8, pack=1)),))
NO_REPAIR = r"__builtin_expect\((has_\w+)", r"__builtin_expect(0 && \1"
TRUSTS_TINY_SUMS = r"_trusted\[0\] = .*;", "_trusted[0] = 0;"


@pytest.mark.parametrize(
    ("tensor", "recipe", "damage", "inputs"),
    [
        (lambda: layer("Q4_0", blocks=8), PACKED, NO_REPAIR, "infinite"),
        (lambda: layer("Q4_0", blocks=8), PACKED, TRUSTS_TINY_SUMS, "tiny"),
        (lambda: layer("Q8_0", blocks=8), PACKED, NO_REPAIR, "huge"),
        (lambda: gradient(*CONVOLUTIONS["padded"]), WINDOWS, NO_REPAIR, "infinite"),
    ],
)
def test_a_kernel_that_is_right_only_for_ordinary_numbers_is_refused(measurer, tensor, recipe, damage, inputs):
    instance = instance_of(tensor())
    right, check = measurer.program(instance, Candidate.of(recipe)), measurer.check(instance, 1e-4)
    assert broken_kernels.passes(check, right)
    broken = broken_kernels.edited(right, *damage)
    assert all(f"on {inputs} values" in check.why_wrong(broken, effort) for effort in broken_kernels.EFFORTS)


def test_a_maximum_gets_none_since_what_it_makes_of_a_nan_depends_on_the_order(measurer):
    def fills(tensor):
        kernel = LoadedKernel(launch.KernelBuffers("CPU", instance := instance_of(tensor)))
        default = measurer.program(instance, Candidate(None))
        return {case.fill for case in choose_cases.choose(kernel, lambda case: kernel.run(default, case)[0])}

    assert fills(Tensor.empty(8, 40).gelu().max(1)).isdisjoint(extremes.FILLS)
    assert not fills(Tensor.empty(8, 40).gelu().sum(1)).isdisjoint(extremes.FILLS)
