"""The check of kernels that are too large to work out whole, and what it does without tinygrad's default."""

import numpy as np
import pytest
from tinygrad import Tensor, Variable, dtypes

from autotune.compiler.device import launch
from autotune.model.candidate import BARE, Candidate, Recipe
from autotune.tune.measure.cases import Case, Fill
from autotune.tune.measure.check import Check
from autotune.tune.measure.loaded import LoadedKernel
from autotune.tune.measure.reference import Reference
from tests import broken_kernels, exact, odd_kernels
from tests.support import instance_of

E = Tensor.empty
TILES = Candidate.of(Recipe.of("tiles", lanes=8, pack=1))
LARGE = {
    "product": lambda: E(1100, 24) @ E(24, 1000) + E(1000),
    "padded convolution": lambda: E(1, 4, 190, 180).conv2d(E(32, 4, 3, 3), padding=1),
}


def attention(rows=40, length=300, dtype=dtypes.float):
    """Its sums overflow on wide values, and it divides by zeros."""
    scores, greatest, total = (E(rows, each, dtype=dtype) for each in (length, 1, 1))
    return ((scores - greatest).exp() / total) @ E(length, 16, dtype=dtype)


def without_the_default(measurer, instance):
    return Check(measurer.sandbox, instance, lambda _: pytest.fail("the default was built"), 1e-2)


def at_the_end(program, code):
    return broken_kernels.edited(program, r"\}\s*$", code + "}")


@pytest.mark.parametrize("name", LARGE)
def test_one_wrong_element_in_a_million_is_caught(measurer, name):
    instance = instance_of(tensor := LARGE[name]())
    right, check = measurer.program(instance, BARE), without_the_default(measurer, instance)
    output = f"data0_{tensor.numel()}"
    faults = {
        "a little off": f"{output}[654321] *= 0.999f;",
        "its neighbour's": f"{output}[300007] = {output}[300008];",
        "never written": f"((int*){output})[77777] = 0x7f7f7f7f;",
    }
    assert check.why_wrong(right, "brief") == ""
    reasons = [check.why_wrong(at_the_end(right, code), "brief") for code in faults.values()]
    assert [each.partition(":")[0] for each in reasons] == [
        *["its output differs on positive values"] * 2,
        "it leaves an output unwritten",
    ]


@pytest.mark.parametrize(
    ("make", "candidate"),
    [
        (attention, TILES),
        (lambda: attention(dtype=dtypes.bfloat16), TILES),
        (lambda: E(64, 70)[: Variable("rows", 1, 64).bind(9)] @ E(70, 48), TILES),
        (lambda: E(1, 3, 20, 20).conv2d(E(8, 3, 3, 3), padding=1).relu().pad((1, 1, 1, 1)).contiguous(), BARE),
        (lambda: (E(30, 300) - E(30, 1)).max(1), BARE),
    ],
    ids=["ill-conditioned", "in bfloat16", "symbolic", "padded twice", "a maximum"],
)
def test_a_right_kernel_passes_and_the_default_is_never_built(measurer, make, candidate):
    instance = instance_of(make())
    assert broken_kernels.passes(without_the_default(measurer, instance), measurer.program(instance, candidate))


@pytest.mark.parametrize(
    "make",
    [
        attention,
        lambda: E(300, 4096, dtype=dtypes.bfloat16) @ E(4096, dtype=dtypes.bfloat16),
        lambda: E(3000, 700).max(1),
        lambda: (E(21, 75) @ E(75, 5)).cast(dtypes.fp8e4m3).float() > 0,
    ],
    ids=["ill-conditioned", "a long sum in bfloat16", "a large maximum", "an AST that numpy cannot evaluate"],
)
def test_a_dropped_term_is_caught_in(measurer, make):
    instance = instance_of(make())
    right, check = measurer.program(instance, BARE), measurer.check(instance, 1e-2)
    broken = {each: broken_kernels.damaged(right, each) for each in list(broken_kernels.REDUCED_LOOP)[:3]}
    assert check.why_wrong(right, "brief") == ""
    assert [name for name, each in broken.items() if not check.why_wrong(each, "brief")] == []


@pytest.mark.parametrize("kind", ["into a slice", "symbolic", "convolution", "max of sums", "argmax", "gather"])
def test_the_formula_agrees_with_the_whole_ast_before_tinygrad_simplifies_it(kind):
    kernel = LoadedKernel(launch.KernelBuffers("CPU", instance_of(odd_kernels.make(kind, dtypes.float, 7, 5, 13))))
    formula, case = Reference(kernel, 10**6).formula(), Case(Fill.SIGNED)
    slots = {slot.index: kernel.source(slot, case) for slot in kernel.buffers.slots}
    values = formula.values(lambda slot, addresses: slots[slot].numbers(addresses), np.arange(formula.count))
    np.testing.assert_allclose(values, exact.outputs(kernel, case)[0][formula.places], rtol=1e-6)
