"""Faults, with real processes. In each the submission finishes, and no stored trial or record is lost."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgpack
import pytest
import redis
from tinygrad import Tensor

from autotune import AutotuneError, Producer
from autotune.db import keys
from autotune.db.connection import Connection
from autotune.fleet import consumer, jobs, presence, status
from autotune.fleet.submissions import Submissions
from autotune.model.progress import Progress
from autotune.model.submission import Search, Terms
from autotune.model.trial import Outcome
from autotune.producer import enqueue
from autotune.store import Store
from tests.records import StoredSum
from tests.support import (
    DUMMY,
    all_trials,
    eventually,
    fake_compiler,
    free_port,
    importing_from,
    matmul,
    processes_of,
    program,
    scrape,
    use_up_budgets,
    with_constants,
    workload_of,
)


def submit(store, *tensors, budget_s=600.0):
    return enqueue(store, workload_of(*tensors or [matmul(64, 256, 256)]), None, Terms(Search(), budget_s))


def state(store, submission):
    return status.report(store, Submissions(store), submission).state


def leased(store):
    return store.redis.keys(f"{keys.PREFIX}lease:*")


def mid_search(store, cli, *flags, env=None):
    submission, worker = submit(store), cli.start("worker", *flags, env=env)
    eventually(lambda: len(all_trials(store)) > 2 and leased(store))
    return submission, worker


def let_20_s_pass(store):
    """For the leases, the workers' presence and the device's lock, none of which is being renewed."""
    for name in (*leased(store), *store.redis.keys(keys.worker("*")), *store.redis.keys(keys.planning("*"))):
        assert store.redis.pttl(name) in range(20_000) or not store.redis.exists(name)
        store.redis.pexpire(name, 1)
    for lock in Path(tempfile.gettempdir()).glob("autotune-device-*.lock"):
        os.utime(lock, (lock.stat().st_mtime - 20,) * 2)


def assert_it_finishes_with_nothing_lost(store, submission, trials, records=()):
    eventually(lambda: len(all_trials(store)) > len(trials) + 1)  # one may have been under way before the fault
    use_up_budgets(store)
    eventually(lambda: state(store, submission) == "done", 90)
    after = all_trials(store)
    assert [each.code for each in after[: len(trials)]] == [each.code for each in trials]  # a race corrects ratios
    assert len(trials) < len(after) == len({trial.candidate for trial in after})
    assert all(trial.outcome is Outcome.TIMED for trial in after)
    [record] = store.all_records()
    assert all(record == old or record.created > old.created for old in records)


def test_a_killed_worker_takes_its_children_along_and_another_resumes_once_its_lease_runs_out(store, cli, home):
    submission, worker = mid_search(store, cli)
    worker.kill()
    worker.wait()
    eventually(lambda: set(processes_of(home)) <= {store.redis.info()["process_id"]})
    trials, records = all_trials(store), list(store.all_records())
    let_20_s_pass(store)
    cli.start("worker", "--burst")
    assert_it_finishes_with_nothing_lost(store, submission, trials, records)


def test_redis_is_restarted_in_mid_search(server, store, cli):
    submission, worker = mid_search(store, cli)
    trials, records = all_trials(store), list(store.all_records())
    server.stop()
    time.sleep(1)
    server.start()
    assert_it_finishes_with_nothing_lost(store, submission, trials, records)
    assert worker.poll() is None


def test_redis_is_paused_past_the_lease_and_the_socket_s_timeout(server, store, cli):
    submission, worker = mid_search(store, cli, "--redis", f"{server.url}?socket_timeout=2")
    trials, records = all_trials(store), list(store.all_records())
    let_20_s_pass(store)
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(3)
    server.process.send_signal(signal.SIGCONT)
    assert_it_finishes_with_nothing_lost(store, submission, trials, records)
    assert worker.poll() is None


def test_a_worker_and_a_submitter_wait_while_their_server_is_a_read_only_replica(store, cli):
    submission, worker = mid_search(store, cli)
    waiting = cli.start("submit", *DUMMY, "--device", "AMD", "--wait")
    other = waiting.stdout.readline().strip()
    eventually(lambda: any(client["cmd"] == "xread" for client in store.redis.client_list()))
    store.redis.replicaof("127.0.0.1", free_port())
    assert any("waiting for Redis" in line for line in worker.stderr)
    trials, records = all_trials(store), list(store.all_records())
    store.redis.replicaof("no", "one")
    assert_it_finishes_with_nothing_lost(store, submission, trials, records)
    assert worker.poll() is None
    Submissions(store).cancel(other)
    assert waiting.communicate(timeout=60)[1].endswith("was cancelled\n")


@pytest.mark.parametrize(
    "write",
    [
        lambda client: client.set("a", 1),
        lambda client: client.blpop("a", 1),
        lambda client: client.eval("return redis.call('SET', KEYS[1], 1)", 1, "a"),
        lambda client: client.pipeline().get("a").set("a", 1).execute(),
        lambda client: client.pipeline(transaction=False).get("a").set("a", 1).execute(raise_on_error=False),
        lambda client: client.pipeline().eval("return redis.call('SET', KEYS[1], 1)", 1, "a").execute(),
    ],
    ids=["command", "blocking", "script", "transaction", "pipeline", "script in a transaction"],
)
def test_any_write_to_a_replica_counts_as_redis_being_away(server, write):
    server.client.replicaof("127.0.0.1", free_port())
    with Connection() as connection:
        with pytest.raises(redis.ConnectionError):
            write(connection.redis)
        with pytest.raises(AutotuneError, match="takes no writes now"), connection.explained():
            write(connection.redis)
        assert connection.redis.get("a") is None


def test_after_flushall_those_who_wait_are_told_to_submit_again_and_a_worker_goes_on(store, cli):
    async def wait(submission):
        async with Producer() as producer:
            ticket = await producer.follow(submission)
            await anext(ticket.events())
            waiting = asyncio.create_task(ticket.wait())
            await asyncio.to_thread(store.redis.flushall)
            for call in (waiting, ticket.report(), ticket.cancel()):
                with pytest.raises(AutotuneError, match=r"is gone.*submit it again"):
                    await call

    worker, command = cli.start("worker"), cli.start("submit", *DUMMY, "--budget", "10m", "--wait")
    eventually(lambda: len(all_trials(store)) > 1)
    asyncio.run(wait(command.stdout.readline().strip()))
    errors = command.communicate(timeout=60)[1]
    assert (command.returncode, errors.endswith("submit it again\n"), "Traceback" in errors) == (1, True, False)

    submission = submit(store, matmul(), budget_s=0.1)
    eventually(lambda: state(store, submission) == "done")
    assert worker.poll() is None


def test_after_flushall_tune_says_to_submit_again(store, cli):
    tuning = cli.start("tune", *DUMMY, "--budget", "10m")
    eventually(lambda: len(all_trials(store)) > 1)
    store.redis.flushall()
    errors = tuning.communicate(timeout=60)[1]
    assert (tuning.returncode, errors.endswith("submit it again\n"), "Traceback" in errors) == (1, True, False)


def test_tune_starts_a_killed_embedded_redis_again_and_finishes(cli):
    tuning = cli.start("tune", *DUMMY, "--budget", "10m", "--json")
    with Connection() as connection:
        store = Store(redis.Redis.from_url(connection.url))  # a client that cannot start the server itself
        eventually(lambda: len(all_trials(store)) > 2)
        trials, [submission] = all_trials(store), Submissions(store).all()
        os.kill(store.redis.info()["process_id"], signal.SIGKILL)
        assert any("was started again" in line for line in tuning.stderr)
        assert_it_finishes_with_nothing_lost(Store(connection.redis), submission.id, trials)
    assert (json.loads(tuning.communicate(timeout=60)[0])["state"], tuning.returncode) == ("done", 0)


def test_a_worker_frozen_past_its_lease_overwrites_nothing(store, cli):
    submission, frozen = mid_search(store, cli, env={"FULL_SLICES": "1"})  # long enough to be frozen in
    frozen.send_signal(signal.SIGSTOP)
    os.waitpid(frozen.pid, os.WUNTRACED)
    trials = all_trials(store)
    let_20_s_pass(store)
    other = cli.start("worker", "--burst")
    assert_it_finishes_with_nothing_lost(store, submission, trials)
    assert other.wait(60) == 0

    def stored():
        return all_trials(store), [(each, store.progress([each.pair])) for each in store.all_records()]

    before = stored()
    frozen.send_signal(signal.SIGCONT)
    assert any("lost the lease" in line for line in frozen.stderr)
    frozen.terminate()
    assert frozen.wait(60) == 0
    assert stored() == before


def test_on_sigterm_a_worker_leaves_in_mid_search_and_hands_its_work_back(store, cli):
    submission, worker = mid_search(store, cli)
    worker.terminate()
    assert worker.wait(60) == 0
    assert not leased(store) and not presence.workers(store) and not store.redis.keys(f"{keys.PREFIX}starts:*")
    trials, records = all_trials(store), list(store.all_records())
    other = cli.start("worker", "--burst")
    assert_it_finishes_with_nothing_lost(store, submission, trials, records)
    assert other.wait(60) == 0


def test_a_worker_that_is_told_to_stop_sets_an_alarm_that_leaves_it_time_to_exit_within_10_s():
    busy = SimpleNamespace(stopping=False, _idle=False, request_stop=signal.SIG_IGN)
    with consumer.Consumer.signals(busy):
        consumer.Consumer.request_stop(busy, signal.SIGTERM, None)
        first_s, again_s = signal.getitimer(signal.ITIMER_REAL)
    assert again_s > 0 and first_s + 6 * again_s < 10  # with Redis away, each step of leaving waits for an alarm


def test_sigterm_ends_a_worker_even_while_redis_hangs(server, store, cli):
    _, worker = mid_search(store, cli, env=with_constants(consumer, GRACE_S=0.2, _HURRY_S=0.2))
    server.process.send_signal(signal.SIGSTOP)
    worker.terminate()
    assert worker.wait(60) == 0
    assert "Traceback" not in worker.stderr.read()


def test_a_job_cannot_run_anything_else_or_stop_the_worker(store, cli, measurer, tmp_path):
    queue, proof = jobs.queue(store.redis, measurer.device.target), tmp_path / "ran"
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

        submission = submit(store, matmul(), budget_s=0.1)
        log = cli("worker", "--burst", env=importing_from(tmp_path)).stderr
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "names another function" in log
    assert not proof.exists()
    assert state(store, submission) == "done"


def test_twenty_producers_of_one_model_have_it_tuned_once(store, cli):
    async def produce():
        async with Producer() as producer:
            return (await producer.submit(matmul(64, 256, 256), budget="10m")).id

    async def all_at_once():
        return await asyncio.gather(*(produce() for _ in range(20)))

    def reports():
        return [status.report(store, Submissions(store), each) for each in submissions]

    port = free_port()
    cli.start("worker", "--metrics-port", port)
    eventually(lambda: presence.workers(store))
    submissions = asyncio.run(all_at_once())
    eventually(lambda: all(report.trials > 1 for report in reports()))
    use_up_budgets(store)
    eventually(lambda: {report.state for report in reports()} == {"done"})
    series, trials = scrape(port), all_trials(store)
    assert len(list(store.all_records())) == 1
    assert series['autotune_trials_total{outcome="timed"}'] + 1 == len(trials) == len({t.candidate for t in trials})
    assert sum(report.trials for report in reports()) > len(trials)  # one trial is charged to several of them
    assert series["autotune_busy_seconds_total"] > 0


def test_a_kernel_that_always_kills_the_sandbox_fails_alone(store, cli, warm_cli, tmp_path):
    (tmp_path / "flag").write_text("_7777")
    submission = submit(store, matmul(), Tensor.empty(7777).exp(), budget_s=0.1)
    cli("worker", "--burst", env=fake_compiler(tmp_path, "breaking_cc.py", tmp_path / "flag"))
    assert "7777: its default failed: Segmentation fault" in warm_cli("status", submission).stdout
    assert state(store, submission) == "done"
    assert [record.label for record in store.all_records()] == ["matmul"]


def test_a_sick_device_leaves_the_queue_marks_nothing_bad_and_rejoins(store, cli, tmp_path):
    port, flag = free_port(), tmp_path / "flag"
    submission = submit(store)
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
    assert "left the queue: device CPU is sick" in worker.communicate(timeout=60)[1]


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


def test_a_worker_whose_pool_cannot_compile_is_sick_from_the_start_and_a_sound_one_does_its_work(
    store, cli, warm_cli, tmp_path
):
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\n[ "$ALLOW_DEVICE_USAGE" != 0 ] && exec clang "$@"\n')
    compiler.chmod(0o755)
    env, submission = {"CC": str(compiler)}, submit(store, matmul(), budget_s=0.1)
    sick = cli.start("worker", env=env)
    assert [each.sick for each in eventually(lambda: presence.workers(store))] == [True]
    assert "a known kernel fails" in cli.json("doctor", env=env, code=1)[-1]["detail"]
    assert (state(store, submission), store.redis.keys(f"{keys.PREFIX}progress:*")) == ("waiting", [])
    warm_cli("worker", "--burst")
    assert (state(store, submission), len(all_trials(store)) > 1, sick.poll()) == ("done", True, None)


def test_kernels_that_a_released_worker_skipped_for_its_own_fault_are_searched_next_time(store, measurer):
    kernel = StoredSum(store, measurer)
    kernel.rewrite(Progress(store.now(), failure="the smallest kernel failed: no usable devices"), [])
    assert kernel.tune().targets[0].kernels[0].reason == "" and kernel.record is not None


@pytest.mark.slow
def test_an_embedded_redis_that_may_not_write_stops_tune_with_the_cause(tmp_path):
    command = "ulimit -f 16; exec autotune tune --model dummy --budget 1m"
    done = subprocess.run(["bash", "-c", command], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "started again" in done.stderr) == (1, False)
    assert done.stderr.endswith("limited to 16384 bytes; raise the file size limit (`ulimit -f`)\n")


def test_workers_with_another_compiler_are_named_by_submit_status_and_doctor(store, cli, warm_cli, measurer):
    ours = measurer.device.target
    difference = f"another compiler (clang 7, not {ours.compiler})"
    with presence.Heartbeat(store, presence.Presence(replace(ours, compiler="clang 7"), "CPU", "elsewhere")):
        for workload in (DUMMY, ("--", *program("layer.py"))):
            submitted = cli("submit", *workload)
            assert difference in submitted.stderr
        assert difference in warm_cli("status", submitted.stdout.strip()).stdout
        Submissions(store).add_misses(workload_of(matmul()), ours)
        assert warm_cli.json("status")[-1]["detail"].endswith(f"the live ones have {difference}")
        assert [each["status"] for each in warm_cli.json("doctor") if difference in each["detail"]] == ["warning"]
