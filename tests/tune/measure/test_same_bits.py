"""The check of floats that a program may compare: against kernels that are off by a bit, and against right ones."""

import pickle
import re
from dataclasses import replace

import pytest
from tinygrad import Device, Tensor

from autotune.compiler.codegen.build import build_and_compile, launchable
from autotune.compiler.kernel import capture, codec
from autotune.compiler.recipes import rounding
from autotune.model.candidate import BARE, Candidate, Opt
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance
from autotune.system.child import Child
from autotune.tune.measure.spot_check import SpotCheck
from tests import broken_kernels
from tests.support import candidate, instance_of

SHAPE = 6, 4, 8
SELECTIONS = {
    "pooling": lambda y, x: y.max_pool2d(2).sum().gradient(x)[0],
    "min": lambda y, x: y.min(2).sum().gradient(x)[0],
    "argmax": lambda y, x: y.argmax(2),
    "top-k": lambda y, x: y.topk(2, 1)[1],
    "cummax": lambda y, x: y.cummax(1)[1],
    "equality": lambda y, x: y == Tensor.empty_like(x) * 3 + 1,
    "threshold": lambda y, x: (y >= Tensor.empty_like(x)).where(x, 0).sum(2),
}
ELSEWHERE = [("CPU", "float16"), ("CPU", "bfloat16"), ("CL", "float32")]


def kernels_of(selection, device, dtype):
    x, a = (Tensor.empty(SHAPE, dtype=dtype, device=device) for _ in range(2))
    seen = capture.of_tensors([SELECTIONS[selection](a * a.flip(0) * a.flip(1) + x, x)])
    return [KernelInstance(Kernel(each.data), each.flags) for each in seen]


def is_refused(measurer, instance, program):
    return bool(measurer.check(instance, 1e-4).why_wrong(program, "brief"))


@pytest.mark.parametrize(
    ("selection", "device", "dtype"),
    [*((each, "CPU", "float32") for each in SELECTIONS), *(("pooling", *where) for where in ELSEWHERE)],
)
def test_a_last_bit_is_caught_where_a_value_is_made_and_where_it_is_compared(measurer_of, selection, device, dtype):
    measurer, tried = measurer_of(device), 0
    for instance in kernels_of(selection, device, dtype):
        bare = measurer.program(instance, BARE)
        if re.search(r"val\d+\*val\d+\*val|32767u", bare.source):  # it multiplies, or rounds to bfloat16
            assert not is_refused(measurer, instance, bare)
            broken = broken_kernels.of_rounding(bare, dtype, str.encode if device == "CL" else None)
            assert [name for name, each in broken.items() if not is_refused(measurer, instance, each)] == [], (
                bare.source
            )
            tried += 1
    assert tried >= (1 if selection in ("equality", "threshold") else 2)


def test_a_gradient_that_merges_two_copies_of_an_activation_fails_both_checks(measurer, monkeypatch):
    """Fewer than one window in a hundred then loses its gradient."""
    x = Tensor.empty(2, 8, 12, 12)
    instance = instance_of(x.gelu().max_pool2d(2).sum().gradient(x)[0])
    windows = Candidate.of(next(each.recipe for each in measurer.seeds(instance) if each.recipe.kind == "windows"))
    right, check = measurer.program(instance, windows), measurer.check(instance, 1.0)
    assert check.why_wrong(right) == ""

    monkeypatch.setattr(rounding, "kept_apart", lambda term, axes: term)
    merged = build_and_compile(codec.decode(instance.kernel, "CPU"), windows, Device["CPU"].renderer)
    merged = replace(right, code="merged", payload=pickle.dumps(launchable(merged)))
    assert "compare" in check.why_wrong(merged)
    child = Child(SpotCheck, {})
    try:
        child.call("open", "CPU", timeout=60)
        assert "compare" in child.call(
            "why_wrong", instance.kernel, instance.flags, merged.payload, windows, timeout=60
        )
    finally:
        child.kill()


def test_opts_that_share_a_product_which_the_default_does_not_are_refused(measurer):
    instance = instance_of((Tensor.empty(7, 5, 37) * (Tensor.empty(5, 37) * Tensor.empty(5, 1))).max(2))
    assert is_refused(measurer, instance, measurer.program(instance, candidate(Opt("UPCAST", 0, 7))))
    assert not is_refused(measurer, instance, measurer.program(instance, candidate(Opt("UPCAST", 1, 5))))


@pytest.mark.parametrize(
    ("then", "matters"),
    [
        (lambda y: y.max(0), True),
        (lambda y: y == Tensor.empty(24), True),
        (lambda y: y.relu(), False),
        (lambda y: (y * 3).round(), False),
        (lambda y: y.clip(Tensor.empty(24), Tensor.empty(1)), False),
    ],
    ids=["maximum", "equality", "relu", "round", "clip"],
)
def test_a_sum_s_order_matters_only_under_a_maximum_or_a_comparison(measurer, then, matters):
    instance = instance_of(then((Tensor.empty(24, 64) * Tensor.empty(64)).sum(1)))
    backwards = r"for (int \1 = \2 - 1; \1 >= 0; \1--) {"
    program = broken_kernels.edited(
        measurer.program(instance, BARE), broken_kernels.LOOP.format("R"), backwards, 0, True
    )
    assert is_refused(measurer, instance, program) == matters
