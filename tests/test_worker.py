"""Real workers, on a real Redis."""

import json
import sys
from dataclasses import replace

from tinygrad import Tensor

from autotune import worker
from autotune.db import keys
from autotune.model.kernel import Kernel
from autotune.model.submission import Search, Terms
from autotune.model.trial import Outcome
from autotune.model.workload import Entry
from autotune.producer import enqueue
from tests.records import StoredSum
from tests.support import (
    DUMMY,
    PROGRAMS,
    all_trials,
    eventually,
    fake_compiler,
    free_port,
    matmul,
    scrape,
    use_up_budgets,
    workload_of,
)


def test_a_hang_a_segfault_and_a_wrong_kernel_are_never_stored_and_the_search_goes_on(store, cli, tmp_path):
    def outcomes():
        return [trial.outcome for trial in all_trials(store)]

    tuning = cli.start(
        "tune", *DUMMY, "--budget", "10m", "--json", env=fake_compiler(tmp_path, "faulty_cc.py", tmp_path)
    )
    eventually(lambda: len(set(found := outcomes())) == 4 and found[-1] is Outcome.TIMED, 120)
    use_up_budgets(store)
    report = json.loads(tuning.communicate(timeout=60)[0])

    trials = all_trials(store)
    bad = [trial for trial in trials if trial.outcome is not Outcome.TIMED]
    assert {trial.outcome for trial in bad} == {Outcome.TIMED_OUT, Outcome.CRASHED, Outcome.WRONG}
    assert sum(map(bool, json.loads((tmp_path / "fates.json").read_text()).values())) == len(bad) == 3
    assert any(trial.outcome is Outcome.TIMED for trial in trials[trials.index(bad[-1]) :])
    [record] = store.all_records()
    assert record.opts not in [trial.opts for trial in bad]
    assert report["state"] == "done"


def test_bad_kernels_are_skipped_with_their_reasons_and_the_rest_go_on(store, warm_cli):
    workload, malformed = workload_of(matmul(), Tensor.empty(1 << 20, 1 << 20) + 1), Kernel(b"\x92\x01\xc0")
    entries = (*workload.entries, Entry(malformed.key, 1, "malformed", ""), Entry("0" * 64, 1, "missing", ""))
    workload = replace(workload, entries=entries, kernels=(*workload.kernels, malformed))
    submission = enqueue(store, workload, None, Terms(Search(), 0.1))
    warm_cli("worker", "--burst")

    report = warm_cli.json("report", submission)
    reasons = {kernel["label"]: kernel["reason"].partition(":")[0] for kernel in report["targets"][0]["kernels"]}
    refused = "refused by the decoder"
    too_large = "too large for the device's memory"
    assert reasons == {"matmul": "", "elementwise": too_large, "malformed": refused, "missing": refused}
    assert too_large in warm_cli("status", submission).stdout
    assert len(list(store.all_records())) == 1


def test_with_no_device_every_target_tunes_it_and_programs_on_each_hit(server, warm_cli):
    program = [sys.executable, PROGRAMS / "layer.py"]
    submission = warm_cli("submit", "--budget", "0.1s", "--", *program).stdout.strip()
    assert "waiting for a worker" in warm_cli("status", submission).stdout
    for device in ("CPU", "CL"):
        warm_cli("worker", "--device", device, "--burst")
        assert warm_cli.run(*program, env={"DEV": device}).stats["hits"] == 2
    targets = warm_cli.json("report", submission)["targets"]
    assert sorted(target["target"].split()[0] for target in targets if target["trials"]) == ["CL", "CPU"]


def test_a_worker_leaves_other_devices_submissions_waiting(server, warm_cli):
    submission = warm_cli("submit", *DUMMY, "--device", "AMD").stdout.strip()
    warm_cli("worker", "--device", "CPU", "--burst")
    assert "autotune worker --device AMD" in warm_cli.json("status", submission)["detail"]


def test_metrics_progress_and_cancel_on_a_running_worker(store, cli):
    port = free_port()
    serving = cli.start("worker", "--metrics-port", port)
    waiting = cli.start("submit", *DUMMY, "--budget", "10m", "--wait")
    submission = waiting.stdout.readline().strip()
    eventually(lambda: len(all_trials(store)) > 3)
    series = scrape(port)
    assert all(name.startswith("autotune_") for name in series)
    assert float(series['autotune_trials_total{outcome="timed"}']) >= 3

    cli("cancel", submission)
    out, err = waiting.communicate(timeout=60)
    assert (waiting.returncode, "cancelled" in out, "x so far" in err) == (1, True, True)
    eventually(lambda: not store.redis.keys(f"{keys.PREFIX}lease:*"))
    assert serving.poll() is None
    serving.terminate()
    assert serving.wait(60) == 0


def test_an_idle_worker_lets_go_of_its_device_and_opens_it_again_for_the_next_slice(store, measurer, monkeypatch):
    kernel = StoredSum(store, measurer)
    monkeypatch.setattr(worker, "IDLE_S", 0.0)
    worker.Worker(store, measurer).serve(burst=True)
    monkeypatch.setattr(worker, "IDLE_S", 60.0)
    assert measurer.sandbox._child is None
    assert kernel.tune().state == "done" and kernel.record.default_s > 0
    assert measurer.sandbox._child is not None
