"""Vector kernels that are split into tasks, and the check of them."""

import re
from pathlib import Path

import numpy as np
import pytest
from tinygrad import Device, Tensor, dtypes

from autotune.compiler import recipes
from autotune.compiler.codegen.build import build_and_compile
from autotune.compiler.device import launch
from autotune.compiler.kernel import codec
from autotune.db import keys
from autotune.model.candidate import BARE, Candidate, Recipe
from autotune.system.cores import usable_cores
from autotune.tune.measure import task_check
from autotune.tune.measure.cases import Case, Fill
from autotune.tune.measure.loaded import LoadedKernel
from tests import broken_kernels, emulated_arm, odd_kernels
from tests.packed_kernels import layer
from tests.support import DUMMY, all_trials, eventually, instance_of, matmul

SIGNED = Case(Fill.SIGNED)
TILES = Recipe.of("tiles", side=0, lanes=8, vectors=2, rows=6, width=32, height=64, depth=64, pack=1, grain=1)


def odd(name, dtype=dtypes.float):
    return lambda: odd_kernels.make(name, dtype, 67, 45, 75)


def first_try(tensor, renderer=None):
    ast = codec.decode(instance_of(tensor).kernel, "CPU")
    return recipes.seeds(ast, renderer or Device["CPU"].renderer, ())[0].recipe


def tasks_of(kernel, program):
    """In each phase, for 64 threads."""
    halves, counts = task_check._InHalves(kernel, program, task_check._by_turns), []
    run = halves._run
    halves._run = lambda *arguments: (counts.append(arguments[3]), run(*arguments))[1]
    halves.why_wrong(Case(size="most"), [])
    return counts


@pytest.mark.parametrize(
    ("kind", "make", "numbers"),
    [
        ("tiles", odd("batched matmul"), {"share": 0}),
        ("tiles", odd("convolution", dtypes.half), {"share": 1}),
        ("tiles", odd("gated"), {"share": 2}),
        ("tiles", odd("symbolic rows"), {"share": 0}),
        ("tiles", odd("matmul", dtypes.int), {}),
        ("tiles", lambda: layer("Q4_K", "prompt", blocks=2, tokens=32), {}),
        ("packed", lambda: layer("Q4_K", "normed", blocks=5), {}),
        ("rows", odd("softmax sum"), {}),
        ("stencil", odd("depthwise"), {"block": 2}),
        ("turned", odd("channel norm"), {"height": 8}),
        ("columns", lambda: Tensor.empty(75, 301).sum(0), {}),
        ("columns", lambda: (Tensor.empty(67, 75) + Tensor.empty(75)).gelu(), {}),
    ],
    ids=[
        *("a batch", "shared vectors", "shared rows", "symbolic", "integers", "a quantised prompt", "decoding"),
        *("rows", "stencil", "turned", "columns", "no sum"),
    ],
)
def test_each_kind_has_tasks_and_gives_the_same_bits_on_any_number_of_threads(measurer, kind, make, numbers):
    instance, recipe = instance_of(make()), first_try(make()).with_numbers(grain=1, **numbers)
    program, kernel = (
        measurer.program(instance, Candidate.of(recipe)),
        LoadedKernel(launch.KernelBuffers("CPU", instance)),
    )
    assert recipe.kind == kind
    assert task_check.why_wrong(kernel, program, 2) == ""
    assert tasks_of(kernel, program)[-1] > 2
    with task_check.on_threads(3):
        ours, theirs = (kernel.run(each, SIGNED)[0] for each in (program, measurer.program(instance, BARE)))
    assert len(np.unique(theirs[0])) > 2 and kernel.error(ours, theirs, SIGNED) < 0.5


def test_a_heavy_kernel_is_tried_with_tasks_first_and_a_light_one_without():
    heavy = matmul(128, 768, 768), Tensor.empty(128, 3072).gelu(), Tensor.empty(1536, 128).max(1)
    assert [first_try(each).has_tasks for each in (*heavy, matmul(8, 16, 16))] == [True, True, True, False]


def test_an_operand_that_all_tasks_share_is_packed_once_in_a_phase_of_its_own(measurer):
    instance = instance_of(matmul(200, 75, 45))
    kernel = LoadedKernel(launch.KernelBuffers("CPU", instance))
    programs = (measurer.program(instance, Candidate.of(TILES.with_numbers(share=share))) for share in (0, 1))
    assert [len(tasks_of(kernel, each)) for each in programs] == [1, 2]


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"(loops1\(job->.*, first, )end", r"\1end - (end - first == 1 && first == 3)", "differs from that on one"),
        (r"(loops1\(job->.*, )first, end", r"\1first - (first > 0), end", "write the same output"),
        (
            r"(?s)(phase1\(const void\* given.*?)own = \S+ 64\);",
            r"\1own = job->shared + SHARED;",
            "threads|same scratch",
        ),
    ],
    ids=["a task is dropped", "two tasks overlap", "scratch is shared"],
)
def test_the_check_catches_it_when(measurer, pattern, replacement, fault):
    """Each is right on one thread."""
    instance = instance_of(matmul(200, 75, 45))
    program = measurer.program(instance, Candidate.of(TILES.with_numbers(share=1)))
    shared = re.search(r"scratch \+ (\d+)\);", program.source)[1]
    broken = broken_kernels.edited(program, pattern, replacement.replace("SHARED", shared))
    kernel, check = LoadedKernel(launch.KernelBuffers("CPU", instance)), measurer.check(instance, 1e-4)
    with task_check.on_threads(1):
        assert np.array_equal(kernel.run(broken, SIGNED)[0], kernel.run(program, SIGNED)[0])
    assert broken_kernels.passes(check, program) and broken_kernels.escapes(check, {fault: broken}) == []
    assert re.search(fault, task_check.why_wrong(kernel, broken, 1))


def test_tasks_are_right_in_neon_code_with_no_pool(measurer, tmp_path):
    instance, renderer = instance_of(tensor := matmul(67, 75, 45)), emulated_arm.renderer("neoverse-n1")
    recipe = first_try(tensor, renderer)
    program = build_and_compile(codec.decode(instance.kernel, "CPU"), Candidate.of(recipe), renderer)
    kernel = LoadedKernel(launch.KernelBuffers("CPU", instance))
    theirs = kernel.run(measurer.program(instance, BARE), SIGNED)[0]
    assert recipe.has_tasks
    assert kernel.error(emulated_arm.outputs(program, kernel, SIGNED, tmp_path), theirs, SIGNED) < 0.5


def test_the_compile_pool_stands_still_during_a_race(measurer, monkeypatch):
    instance, time_it, seen = instance_of(matmul(67, 75, 45)), measurer.sandbox.times, []
    measurer.program(instance, Candidate.of(TILES))

    def states():
        stats = (Path(f"/proc/{child._process.pid}/stat").read_text() for child in measurer.pool._children)
        return {stat.rpartition(")")[2].split()[0] for stat in stats}

    def watched(*arguments):
        seen.append(eventually(lambda: states() == {"T"}, timeout=5))
        return time_it(*arguments)

    monkeypatch.setattr(measurer.sandbox, "times", watched)
    measurer.rematch(instance, Candidate.of(TILES), BARE, 1e-4)
    assert seen and eventually(lambda: "T" not in states())


def test_a_kernel_that_the_last_release_finished_is_searched_again_with_tasks(warm_cli, store):
    warm_cli("tune", *DUMMY, "--opts-only", "--budget", "0.01s")
    [record] = store.all_records()
    store.redis.hset(keys.settled(record.pair), "guided-recipes", 1000)
    assert not any(trial.recipe for trial in all_trials(store))
    warm_cli("tune", *DUMMY, "--budget", "1s")
    assert any(trial.recipe and trial.recipe.has_tasks for trial in all_trials(store))
    [record] = store.all_records()
    assert record.threads == (usable_cores() if record.best.recipe and record.best.recipe.has_tasks else 1)
