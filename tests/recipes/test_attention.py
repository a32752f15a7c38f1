"""Attention in one pass gives what its kernels give one by one, and the check sees it when it does not."""

import pytest
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import ClangRenderer

from autotune.compiler.codegen import guess
from autotune.compiler.codegen.build import build_and_compile
from tests import broken_kernels
from tests.fuzz import attention
from tests.fuzz.attention import Form, Step
from tests.support import instance_of

ONE_QUERY = {"queries": 1, "sharing": 3, "keys": 901}


@pytest.mark.parametrize(
    "form",
    [
        Form(mask="causal", oddity="infinity", seed=1),
        Form(mask="bools", dtype="float16", sharing=2, oddity="masked row", layout="tokens first"),
        Form("merged heads", "finite", oddity="NaN", spare_keys=9, spare_queries=12),
        Form(mask="added", queries=3, sharing=2, keys=901, spare_queries=29),
        Form("divided last", "padding", oddity="infinity", spare_keys=9, **ONE_QUERY),
    ],
    ids=["causal", "bools", "merged heads", "few of many", "one query"],
)
def test_masks_nans_and_infinities_give_what_the_default_gives_on_any_number_of_threads(form):
    step = Step(form)
    assert step.why_wrong(step.compiled()) == ""


def test_a_random_form_with_random_numbers():
    assert attention.outcome(1) == ("right", "")


@pytest.mark.parametrize(
    "form", [Form(mask="causal", queries=131), Form(mask="bias", **ONE_QUERY)], ids=["many", "one"]
)
def test_the_check_catches_it_when_it_is_broken(measurer, form):
    instance = instance_of(form.tensor())
    program, check = measurer.program(instance, measurer.guess(instance)), measurer.check(instance, 1e-3)
    assert broken_kernels.passes(check, program)
    damages = broken_kernels.of_attention(program)
    assert len(damages) > len(broken_kernels.ATTENTION_DAMAGES) / 2
    assert broken_kernels.escapes(check, damages) == []


@pytest.mark.parametrize("arch", ["x86_64,skylake-avx512", "arm64,neoverse-n1"])
def test_both_forms_compile_for_other_vector_units(arch):
    renderer = ClangRenderer(Target("CPU", "CLANG", arch))
    for form in (Form(mask="added"), Form(dtype="float16", queries=1, keys=901, head=64, value_head=64)):
        group = Step(form).group
        assert build_and_compile(group, guess.by_rule(group, renderer), renderer).src[3].arg.startswith(b"\x7fELF")
