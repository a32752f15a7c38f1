"""A tuned kernel may assume no more than the default does: of threads, forks, stacks, alignment, NaNs or compilers."""

import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from tinygrad import Tensor

from autotune.compiler.device.devices import DeviceName
from autotune.db import exports
from autotune.model.candidate import BARE, Candidate, Opt, Recipe
from autotune.model.record import Verdict
from autotune.tune.measure.sandbox import Sandbox
from tests.support import SAMPLES, free_port, instance_of, program, record_of

RELEASED = SAMPLES / "recipes-1"  # written by fc641bc, with a recipe for each kernel of habits.py
VECTOR_LOADS = Opt("UNROLL", 0, 8), Opt("UNROLL", 0, 4)


def matvec():
    return Tensor.empty(251, 512) @ Tensor.empty(512)


def pooling():
    return Tensor.empty(6, 1, 23, 23).max_pool2d(3, stride=1, padding=1)


@pytest.fixture
def released(tmp_path, measurer):
    """That export, for this machine."""
    export, target = exports.read(RELEASED / "export"), measurer.device.target
    items = tuple(replace(item, record=replace(item.record, target=target)) for item in export.items)
    exports.write(tmp_path / "released", replace(export, items=items))
    return tmp_path / "released"


def with_opts(path, tensor, opts, target):
    kernel = instance_of(tensor).kernel
    record = record_of(kernel.key, target, Verdict.TUNED, opts, 2.0, 1.0)
    exports.write(path, exports.Export((exports.Item(record),), (kernel,), {}))
    return path


def habit(cli, store, *args, **options):
    result = cli.run(*program("habits.py", *args), flags=["--store", store] if store else [], **options)
    result.ran = json.loads(result.stdout)
    return result


@pytest.mark.parametrize("name", ["threads", "eager_threads", "forks", "eager_forks", "small_stacks"])
def test_a_released_rewrite_of_vector_kernels_is_right_in(cli, released, name):
    result = habit(cli, released, name)
    assert (result.ran, result.stats["errors"]) == (["rows", "tiles"], 0)


def test_released_recipes_also_serve_from_redis_and_the_local_copy(warm_cli, released, server):
    warm_cli("store", "import", released)
    assert habit(warm_cli, None, "views").ran == ["rows"]
    away = {"AUTOTUNE_REDIS_URL": f"redis://127.0.0.1:{free_port()}"}
    assert habit(warm_cli, None, "views", env=away).ran == ["rows"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the sample holds machine code")
def test_a_jit_that_was_saved_with_released_recipes_still_runs(cli, released):
    assert habit(cli, released, "saved_jit", RELEASED / "jit-x86_64.pickle").ran == ["rows", "tiles"]


def test_on_a_cpu_opts_keep_running_on_views_at_any_offset(cli, tmp_path, measurer):
    result = habit(cli, with_opts(tmp_path / "opts", matvec(), VECTOR_LOADS, measurer.device.target), "views")
    assert (result.ran, result.stats["misses"]) == (["r UNROLL UNROLL"], 0)


def test_elsewhere_a_misaligned_view_gets_the_default(cli, tmp_path):
    """tinygrad's LLVM code needs aligned vectors, as a card's does. Unoptimised, its default does not."""
    env = {"DEV": "CPU:LLVM", "LLVMOPT": "0", "NOOPT": "1"}
    sandbox = Sandbox(DeviceName.parse("CPU:LLVM"), env)
    target = sandbox.open().target.with_flags((("NOOPT", 1),))
    sandbox.close()
    [default] = json.loads(subprocess.check_output(program("habits.py", "views"), env=os.environ | env))
    result = habit(cli, with_opts(tmp_path / "opts", matvec(), VECTOR_LOADS, target), "views", env=env)
    assert set(result.ran) == {default, "r UNROLL UNROLL"} and len(result.ran) == 2


def test_a_window_of_nans_gives_what_stock_tinygrad_gives(cli, released, tmp_path, measurer):
    subprocess.run(program("habits.py", "nans", tmp_path / "stock.npy"), check=True, capture_output=True)
    stock = np.load(tmp_path / "stock.npy")
    assert np.isnan(stock[0]).sum() == 22 * 22
    looping = with_opts(tmp_path / "opts", pooling(), (Opt("UPCAST", 0, 2),), measurer.device.target)
    for store, kind in ((released, "columns"), (looping, "r UPCAST")):
        assert habit(cli, store, "nans", tmp_path / "ours.npy").ran == [kind]
        np.testing.assert_array_equal(np.load(tmp_path / "ours.npy"), stock)


@pytest.mark.parametrize(
    "candidate",
    [BARE, Candidate.of(Recipe.of("rows")), Candidate.of(Recipe.of("split", (BARE, BARE)))],
    ids=str,
)
def test_a_maximum_of_sums_keeps_its_nans_too(measurer, candidate):
    instance = instance_of((Tensor.empty(37, 3, 2) * Tensor.empty(2)).sum(2).max(1))
    wrong = measurer.check(instance, 1e-4).why_wrong(measurer.program(instance, candidate))
    assert not wrong or "may compare" in wrong  # which is looked at after the NaNs


def test_the_check_sees_lost_nans(measurer):
    from tests.broken_kernels import edited

    instance = instance_of(pooling())
    careless = edited(measurer.program(instance, BARE), r"\((val\d+)!=\1\)", "0")
    assert "loses NaNs" in measurer.check(instance, 1e-4).why_wrong(careless)


def test_with_a_warm_compile_cache_it_runs_tuned_and_needs_no_clang(cli, released, tmp_path):
    env = {"CACHEDB": str(tmp_path / "cache.db"), "CC": str(tmp_path / "clang")}
    os.symlink(shutil.which("clang"), env["CC"])
    habit(cli, released, "views", env=env)
    os.unlink(env["CC"])
    result = habit(cli, released, "views", env=env)
    assert (result.ran, result.stats["errors"], result.stats["covered"]) == (["rows"], 0, 1)


def test_with_only_stock_kernels_in_that_cache_it_runs_those(cli, released, tmp_path):
    env = {"CACHEDB": str(tmp_path / "cache.db")}
    stock = subprocess.check_output([sys.executable, *program("habits.py", "views")[1:]], env=os.environ | env)
    assert habit(cli, released, "views", env=env | {"CC": str(tmp_path / "absent")}).ran == json.loads(stock)
