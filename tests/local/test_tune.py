"""The main job on one machine, with the embedded Redis."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from autotune.db.connection import Connection
from autotune.model.record import Verdict
from autotune.store import Store
from tests.records import OPTS
from tests.support import all_trials, changed, eventually, processes_of, program, use_up_budgets

ROOT = Path(__file__).parents[2]
DUMMY = ("--model", "dummy")


@pytest.mark.usefixtures("candidates_win")
def test_bert_is_tuned_and_then_runs_on_its_records_with_the_same_output(cli, warm_cli, home, tmp_path):
    size = ("--seq-len", "16")
    tuning = cli.start("tune", "--model", "bert", *size, "--budget", "10m")
    with Connection() as connection:
        eventually(lambda: list(Store(connection.redis).all_records()), 180)
        use_up_budgets(Store(connection.redis))
    table = tuning.communicate(timeout=120)[0]
    assert tuning.returncode == 0
    assert all(
        word in table for word in ("label", "shape", "calls", "default", "tuned", "GFLOPS", "winner", "speed-up")
    )
    assert not processes_of(home)
    assert any(record["verdict"] == "tuned" for record in warm_cli.json("store ls"))

    model = [sys.executable, ROOT / "examples" / "run_model.py", "bert", *size, "--steps", "1", "--save"]
    subprocess.run([*model, tmp_path / "plain.npy"], check=True, capture_output=True)
    stats = cli.run(*model, tmp_path / "tuned.npy").stats
    assert (stats["hits"], stats["misses"]) == (len(warm_cli.json("store ls")), 0)
    np.testing.assert_allclose(np.load(tmp_path / "tuned.npy"), np.load(tmp_path / "plain.npy"), atol=1e-4)
    assert not processes_of(home)


def test_a_tuned_workload_is_searched_again_only_for_more_budget_another_strategy_or_force(warm_cli, candidates_win):
    def searches(*flags):
        return warm_cli.json("tune", *DUMMY, *flags)["trials"] > 0

    first = warm_cli.json("tune", *DUMMY, "--budget", "0.2s")
    assert first["trials"] > 0
    assert not searches("--budget", "0.2s")
    assert not searches("--budget", "0.1s")
    assert searches("--budget", first["targets"][0]["spent_s"] + 0.1)  # a round of trials may have run past its budget
    assert searches("--budget", "0.2s", "--strategy", "beam")
    assert not searches("--budget", "0.2s", "--strategy", "beam")
    with Connection() as connection:
        [record] = (store := Store(connection.redis)).all_records()
        planted = changed(
            record, recipe=None, opts_s=0.0, verdict=Verdict.TUNED, opts=OPTS, tuned_s=record.default_s / 2
        )
        assert store.replace_record(planted, store.records([record.pair])[0][1])
    assert searches("--budget", "0.2s", "--force")
    [after] = warm_cli.json("store ls")
    assert {"kernel", "target", "opts", "default_s", "tuned_s"} <= set(after)
    assert after["verdict"] == "tuned"  # --force drops the trials, and keeps a record until it is beaten


def test_ctrl_c_keeps_what_was_found_and_the_next_run_resumes(cli, warm_cli, home):
    tuning = cli.start("tune", *DUMMY, "--budget", "10m", "--json")
    with Connection() as connection:
        eventually(lambda: len(all_trials(Store(connection.redis))) > 4)
    assert sum(report["trials"] for report in cli.json("status")) > 3  # from "another terminal"
    os.killpg(tuning.pid, signal.SIGINT)
    out, err = tuning.communicate(timeout=60)
    stopped = json.loads(out)
    assert (tuning.returncode, stopped["state"], "Traceback" in err) == (130, "cancelled", False)
    assert not processes_of(home)

    resumed = warm_cli.json("tune", *DUMMY, "--budget", "0.1s")
    assert resumed["targets"][0]["kernels"][0]["trials"] == stopped["trials"] + resumed["trials"] > stopped["trials"]


def tuned_kernel(cli, *workload):
    """The least budget buys one candidate. Returns the report's one kernel."""
    [kernel] = cli.json("tune", "--budget", "0.01s", *workload)["targets"][0]["kernels"]
    assert kernel["state"] == "tuned"
    return kernel


@pytest.mark.usefixtures("candidates_win")
def test_a_symbolic_jitted_program_is_tuned_and_stays_right_at_every_size(warm_cli):
    kernel = tuned_kernel(warm_cli, "--", *program("growing.py"))
    assert (kernel["calls"], kernel["shape"]) == (7, "128x128 / <=96")
    result = warm_cli.run(*program("growing.py"))
    assert (result.stdout, result.stats["tuned"], result.stats["errors"]) == ("right\n", 1, 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.usefixtures("candidates_win")
def test_other_dtypes_are_tuned_and_give_the_same_output(warm_cli, dtype, tmp_path):
    size = ("--dtype", dtype, "--batch-size", "8")
    assert tuned_kernel(warm_cli, *DUMMY, *size)["shape"] == "8x256 / 256"
    model = [sys.executable, ROOT / "examples" / "run_model.py", "dummy", *size, "--save"]
    subprocess.run([*model, tmp_path / "plain.npy"], check=True, capture_output=True)
    stats = warm_cli.run(*model, tmp_path / "tuned.npy").stats
    assert (stats["tuned"], stats["errors"]) == (1, 0)
    plain, tuned = (np.load(tmp_path / name) for name in ("plain.npy", "tuned.npy"))
    np.testing.assert_allclose(tuned, plain, rtol=0.02, atol=0.02 * plain.std())
