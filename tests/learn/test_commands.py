import csv
import json

import numpy as np
import pytest
import safetensors.numpy

from autotune.errors import UsageError
from autotune.fleet.slices.history_cache import HistoryCache
from autotune.learn import config
from autotune.tune.search import policy
from autotune.workloads.capture import Command
from autotune.workloads.models import ModelSpec
from tests.support import DUMMY, all_trials, program

SMALL = "layers: [8]\nbatch_size: 16\nminibatch_size: 16\niterations: 9\nreal_trials: 4\nworkloads: [dummy]\n"


def test_train_resume_evaluate_and_deliver_to_a_worker(store, warm_cli, measurer, tmp_path):
    (tmp_path / "small.yaml").write_text(SMALL)
    train, checkpoint = ("policy train", "--config", "small.yaml", "--num-workers", 1), tmp_path / "policy.safetensors"
    assert warm_cli.json(*train, "--iterations", 2)["real_trials"] == 4 == len(all_trials(store)) - 1
    assert "exists; go on from it with --resume" in warm_cli(*train[0].split(), *train[1:], code=2).stderr
    resume = ("--resume", checkpoint, "--from-store", "--train-batch-size", 16, "--minibatch-size", 16)
    warm_cli("policy", "train", *resume, "--iterations", 3, "--real-trials", 0, "--publish")
    with open(tmp_path / "policy.curve.csv") as curve:
        assert [row["episodes"] for row in csv.DictReader(curve)] == ["16", "32", "48"]
    trained = policy.load(checkpoint.read_bytes())
    (histories := HistoryCache(store, measurer.device.target)).refresh()
    served = safetensors.numpy.load(histories.policy)
    np.testing.assert_equal(served, safetensors.numpy.load_file(checkpoint))
    assert (trained.layers, trained.origin.training_set) == ((8,), ("dummy 64 float32", "1 kernels from the store"))

    result = warm_cli("policy", "evaluate", "--checkpoint", checkpoint, *DUMMY, "--depth", 1)
    [row] = json.loads((tmp_path / "results.json").read_text())
    assert "not held out" in result.stderr and " " not in row["schedule_str"] and row["prog"].startswith("matmul")

    layer = (*DUMMY, "--batch-size", 32)
    [row] = warm_cli.json("policy evaluate", "--checkpoint", checkpoint, *layer)
    before = all_trials(store)
    warm_cli("submit", *layer, "--strategy", "rl", "--checkpoint", checkpoint, "--budget", "1s")
    checkpoint.unlink()
    warm_cli("worker", "--burst")
    tried = [" ".join(map(str, trial.opts)) or "default" for trial in all_trials(store) if trial not in before]
    assert row["held_out"] and row["schedule_str"] in tried


def test_the_shipped_policy_gives_verified_opts_for_kernels_that_it_never_saw(cli):
    rows = cli.json("policy evaluate", "--num-workers", 2, "--", *program("layer.py"))
    assert [(row["held_out"], row["failure"]) for row in rows] == [(True, "")] * 2
    assert "UPCAST" in rows[0]["schedule_str"] and rows[0]["speedup"] != 1


def test_on_another_kind_of_target_it_says_so(cli):
    result = cli("tune", *DUMMY, "--device", "CL", "--strategy", "rl", "--budget", "0.1s")
    assert result.stderr.count("the policy was trained on CPU, not CL") == 1


def test_compare_has_rl(warm_cli):
    [_, rl] = warm_cli.json("compare", *DUMMY, "--methods", "heuristic,rl", "--budget", "0.2s")["totals"]
    assert rl["method"] == "rl" and rl["trials"] and rl["seconds"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_as_people_write_it(tmp_path, encoding):
    text = """learning-rate: 1e-3\r\nlayers: 32, 16\r\nseed: 010\r\nworkloads:
      - bert
      - {model: resnet50, batch-size: 2, train: True}
      - program: python "my app.py"
    """
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    assert config.read(tmp_path / "c.yaml") == config.Config(
        {"learning_rate": 0.001, "layers": (32, 16), "seed": 10},
        (ModelSpec("bert"), ModelSpec("resnet50", 2, train=True), Command(("python", "my app.py"))),
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lerning_rate: 1", "unknown key 'lerning_rate'; did you mean learning_rate"),
        ("workloads: [{modle: bert}]", "unknown key 'modle'; did you mean model"),
        ("seed: 1\nseed: 2", "seed is set twice"),
        ("iterations: 2.5", "iterations must be a whole number"),
        ("learning_rate: nan", "learning_rate must be a number"),
        ("layers: []", "1 to 8 widths"),
        ("workloads: [gpt9]", "unknown model 'gpt9'"),
        ("- seed", "lines of `name: value`"),
        ("seed: [", "not valid YAML"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        config.read(tmp_path / "c.yaml")
