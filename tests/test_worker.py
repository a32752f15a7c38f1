"""Workers as real processes, on a real Redis."""

import json
import signal
import sys
import urllib.request
from dataclasses import replace

import msgpack
from tinygrad import Tensor

from autotune import keys
from autotune.fleet import jobs
from autotune.producer import enqueue
from autotune.types import Entry, Kernel, Outcome, Pair, Search, Terms
from tests.support import PROGRAMS, eventually, free_port, matmul, processes_of, workload_of

DUMMY = ("--model", "dummy")


def trials_in(store):
    return [trial for pair in store.recently_searched("CPU", 99) for trial in store.trials(pair)]


def trial_count(store):
    return sum(map(store.redis.llen, store.redis.keys(f"{keys.PREFIX}trials:*")))


def test_a_hang_a_segfault_and_a_wrong_kernel_are_never_stored_and_the_search_goes_on(store, cli, tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(f'#!/bin/sh\nexec {sys.executable} -S {PROGRAMS / "faulty_cc.py"} {tmp_path} "$@"\n')
    compiler.chmod(0o755)
    report = cli.json("tune", *DUMMY, "--budget", "15s", env={"CC": str(compiler)})

    trials = trials_in(store)
    bad = [trial for trial in trials if trial.outcome is not Outcome.TIMED]
    assert {trial.outcome for trial in bad} == {Outcome.TIMED_OUT, Outcome.CRASHED, Outcome.WRONG}
    assert sum(map(bool, json.loads((tmp_path / "fates.json").read_text()).values())) == len(bad) == 3
    assert any(trial.outcome is Outcome.TIMED for trial in trials[trials.index(bad[-1]) :])
    [record] = store.all_records()
    assert record.opts not in [trial.opts for trial in bad]
    assert report["state"] == "done"


def test_bad_kernels_are_skipped_with_their_reasons_and_the_rest_go_on(store, cli):
    workload, malformed = workload_of(matmul(), Tensor.empty(1 << 20, 1 << 20) + 1), Kernel(b"\x92\x01\xc0")
    entries = (*workload.entries, Entry(malformed.key, 1, "malformed", ""), Entry("0" * 64, 1, "missing", ""))
    workload = replace(workload, entries=entries, kernels=(*workload.kernels, malformed))
    submission = enqueue(store, workload, None, Terms(Search(), 1.0))
    cli("worker", "--burst")

    report = cli.json("report", submission)
    reasons = {kernel["label"]: kernel["reason"].partition(":")[0] for kernel in report["targets"][0]["kernels"]}
    refused = "refused by the decoder"
    too_large = "too large for the device's memory"
    assert reasons == {"matmul": "", "elementwise": too_large, "malformed": refused, "missing": refused}
    assert too_large in cli("status", submission).stdout
    assert len(list(store.all_records())) == 1


def test_with_no_device_every_target_tunes_it_and_programs_on_each_hit(server, cli):
    program = [sys.executable, PROGRAMS / "layer.py"]
    submission = cli("submit", "--budget", "4s", "--", *program).stdout.strip()
    assert "waiting for a worker" in cli("status", submission).stdout
    for device in ("CPU", "CL"):
        cli("worker", "--device", device, "--burst")
        assert cli.run(*program, env={"DEV": device}).stats["hits"] == 2
    targets = cli.json("report", submission)["targets"]
    assert sorted(target["target"].split()[0] for target in targets if target["trials"]) == ["CL", "CPU"]


def test_a_worker_leaves_other_devices_submissions_waiting(server, cli):
    submission = cli("submit", *DUMMY, "--device", "AMD").stdout.strip()
    cli("worker", "--device", "CPU", "--burst")
    assert "autotune worker --device AMD" in cli.json("status", submission)["detail"]


def test_metrics_progress_and_cancel_on_a_running_worker(store, cli):
    port = free_port()
    worker = cli.start("worker", "--metrics-port", port)
    waiting = cli.start("submit", *DUMMY, "--budget", "10m", "--wait")
    submission = waiting.stdout.readline().strip()
    eventually(lambda: trial_count(store) > 3)
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
        series = dict(line.rsplit(" ", 1) for line in page.read().decode().splitlines() if line[0] != "#")
    assert all(name.startswith("autotune_") for name in series)
    assert float(series['autotune_trials_total{outcome="timed"}']) >= 3

    cli("cancel", submission)
    out, err = waiting.communicate(timeout=60)
    assert (waiting.returncode, "cancelled" in out, "x so far" in err) == (1, True, True)
    eventually(lambda: not store.redis.keys(f"{keys.PREFIX}lease:*"))
    assert worker.poll() is None
    worker.terminate()
    assert worker.wait(10) == 0


def test_a_killed_worker_takes_its_children_along_and_another_resumes(store, cli, home):
    cli("submit", *DUMMY, "--budget", "12s")
    worker = cli.start("worker")
    eventually(lambda: trial_count(store) > 3)
    worker.send_signal(signal.SIGKILL)
    worker.wait()
    eventually(lambda: set(processes_of(home)) <= {store.redis.info()["process_id"]})
    [name] = store.redis.keys(f"{keys.PREFIX}trials:*")
    pair = Pair(*name.decode().split(":")[-2:])
    before = store.trials(pair)
    store.redis.delete(keys.lease(pair))  # rather than wait for it to run out

    cli("worker", "--burst")
    after = store.trials(pair)
    assert after[: len(before)] == before
    assert len(before) < len(after) == len({trial.opts for trial in after})
    assert cli.json("status")[0]["state"] == "done"


def test_a_job_cannot_run_anything_else_or_stop_the_worker(store, cli, lab, tmp_path):
    queue, proof = jobs.queue(store.redis, lab.device.target), tmp_path / "ran"
    (tmp_path / "trap.py").write_text(f"open({str(proof)!r}, 'w')\ndef spring(*_): pass")
    hashes = {
        "other-function": {"data": msgpack.packb(["trap.spring", None, [b""], {}])},
        "callback": {"data": b"junk", "failure_callback_name": "trap.spring", "success_callback_name": "trap.spring"},
        "bad-fields": {"data": b"junk", "created_at": "never", "status": "?", "timeout": "x"},
        "no-data": {"origin": "x"},
    }
    for name, fields in hashes.items():
        store.redis.hset(f"rq:job:{name}", mapping=fields)
    store.redis.set("rq:job:not-a-hash", "x")
    store.redis.rpush(queue.key, *hashes, "not-a-hash", "absent", b"\xff:")

    cli("submit", *DUMMY, "--budget", "1s")
    log = cli("worker", "--burst", env={"PYTHONPATH": str(tmp_path)}).stderr
    assert "names another function" in log
    assert not proof.exists()
    assert cli.json("status")[0]["state"] == "done"
