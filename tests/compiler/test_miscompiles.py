"""The list of opts that tinygrad miscompiles, and a small seeded part of the fuzzing that found them."""

from dataclasses import replace

import pytest
from tinygrad import dtypes

from autotune.compiler.codegen import miscompiles
from autotune.compiler.kernel import padding
from autotune.model.candidate import Opt
from tests import odd_kernels
from tests.support import HARDWARE, instance_of

CARD = replace(HARDWARE, device="CUDA", arch="sm_90")
PADDED_CORE = Opt("TC", 0, (-1, 2, 1))


@pytest.mark.parametrize(
    ("kind", "target", "opts", "reason"),
    [
        ("max", HARDWARE, [("PADTO", 1, 8), ("UNROLL", 0, 8)], padding.UNROLLED),
        ("max", CARD, [("LOCAL", 0, 3), ("PADTO", 2, 8), ("GROUP", 0, 2), ("UNROLL", 1, 4)], padding.UNROLLED),
        ("padded sum", HARDWARE, [("PADTO", 1, 4)], padding.COUNTED),
        ("max", CARD, [("PADTO", 1, 8), ("GROUP", 0, 8), ("GROUPTOP", 0, 8)], padding.GROUPED),
        ("depthwise", CARD, [("PADTO", 4, 4)], padding.SHORT),
        ("max", CARD, [("PADTO", 1, 8), ("GROUP", 0, 8)], ""),
        ("max", HARDWARE, [("PADTO", 1, 8)], ""),
        ("max", HARDWARE, [("PADTO", 0, 8), ("UPCAST", 0, 8)], ""),
        ("sum", HARDWARE, [("PADTO", 0, 8), ("PADTO", 1, 8)], ""),
        ("matmul", CARD, [PADDED_CORE, ("UNROLL", 0, 2)], ""),
    ],
)
def test_only_the_padding_that_goes_wrong_is_refused(kind, target, opts, reason):
    kernel = instance_of(odd_kernels.make(kind, dtypes.half, 15, 15, 61)).kernel
    assert miscompiles.find(kernel, tuple(Opt(*opt) for opt in opts), target) == reason


@pytest.mark.parametrize(("device", "kernels"), [("CPU", 5), ("CL", 2), ("PYTHON::METAL", 1)])
def test_random_opts_are_right_or_listed(fuzz, device, kernels):
    verdicts = {pair.verdict for pair in fuzz(device, range(1, 1 + kernels), device.startswith("PYTHON"))}
    assert "right" in verdicts
    assert verdicts <= {"right", "right but listed", "wrong and listed", "did not run"}
