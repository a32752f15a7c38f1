"""On a CPU, a kernel with no record runs on a recipe that a rule chose."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
from tinygrad import Tensor
from tinygrad.runtime.support.compiler_cpu import ClangCompiler

import autotune
from autotune.compiler.codegen import guess
from autotune.model.candidate import DEFAULT
from autotune.model.record import Verdict
from tests.support import matmul, program
from tests.travelling import PLAIN, export, tuned

INNER, COLUMNS = 200, 168


@pytest.fixture(autouse=True)
def disabled():
    yield
    autotune.disable()


def state_of_a_product(rows, device="CPU"):
    """Each test has its own number of rows, so that it gets no program from another test."""
    x, weight = (np.random.default_rng(0).integers(-3, 4, (n, INNER)).astype("f4") for n in (rows, COLUMNS))
    assert np.array_equal((Tensor(x, device) @ Tensor(weight, device).T).numpy(), x @ weight.T)
    [kernel] = [each for each in autotune.stats()["kernels"] if each["shape"].startswith(f"{rows}x")]
    return kernel["state"]


def test_with_no_redis_and_no_tuning_a_large_kernel_is_instant_and_a_small_one_is_left_alone(cli, home):
    result = cli.run(*program("first_run.py", 131), flags=["--require", "50%"], code=3)
    assert json.loads(result.stdout)["ran"] == ["E", "tiles"]
    assert [result.stats[name] for name in ("instant", "misses", "hits", "covered", "errors")] == [1, 2, 0, 0, 0]
    assert "ran 1 on instant kernels" in result.stderr
    assert set(os.listdir(home)) == {"programs", "ready"}  # no server was started


def test_exact_turns_it_off_and_a_miss_is_submitted_either_way(store):
    for rows, is_exact, state in ((133, True, "missed"), (134, False, "instant")):
        autotune.enable(submit_misses=True, exact=is_exact)
        assert state_of_a_product(rows) == state
        autotune.disable()
    assert len(store.redis.keys("autotune:1:asked:*")) == 2


@pytest.mark.parametrize(
    ("rows", "verdict", "is_guessed"), [(135, Verdict.DEFAULT, False), (136, Verdict.UNSEARCHED, True)]
)
def test_only_a_search_keeps_a_kernel_on_the_default(measurer, tmp_path, monkeypatch, rows, verdict, is_guessed):
    kernel, record = tuned(measurer, matmul(rows, INNER, COLUMNS), DEFAULT)
    guessed, rule = [], guess.guess
    monkeypatch.setattr(guess, "guess", lambda *args: guessed.append(rule(*args)) or guessed[-1])
    autotune.enable(store=export(tmp_path / "file", (kernel, replace(record, verdict=verdict))))
    assert (state_of_a_product(rows), any(guessed)) == (verdict, is_guessed)


def test_a_guess_that_is_wrong_on_this_machine_leaves_the_default(server, monkeypatch, caplog):
    compile_ = ClangCompiler.compile

    def crashing(self, source):
        return compile_(self, source.replace("{\n", "{ __builtin_trap();\n") if "tiles_137" in source else source)

    monkeypatch.setattr(ClangCompiler, "compile", crashing)
    autotune.enable()
    assert state_of_a_product(137) == "missed"
    assert "an instant kernel's recipe is wrong on this machine (it crashes" in caplog.text


@pytest.mark.parametrize(("height", "width", "stride"), [(6, 6, 1), (14, 14, 2), (5, 23, 1)])
def test_a_small_padded_pooling_keeps_the_nans_that_the_default_keeps(server, height, width, stride):
    x = (rng := np.random.default_rng(0)).standard_normal((4, 600, height, width)).astype("f4")
    x[rng.random(x.shape) < 0.05] = np.nan
    stock = Tensor(x).max_pool2d(3, stride, padding=1).numpy()
    autotune.enable()
    np.testing.assert_array_equal(Tensor(x).max_pool2d(3, stride, padding=1).numpy(), stock)
    assert autotune.stats()["instant"] == 1


def test_a_rule_that_fails_leaves_the_default(server, monkeypatch):
    monkeypatch.setattr(guess, "guess", lambda *_: 1 / 0)
    autotune.enable()
    assert state_of_a_product(138) == "missed"


def test_on_a_gpu_nothing_is_guessed_and_the_summary_says_when_nearby_would_help(measurer_of, cli, tmp_path):
    path = export(tmp_path / "file", tuned(measurer_of("CL"), matmul(128, INNER, COLUMNS).relu(), PLAIN))
    result = cli.run(*program("first_run.py", 132), flags=["--store", path], env={"DEV": "CL"})
    assert (json.loads(result.stdout)["ran"], result.stats["instant"]) == (["E", "r"], 0)
    assert "--nearby would refit 1 from other sizes" in result.stderr
