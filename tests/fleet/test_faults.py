"""Faults, with real processes. In each the submission finishes, and no stored trial or record is lost."""

import asyncio
import json
import signal
import socket
import time
import zlib

import msgpack
import pytest
from tinygrad import Tensor

from autotune import Producer, keys
from autotune.fleet import jobs, presence, status
from autotune.fleet.submissions import Submissions
from autotune.producer import enqueue
from autotune.types import Outcome, Search, Terms
from tests.support import (
    all_trials,
    eventually,
    fake_compiler,
    free_port,
    matmul,
    processes_of,
    scrape,
    workload_of,
)


def submit(store, *tensors, budget_s=6.0):
    return enqueue(store, workload_of(*tensors or [matmul(64, 256, 256)]), None, Terms(Search(), budget_s))


def state(store, submission):
    return status.report(store, Submissions(store), submission).state


def leased(store):
    return store.redis.keys(f"{keys.PREFIX}lease:*")


def mid_search(store, cli, *flags):
    submission, worker = submit(store), cli.start("worker", *flags)
    eventually(lambda: len(all_trials(store)) > 2 and leased(store))
    return submission, worker


def assert_it_finishes_with_nothing_lost(store, submission, trials, records=()):
    eventually(lambda: state(store, submission) == "done", 90)
    after = all_trials(store)
    assert after[: len(trials)] == trials
    assert len(trials) < len(after) == len({trial.opts for trial in after})
    assert all(trial.outcome is Outcome.TIMED for trial in after)
    [record] = store.all_records()
    assert all(record == old or record.created > old.created for old in records)


def test_a_killed_worker_takes_its_children_along_and_another_resumes_within_45_s(store, cli, home):
    submission, worker = mid_search(store, cli)
    worker.kill()
    worker.wait()
    killed = time.monotonic()
    eventually(lambda: set(processes_of(home)) <= {store.redis.info()["process_id"]})
    trials, records = all_trials(store), list(store.all_records())
    cli.start("worker", "--burst")
    eventually(lambda: len(all_trials(store)) > len(trials), 45 - (time.monotonic() - killed))
    assert_it_finishes_with_nothing_lost(store, submission, trials, records)


def test_redis_is_restarted_in_mid_search(server, store, cli):
    submission, worker = mid_search(store, cli)
    trials, records = all_trials(store), list(store.all_records())
    server.stop()
    time.sleep(1)
    server.start()
    assert_it_finishes_with_nothing_lost(store, submission, trials, records)
    assert worker.poll() is None


def test_redis_is_paused_for_20_s_in_mid_search(server, store, cli):
    submission, worker = mid_search(store, cli)
    trials, records = all_trials(store), list(store.all_records())
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(20)
    server.process.send_signal(signal.SIGCONT)
    assert_it_finishes_with_nothing_lost(store, submission, trials, records)
    assert worker.poll() is None


def test_a_worker_frozen_past_its_lease_overwrites_nothing(store, cli):
    submission, frozen = mid_search(store, cli)
    frozen.send_signal(signal.SIGSTOP)
    trials = all_trials(store)
    cli("worker", "--burst")
    assert_it_finishes_with_nothing_lost(store, submission, trials)

    def stored():
        return all_trials(store), [(each, store.progress([each.pair])) for each in store.all_records()]

    before = stored()
    frozen.send_signal(signal.SIGCONT)
    assert any("lost the lease" in line for line in frozen.stderr)
    frozen.terminate()
    assert frozen.wait(10) == 0
    assert stored() == before


def test_on_sigterm_a_worker_leaves_within_10_s_and_hands_its_work_back(store, cli):
    submission, worker = mid_search(store, cli)
    worker.terminate()
    assert worker.wait(10) == 0
    assert not leased(store) and not presence.workers(store) and not store.redis.keys(f"{keys.PREFIX}starts:*")
    trials, records = all_trials(store), list(store.all_records())
    cli("worker", "--burst")
    assert_it_finishes_with_nothing_lost(store, submission, trials, records)


def test_sigterm_ends_a_worker_even_while_redis_hangs(server, store, cli):
    _, worker = mid_search(store, cli)
    server.process.send_signal(signal.SIGSTOP)
    worker.terminate()
    assert worker.wait(10) == 0
    assert "Traceback" not in worker.stderr.read()


def test_a_job_cannot_run_anything_else_or_stop_the_worker(store, cli, lab, tmp_path):
    queue, proof = jobs.queue(store.redis, lab.device.target), tmp_path / "ran"
    (tmp_path / "trap.py").write_text(f"open({str(proof)!r}, 'w')\ndef spring(*_): pass")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hook = {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/", "method": "GET", "headers": None, "timeout": 1}
        traps = {
            "data": zlib.compress(msgpack.packb(["trap.spring", None, [b""], {}])),
            "origin": queue.name,
            "webhooks": json.dumps([hook | {"job_status": ending} for ending in ("failed", "finished")]),
            **{f"{ending}_callback_name": "trap.spring" for ending in ("failure", "success", "stopped")},
        }
        hashes = {
            "traps": traps,
            "junk": traps | {"data": b"junk"},
            "bad-fields": {"data": b"junk", "created_at": "never", "status": "?", "timeout": "x"},
            "no-data": {"origin": "x"},
        }
        for name, fields in (hashes | {"abandoned": traps}).items():
            store.redis.hset(f"rq:job:{name}", mapping=fields)
        store.redis.set("rq:job:not-a-hash", "x")
        store.redis.rpush(queue.key, *hashes, "not-a-hash", "absent", b"\xff:")
        store.redis.zadd(queue.started_job_registry.key, {"abandoned:execution": 1})  # RQ's clean-up fails it

        submission = submit(store, budget_s=1.0)
        log = cli("worker", "--burst", env={"PYTHONPATH": str(tmp_path)}).stderr
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "names another function" in log
    assert not proof.exists()
    assert state(store, submission) == "done"


def test_twenty_producers_of_one_model_have_it_tuned_once(store, cli):
    async def produce():
        async with Producer() as producer:
            return await (await producer.submit(matmul(64, 256, 256), budget="4s")).wait()

    async def all_at_once():
        return await asyncio.gather(*(produce() for _ in range(20)))

    port = free_port()
    cli.start("worker", "--metrics-port", port)
    eventually(lambda: presence.workers(store))
    assert {report.state for report in asyncio.run(all_at_once())} == {"done"}
    series, trials = scrape(port), all_trials(store)
    assert len(list(store.all_records())) == 1
    assert series['autotune_trials_total{outcome="timed"}'] + 1 == len(trials) == len({t.opts for t in trials})
    assert series["autotune_busy_seconds_total"] < 20 * 4 / 3


def test_a_kernel_that_always_kills_the_sandbox_fails_alone(store, cli, tmp_path):
    (tmp_path / "flag").write_text("_7777")
    submission = submit(store, matmul(), Tensor.empty(7777).exp(), budget_s=1.0)
    cli("worker", "--burst", env=fake_compiler(tmp_path, "breaking_cc.py", tmp_path / "flag"))
    assert "7777: its default failed: Segmentation fault" in cli("status", submission).stdout
    assert state(store, submission) == "done"
    assert [record.label for record in store.all_records()] == ["matmul"]


def test_a_sick_device_leaves_the_queue_marks_nothing_bad_and_rejoins(store, cli, tmp_path):
    port, flag = free_port(), tmp_path / "flag"
    submission = submit(store, budget_s=8.0)
    worker = cli.start("worker", "--metrics-port", port, env=fake_compiler(tmp_path, "breaking_cc.py", flag))
    eventually(lambda: len(all_trials(store)) > 2)
    flag.write_text("")
    eventually(lambda: [each for each in presence.workers(store) if each.sick])
    assert (scrape(port)["autotune_device_sick"], state(store, submission)) == (1, "waiting")
    trials = all_trials(store)

    flag.unlink()
    assert_it_finishes_with_nothing_lost(store, submission, trials)
    assert scrape(port)["autotune_device_sick"] == 0
    worker.terminate()
    assert "left the queue: device CPU is sick" in worker.communicate(timeout=10)[1]


def test_a_sick_device_ends_a_burst_with_its_reason_and_fails_no_kernel(store, cli, tmp_path):
    (tmp_path / "flag").write_text("")
    submission = submit(store)
    result = cli("worker", "--burst", env=fake_compiler(tmp_path, "breaking_cc.py", tmp_path / "flag"), code=1)
    assert "autotune: device CPU is sick" in result.stderr
    assert (state(store, submission), store.redis.keys(f"{keys.PREFIX}progress:*")) == ("waiting", [])


@pytest.mark.parametrize("command", [("submit", "--model", "dummy"), ("worker",)])
def test_a_full_redis_gets_a_clear_error(store, cli, command):
    store.redis.config_set("maxmemory", 1)
    assert "is full; raise its maxmemory" in cli(*command, code=1).stderr


def test_a_redis_that_cannot_write_to_its_disk_gets_a_clear_error(store, cli, tmp_path):
    (tmp_path / "server" / "dump.rdb").mkdir()  # so that a snapshot fails, as on a full disk
    store.redis.bgsave()
    eventually(lambda: store.redis.info()["rdb_last_bgsave_status"] == "err")
    assert "cannot write to its disk" in cli("submit", "--model", "dummy", code=1).stderr
