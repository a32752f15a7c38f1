"""A program that stores a maximum, and later works its sums out again to look for it."""

import numpy as np
import pytest
from tinygrad import Tensor

import autotune
from autotune.model.candidate import Candidate, Recipe
from tests.travelling import PLAIN, export, tuned

ROWS = Candidate.of(Recipe.of("rows", lanes=8, rows=4))


def layer():
    rng = np.random.default_rng(0)
    x, weights = (Tensor(rng.standard_normal(shape, "float32")).realize() for shape in ((16, 200), (24, 200)))
    return x, x @ weights.T


@pytest.fixture
def tuned_layer(measurer, tmp_path):
    """Its record adds the terms in another order than the default does."""
    autotune.enable(store=export(tmp_path / "file", tuned(measurer, layer()[1], ROWS, PLAIN)))
    yield
    autotune.disable()


def test_a_gradient_finds_a_maximum_that_was_realized_before_it(tuned_layer):
    x, y = layer()
    most = y.square().max(1)
    [gradient] = most.sum().gradient(x)
    most.realize()
    assert (np.abs(gradient.numpy()).sum(1) > 0).all()
    assert "whose sums are worked out twice and compared" in [each["cause"] for each in autotune.stats()["kernels"]]


def test_a_gradient_that_is_realized_with_its_maximum_stays_tuned(tuned_layer):
    x, y = layer()
    [gradient] = y.square().max(1).sum().gradient(x)
    assert (np.abs(gradient.numpy()).sum(1) > 0).all()
    assert autotune.stats()["hits"] == 1


def test_a_top_k_whose_layer_runs_twice_in_one_kernel_stays_tuned(tuned_layer):
    y = layer()[1]
    values, indices = y.softmax()[:, :2].topk(1)
    assert (values.numpy() == np.take_along_axis(y.softmax().numpy(), indices.numpy(), 1)).all()
    assert autotune.stats()["hits"] == 1
