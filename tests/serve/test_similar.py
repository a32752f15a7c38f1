"""Which records of other targets are offered to a program, and tried by a worker."""

from dataclasses import replace

import pytest
from tinygrad import Tensor

from autotune.db import exports, wire
from autotune.model.candidate import Candidate, Recipe
from autotune.model.record import CHECK_VERSION, Verdict
from autotune.model.submission import Search, Terms
from autotune.model.target import Target
from autotune.producer import enqueue
from autotune.serve import picking
from autotune.store import KernelRecords
from autotune.worker import Worker
from tests.records import OPTS
from tests.support import HARDWARE, SAMPLES, instance_of, record_of, workload_of
from tests.travelling import PLAIN, tuned

AVX2 = "avx avx2 bmi2 f16c fma sse4_2"
AVX512 = f"{AVX2} avx512bw avx512dq avx512f avx512vl"
CPU = replace(HARDWARE, model="a CPU 25/1", instructions=AVX2)
PINNED = replace(CPU, arch="x86_64,x86-64-v3")
CARD = Target("CUDA", "NVIDIA H100", "CUDA", "sm_90", "NVRTC 12", HARDWARE.tinygrad)
TRUSTED, CHECKED, REFUSED = ["binary"], [""], []


def answer(ours, theirs, speedup=4.0, similar=True, **fields):
    fields = {"code": "code", "binaries": ("binary", ""), "check": CHECK_VERSION} | fields
    record = record_of("kernel", theirs, Verdict.TUNED, OPTS, speedup, 1.0, **fields)
    return picking.pick("kernel", ours, KernelRecords({theirs.key: wire.pack(record)}, False), similar)[1]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (CPU, {"compiler": "clang 21"}, TRUSTED),
        (CPU, {"model": "a cloud's name 6/85", "tinygrad": "0.14.1+11111111"}, TRUSTED),
        (CPU, {"model": "other", "instructions": f"{AVX2} gfni"}, CHECKED),
        (CPU, {"model": "other", "instructions": AVX512}, REFUSED),
        (CPU, {"compiler": "clang 21", "instructions": AVX512}, REFUSED),
        (replace(CPU, instructions=AVX512), {"model": "other", "instructions": AVX2}, REFUSED),
        (CPU, {"model": "a cloud's name 25/1", "instructions": ""}, CHECKED),
        (CPU, {"model": "a CPU 25/17", "instructions": ""}, REFUSED),
        (CPU, {"compiler": "clang 21 ALIGNED=0"}, REFUSED),
        (CPU, {"compiler": "LLVM 19"}, REFUSED),
        (CPU, {"compiler": "clang 21", "flags": (("TC", 0),)}, REFUSED),
        (CPU, {"arch": PINNED.arch}, REFUSED),
        (PINNED, {"model": "other", "instructions": AVX512}, CHECKED),
        (CARD, {"compiler": "NVRTC 13"}, CHECKED),
        (CARD, {"model": "NVIDIA H200"}, REFUSED),
    ],
)
def test_which_targets_are_similar_and_whose_binaries_need_no_check(ours, theirs, expected):
    found = answer(ours, replace(ours, **theirs))
    assert [offer.binary for offer in found.offers] == expected
    assert all(offer.is_similar for offer in found.offers)
    assert found.cause.startswith("tuned only for ")


def test_a_record_travels_only_with_a_wide_margin_and_its_code_and_to_a_hook_that_checks_it():
    theirs = replace(CPU, compiler="clang 21")
    assert answer(CPU, theirs, picking.SIMILAR_MARGIN).offers
    narrow = answer(CPU, theirs, picking.SIMILAR_MARGIN - 0.01)
    assert (narrow.offers, "where it gained under" in narrow.cause) == ((), True)
    assert answer(CPU, theirs, code="").offers == answer(CPU, theirs, similar=False).offers == ()
    assert [offer.binary for offer in answer(CPU, theirs, check=1).offers] == CHECKED


@pytest.mark.parametrize(
    ("target", "check", "expected"),
    [
        (CPU, CHECK_VERSION, TRUSTED),
        (CPU, CHECK_VERSION - 1, CHECKED),
        (replace(CARD, device="AMD"), CHECK_VERSION, TRUSTED),
        (replace(CARD, device="AMD"), 1, CHECKED),
        (CARD, CHECK_VERSION, CHECKED),  # its driver compiles the binary again
    ],
)
def test_a_target_s_own_record_vouches_only_for_the_binary_that_passed_today_s_check(target, check, expected):
    assert [offer.binary for offer in answer(target, target, check=check).offers] == expected


def test_under_another_tinygrad_only_a_recipe_that_won_widely_may_give_other_code():
    theirs, fields = replace(CPU, tinygrad="0.14.1+11111111"), {"recipe": Recipe.of("rows"), "recipe_code": "own"}
    assert [offer.code for offer in answer(CPU, theirs, **fields).offers] == ["", "code"]
    assert [offer.code for offer in answer(CPU, theirs, 1.2, **fields).offers] == ["own", "code"]


def test_a_stored_record_s_instructions_are_read():
    [item] = exports.read(SAMPLES / "travel-1" / "export").items
    ours, held = replace(item.record.target, model="other"), {item.record.target.key: wire.pack(item.record)}
    offers = picking.pick(item.record.kernel, ours, KernelRecords(held, False), similar=True)[1].offers
    assert ("avx2" in ours.instructions.split(), [offer.binary for offer in offers]) == (True, ["", ""])


def test_a_worker_tries_a_similar_target_s_winner_first_and_stores_the_binary_that_it_verified(store, measurer):
    layer = Tensor.empty(2, 16, 24, 24).conv2d(Tensor.empty(32, 16, 3, 3), padding=1)
    tiles = Candidate.of(Recipe.of("tiles", lanes=8, vectors=2, rows=6, width=256, height=512, depth=256))
    _, theirs = tuned(measurer, layer, tiles, PLAIN, compiler="clang 99")
    assert store.replace_record(theirs, b"")
    submission = enqueue(store, workload_of(layer), None, Terms(Search(), 0.001))
    Worker(store, measurer).serve(burst=True, only=submission)
    pair = replace(theirs, target=measurer.device.target).pair
    assert [trial.candidate for trial in store.trials(pair)[2:4]] == [PLAIN, tiles]  # after the guess
    [(ours, _)] = store.records([pair])
    assert ours.target.instructions == measurer.device.target.instructions != ""
    assert ours.candidates[0].binary == measurer.served(instance_of(layer), ours.best).binary
