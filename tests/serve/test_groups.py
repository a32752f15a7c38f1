"""A group is served, tuned and replayed as a kernel is, and its members serve wherever it does not."""

import sys
from pathlib import Path

import numpy as np
import pytest
from tinygrad import Tensor

import autotune
from autotune.compiler.codegen import guess
from autotune.compiler.kernel import grouping
from autotune.fleet.submissions import Submissions
from autotune.model.record import CHECK_VERSION, Verdict
from autotune.model.submission import Search, Terms
from tests.support import Serving, instance_of, program, record_of, workload_of
from tests.travelling import tuned


@pytest.fixture(autouse=True)
def disabled():
    yield
    autotune.disable()


def states(stats):
    """Of the kernels that have run."""
    return {each["label"]: each["state"] for each in stats["kernels"] if each["calls"]}


def unrealized(tokens, is_causal=False):
    return Tensor.scaled_dot_product_attention(*(Tensor.empty(2, tokens, 32) for _ in range(3)), is_causal=is_causal)


def run(tokens):
    """Each test has its own number of tokens, so that it gets no program from another test."""
    query, key, value = arrays = np.random.default_rng(0).standard_normal((3, 2, tokens, 32), "float32")
    weights = np.exp(query @ key.transpose(0, 2, 1) / np.sqrt(32))
    found = Tensor.scaled_dot_product_attention(*(Tensor(each).realize() for each in arrays)).numpy()
    np.testing.assert_allclose(found, weights / weights.sum(-1, keepdims=True) @ value, atol=1e-5)
    return autotune.stats()


def test_it_is_instant_eagerly_under_a_jit_with_a_symbolic_cache_in_a_thread_and_in_a_fork(cli):
    stats = cli.run(*program("attention.py", "everywhere")).stats
    groups = {each["shape"]: each["state"] for each in stats["kernels"] if each["label"] == "attention"}
    assert groups == {"2x72x32 / 72": "instant", "2x32 / <=2048": "instant"}
    assert "max" not in states(stats) and stats["errors"] == 0


def test_the_records_of_all_of_its_members_come_before_its_instant_kernel(store, measurer):
    for entry in workload_of(unrealized(41)).entries:
        record = record_of(entry.kernel, measurer.device.target, Verdict.DEFAULT, (), 1.0, 1.0, check=CHECK_VERSION)
        assert store.replace_record(record, b"")
    autotune.enable()
    stats = run(41)
    assert set(states(stats).values()) == {"default"} and (stats["misses"], stats["covered"]) == (0, 1)


@pytest.mark.parametrize(("tokens", "module", "name"), [(42, guess, "guess"), (43, grouping, "merged")])
def test_if_anything_raises_its_members_run(server, monkeypatch, no_opts, tokens, module, name):
    monkeypatch.setattr(module, name, lambda *_: 1 / 0)
    autotune.enable()
    assert "max" in (ran := states(run(tokens))) and "attention" not in ran


def test_under_exact_its_members_run_until_a_live_jit_takes_up_its_record(store, measurer):
    command = Path(sys.executable).with_name("autotune"), "run", "--live", "--exact", "--"
    with Serving(*command, *program("attention.py", "serve")) as server:
        assert "max" in (ran := states(server.step())) and "attention" not in ran
        tensor = unrealized(72, is_causal=True)
        assert store.replace_record(tuned(measurer, tensor, measurer.guess(instance_of(tensor)))[1], b"")
        server.until(lambda stats: states(stats).get("attention") == "tuned")


@pytest.mark.parametrize(
    ("device", "search", "is_grouped"),
    [("CPU", Search(), True), ("CUDA", Search(), False), (None, Search(), False), ("CPU", Search("beam"), False)],
)
def test_it_is_submitted_only_where_a_recipe_can_be_found_for_it(store, device, search, is_grouped):
    submission, _ = Submissions(store).add(workload_of(unrealized(44)), device, Terms(search))
    assert ([entry.label for entry in submission.entries] == ["attention"]) == is_grouped


def test_tuning_gives_one_row_whose_record_covers_a_run_and_a_saved_jit(cli, warm_cli, candidates_win, tmp_path):
    warm_cli("tune", "--budget", "1s", "--", *program("attention.py"))
    [record] = warm_cli.json("store ls")
    assert (record["label"], record["kind"]) == ("attention", "attention")
    result = cli.run(*program("attention.py", "save", tmp_path / "jit"), flags=["--require", "100%"])
    assert states(result.stats) == {"attention": "tuned"}
    [row] = warm_cli.json("replay", tmp_path / "jit", "--validate")["kernels"]
    assert (row["kind"], row["valid"]) == ("attention", True)


def test_gradients_stay_right_when_the_forward_pass_ran_first_as_a_group(server, no_opts):
    def gradients():
        arrays = np.random.default_rng(0).standard_normal((3, 2, 45, 32), "float32")
        inputs = [Tensor(each).realize() for each in arrays]
        result = Tensor.scaled_dot_product_attention(*inputs, is_causal=True)
        found = result.square().sum().gradient(*inputs)
        return [result.numpy(), *(each.numpy() for each in found)]

    right = gradients()
    autotune.enable()
    for ours, theirs in zip(gradients(), right):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    assert states(autotune.stats())["attention"] == "instant"
