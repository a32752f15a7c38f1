"""Sliding windows over a packed image: depthwise and transposed convolutions, first layers and poolings."""

import pickle

import pytest
from tinygrad import Device, Tensor, dtypes

from autotune.compiler.codegen import guess
from autotune.compiler.kernel import codec
from autotune.model.candidate import Candidate
from tests import broken_kernels
from tests.fuzz.recipes import run_with_bounds_checked
from tests.recipes.test_extremes import differences, first_try
from tests.support import instance_of

E = Tensor.empty


def depthwise(x, window, **given):
    channels = x.shape[1]
    return x.conv2d(E(channels, 1, *window, dtype=x.dtype), groups=channels, **given)


LAYERS = {
    "padded on one side": lambda: depthwise(E(1, 6, 28, 28), (3, 3), stride=2, padding=(0, 1, 0, 1)).relu6(),
    "so small that the default drops its padding": lambda: depthwise(E(1, 20, 7, 7), (3, 3), padding=1),
    "channels last": lambda: (
        depthwise(E(1, 9, 11, 21).permute(0, 3, 1, 2), (5, 5), padding=2).permute(0, 2, 3, 1).contiguous()
    ),
    "long and dilated": lambda: depthwise(E(2, 3, 2500), (9,), dilation=3, padding=12),
    "reflected": lambda: depthwise(E(1, 5, 19, 23).pad((1, 1, 1, 1), mode="reflect"), (3, 3)),
    "half": lambda: depthwise(E(1, 5, 19, 23, dtype=dtypes.half), (3, 3), padding=1),
    "first layer, with a padded output": lambda: (
        E(1, 3, 30, 34).conv2d(E(10, 3, 5, 5), None, 1, 2, 1, 2).pad((1,) * 4).contiguous()
    ),
    "maximum": lambda: E(1, 5, 23, 29).max_pool2d(3, stride=2, padding=1),
    "upsampling": lambda: E(1, 5, 10, 12).conv_transpose2d(E(5, 8, 4, 4), stride=2, padding=1),
    "upsampling with uneven phases": lambda: E(1, 5, 9, 11).conv_transpose2d(E(5, 7, 3, 3), stride=2, padding=1),
    "transposed along one axis": lambda: E(1, 3, 9, 11).conv_transpose2d(E(3, 4, 3, 5), stride=(1, 3)),
    "overlapping frames": lambda: E(1, 6, 30).conv_transpose2d(E(6, 1, 32), stride=8),
    "phases with no tap": lambda: E(2, 4, 21).conv_transpose2d(E(4, 3, 2), stride=5, dilation=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_it_gives_the_default_s_result_for_extreme_numbers_too_and_stays_within_its_buffers(measurer, name):
    tensor = LAYERS[name]()
    candidate = Candidate.of(first_try(tensor, "stencil"))
    run_with_bounds_checked(pickle.loads(measurer.program(instance_of(tensor), candidate).payload), [{}])
    assert differences(tensor, candidate) == []


def test_the_check_catches_a_transposed_convolution_that_is_broken(measurer):
    tensor = LAYERS["upsampling"]()
    instance = instance_of(tensor)
    program = measurer.program(instance, Candidate.of(first_try(tensor, "stencil")))
    check = measurer.check(instance, 1e-4)
    assert broken_kernels.passes(check, program)
    assert broken_kernels.escapes(check, broken_kernels.of_transposed_convolution(program)) == []


@pytest.mark.parametrize(
    ("tensor", "kind"),
    [
        (lambda: depthwise(E(1, 96, 64, 64), (5, 5), stride=2, padding=2).hardswish(), "stencil"),
        (lambda: E(1, 16, 64, 64).conv_transpose2d(E(16, 8, 4, 4), stride=2, padding=1), "stencil"),
        (lambda: E(2, 64, 28, 28).conv2d(E(64, 64, 3, 3), padding=1), "tiles"),
    ],
)
def test_the_rule_gives_it_with_no_tuning_but_not_for_many_channels(tensor, kind):
    assert guess.by_rule(codec.decode(instance_of(tensor()).kernel, "CPU"), Device["CPU"].renderer).kind == kind
