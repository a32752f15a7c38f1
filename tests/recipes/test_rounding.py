"""Recipes give the default's bits where a program may compare them, so that the check has no cause to refuse them."""

import numpy as np
import pytest
from tinygrad import Tensor

from autotune.compiler.device import launch
from autotune.model.candidate import BARE, DEFAULT, Candidate, Recipe
from autotune.tune.measure import inputs
from autotune.tune.measure.loaded import LoadedKernel
from tests.support import instance_of

E = Tensor.empty
TILES = Recipe.of("tiles", lanes=8, vectors=2, rows=4, depth=64)
COLUMNS = Recipe.of("columns", lanes=8, vectors=2)
ROWS = Recipe.of("rows", lanes=8, rows=4)


def _rotated():
    angles = E(6, 1) * E(20)
    return E(5, 6, 20) * angles.cos() - E(5, 6, 20) * angles.sin()


KERNELS = {
    "a shared product in a sum": (lambda: E(6, 20) + E(6, 1) * E(6, 1), COLUMNS),
    "a shared product in a difference": (lambda: E(6, 20) - E(6, 1) * E(6, 1), COLUMNS),
    "a shared product in a product": (lambda: (E(6, 20) * (E(6, 1) * E(6, 1))).max(1), ROWS),
    "a shared divisor in float16": (lambda: E(6, 20, dtype="half") / (E(6, 1, dtype="half") + 3), COLUMNS),
    "a product in several blocks": (lambda: E(13, 200) @ E(200, 27), TILES),
    "bfloat16 with constants and padding": (
        lambda: (E(6, 20, dtype="bfloat16").sigmoid() * 1.7).pad((1, 2), value=-2.3),
        COLUMNS,
    ),
    "angles that all heads share": (_rotated, Recipe.of("hoist", (Candidate.of(COLUMNS), BARE, BARE))),
    "an error function": (lambda: E(6, 45).erf(), COLUMNS),
    "a product whose operands are prefetched": (lambda: E(131, 260) @ E(260, 133), TILES),
    "a convolution": (lambda: E(1, 12, 9, 9).conv2d(E(10, 12, 3, 3), padding=1), TILES),
}


def outputs(measurer, instance, candidate, numbers):
    kernel = LoadedKernel(launch.KernelBuffers("CPU", instance))
    for slot in kernel.buffers.slots:
        kernel.buffers.write(slot, inputs.as_raw(numbers(slot), slot.dtype).view(np.uint8).data)
    kernel.buffers.launch(measurer.program(instance, candidate), {})
    return kernel.outputs()[0]


@pytest.mark.parametrize("name", KERNELS)
def test_it_has_the_default_s_bits(measurer, name):
    def numbers(slot):
        return np.random.default_rng(slot.index).standard_normal(slot.size)

    instance, recipe = instance_of(KERNELS[name][0]()), KERNELS[name][1]
    ours, theirs = (outputs(measurer, instance, each, numbers) for each in (Candidate.of(recipe), DEFAULT))
    np.testing.assert_array_equal(ours, theirs)


def test_an_exponential_has_the_default_s_bits_at_ties_and_at_the_ends_of_its_range(measurer):
    halves = np.arange(-160, 135, 0.5, dtype="float32")
    special = [np.nan, np.inf, -np.inf, -0.0, 1e-45, -1e-45, 3e38, -3e38]
    spread = np.random.default_rng(0).uniform(-160, 135, 2000)
    values = np.concatenate([special, halves, *(np.nextafter(halves, np.float32(to)) for to in (-999, 999)), spread])
    instance = instance_of(E(len(values)).exp2())
    ours, theirs = (
        outputs(measurer, instance, each, lambda slot: np.resize(values, slot.size))
        for each in (Candidate.of(COLUMNS), DEFAULT)
    )
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("recipe", [TILES, COLUMNS, ROWS], ids=lambda recipe: recipe.kind)
def test_equal_rows_and_columns_tie_in_a_vector_s_body_and_in_its_remainder(measurer, recipe):
    def numbers(slot):
        return np.resize(np.random.default_rng(slot.index).standard_normal(75), slot.size)

    instance = instance_of((E(13, 75) @ E(27, 75).T * 0.1).tanh())
    assert len(set(outputs(measurer, instance, Candidate.of(recipe), numbers)[: 13 * 27])) == 1


@pytest.mark.parametrize("weights", ["scaled", "looked up"])
def test_bfloat16_weights_are_rounded_and_looked_up_in_vectors(measurer, weights):
    def numbers(slot):
        values = np.random.default_rng(slot.index).standard_normal(slot.size)
        return (values * 50 % 256).astype("uint8") if slot.dtype == "uint8" else values

    codes, table = E(9, 64, dtype="uint8"), E(16, dtype="bfloat16")
    scaled = (codes.cast("bfloat16") * E(9, 1, dtype="bfloat16") + 0.3).abs()
    matrix = {"scaled": scaled, "looked up": table[(codes & 15).int()]}[weights]
    instance, recipe = instance_of((matrix.float() * E(64)).sum(1)), Recipe.of("packed", lanes=8, rows=2)
    ours, theirs = (outputs(measurer, instance, each, numbers) for each in (Candidate.of(recipe), BARE))
    np.testing.assert_allclose(ours[:9], theirs[:9], atol=1e-5 * np.abs(theirs[:9]).max())
