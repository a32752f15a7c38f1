"""The gradients of convolutions and poolings."""

import math
from dataclasses import replace

import numpy as np
import pytest
from tinygrad import Device, Tensor, dtypes

from autotune.compiler import recipes
from autotune.compiler.device import launch
from autotune.compiler.kernel import codec
from autotune.compiler.recipes.loops import Unfit
from autotune.model.candidate import BARE, Candidate, Recipe
from autotune.tune.measure.cases import Case, Fill
from autotune.tune.measure.loaded import LoadedKernel
from tests.support import instance_of

E = Tensor.empty
CONVOLUTIONS = {  # the input's shape, and the layer
    "padded": ((2, 5, 12, 12), lambda x: x.conv2d(E(6, 5, 3, 3), padding=1)),
    "strided, on odd sizes": ((2, 5, 12, 13), lambda x: x.conv2d(E(6, 5, 3, 3), padding=1, stride=2)),
    "one tap, strided": ((2, 5, 12, 13), lambda x: x.conv2d(E(6, 5, 1, 1), stride=2)),
    "dilated and strided": ((2, 5, 12, 13), lambda x: x.conv2d(E(6, 5, 3, 3), padding=2, dilation=2, stride=3)),
    "grouped, with a flat window": ((2, 6, 9, 7), lambda x: x.conv2d(E(6, 3, 5, 1), groups=2)),
    "one dimension": ((2, 5, 40), lambda x: x.conv2d(E(6, 5, 5), padding=2)),
}
OTHERS = {
    "depthwise": ((2, 6, 12, 13), lambda x: x.conv2d(E(6, 1, 3, 3), padding=1, groups=6)),
    "max pooling": ((2, 5, 12, 12), lambda x: x.relu().max_pool2d()),
    "max pooling that leaves an edge": ((2, 5, 11, 13), lambda x: x.max_pool2d()),
    "overlapping max pooling": ((2, 5, 12, 12), lambda x: x.max_pool2d(3, 2, padding=1)),
    "average pooling": ((2, 5, 12, 12), lambda x: x.avg_pool2d(3, 1, padding=1)),
}


def gradient(shape, layer):
    y = layer(x := E(*shape))
    return y.gradient(x, gradient=E(*y.shape))[0]


def seeds_of(tensor):
    return recipes.seeds(codec.decode(instance_of(tensor).kernel, "CPU"), Device["CPU"].renderer, ())


def terms_of(structure):
    return math.prod(axis.size for axis in structure.axes if axis.kind == "REDUCE")


@pytest.mark.parametrize("name", CONVOLUTIONS | OTHERS)
def test_it_is_tried_first_and_is_right(measurer, name):
    tensor = gradient(*(CONVOLUTIONS | OTHERS)[name])
    instance, seeds, case = instance_of(tensor), seeds_of(tensor), Case(Fill.SIGNED)
    ours = [seed for seed in seeds if seed.recipe.kind == "windows"]
    assert seeds[0] is ours[0] and [len(seed.parts) for seed in ours] == ([2, 1] if name in CONVOLUTIONS else [1])
    kernel = LoadedKernel(launch.KernelBuffers("CPU", instance))
    theirs = kernel.run(measurer.program(instance, BARE), case)[0]
    assert len(np.unique(theirs[0])) > 2
    for seed in ours:
        recipe = replace(seed.recipe, parts=tuple(Candidate.of(own[0].recipe) for _, own in seed.parts))
        assert kernel.error(kernel.run(measurer.program(instance, Candidate.of(recipe)), case)[0], theirs, case) < 0.5


def test_a_convolution_s_gradient_becomes_a_plain_product_and_a_sum_of_the_windows_that_overlap():
    (product, its_seeds), (overlaps, _) = seeds_of(gradient(*CONVOLUTIONS["strided, on odd sizes"]))[0].parts
    assert (terms_of(product), its_seeds[0].recipe.kind, terms_of(overlaps)) == (6, "tiles", 2 * 2)


def test_where_windows_do_not_overlap_no_sum_is_left():
    [(part, _)] = seeds_of(gradient(*OTHERS["max pooling"]))[0].parts
    assert terms_of(part) == 1


def test_a_gradient_whose_product_outgrows_the_scratch_gets_tiles_in_one_part():
    [(_, its_seeds)] = seeds_of(gradient((256, 64, 32, 32), lambda x: x.conv2d(E(64, 64, 3, 3), padding=1)))[0].parts
    assert its_seeds[0].recipe.kind == "tiles"


@pytest.mark.parametrize(
    "tensor",
    [
        lambda: E(9, 33).tril() @ E(33, 7),
        lambda: E(5, 40).cumsum(1),
        lambda: E(1, 3, 9, 9).conv2d(E(4, 3, 3, 3), padding=1),
        lambda: ((Tensor.arange(40)[None] * Tensor.arange(9)[:, None]) % 7 < 3).where(E(9, 40), 0).sum(1),
        lambda: E(5, 40, dtype=dtypes.int).sum(1),
    ],
    ids=["triangle", "running sum", "convolution", "another mask with a division", "integers"],
)
def test_other_masked_sums_are_refused(tensor):
    ast = codec.decode(instance_of(tensor()).kernel, "CPU")
    with pytest.raises(Unfit, match="sliding window"):
        recipes.build(ast, Recipe.of("windows", (BARE,)), Device["CPU"].renderer)
