"""GPU boxes: what can be checked without a card, and the main job on each card that is there."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from autotune.compiler.program import DeviceInfo
from autotune.fleet import presence
from autotune.measure.claim import Claim
from tests.support import DUMMY, HARDWARE, PROGRAMS, eventually, free_port, processes_of, program, scrape

TWO_CARDS = {"PYTHONPATH": str(PROGRAMS / "two_cards")}


def test_all_supervises_a_worker_for_each_card_and_they_share_a_queue(store, cli, home):
    port = free_port()
    supervisor = cli.start(
        "worker", "--device", "CPU:all", "--metrics-port", port, "--log-format", "json", env=TWO_CARDS
    )
    eventually(lambda: len(presence.workers(store)) == 2)
    assert sorted(each.device for each in presence.workers(store)) == ["CPU", "CPU:1"]
    assert list(presence.live_targets(store).values()) == [2]
    assert 'device="CPU:1"' in "".join(eventually(lambda: scrape(port + 1)))

    with open(f"/proc/{supervisor.pid}/task/{supervisor.pid}/children") as file:
        os.kill(int(file.read().split()[0]), signal.SIGKILL)
    eventually(lambda: len(presence.workers(store)) == 3)  # the dead one's heartbeat has not run out yet
    supervisor.terminate()
    events = [json.loads(line) for line in supervisor.communicate(timeout=10)[1].splitlines()]
    assert supervisor.returncode == 0
    assert [event["level"] for event in events if "ended with Killed" in event["message"]] == ["error"]
    eventually(lambda: set(processes_of(home)) <= {store.redis.info()["process_id"]})


def test_two_workers_never_hold_one_device_at_once():
    card, holders, overlaps = DeviceInfo("NV:1", HARDWARE, "", False, b""), [], []

    def work(name):
        for _ in range(20):
            with Claim(replace(card, name=name)).held():
                holders.append(name)
                time.sleep(0.002)
                overlaps.append(len(holders) > 1)
                holders.remove(name)

    threads = [threading.Thread(target=work, args=(name,)) for name in ("NV:1", "NV:1", "CUDA:1")]
    with Claim(replace(card, name="NV:2")).held():  # another card is no obstacle
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert overlaps == [False] * 60


def test_a_sharded_model_is_tuned_on_one_card_and_hits_on_all(cli):
    app = program("sharded.py")
    [target] = cli.json("tune", "--budget", "3s", "--", *app)["targets"]
    [heavy] = [kernel for kernel in target["kernels"] if kernel["label"] == "matmul"]
    result = cli.run(*app)
    assert (heavy["state"], result.stats["misses"]) == ("tuned", 0)
    assert json.loads(result.stdout) == [heavy["opts"]]


def test_an_emulator_s_timings_stay_under_a_target_of_their_own(cli):
    app = [sys.executable, "-c", "from tinygrad import Tensor; (Tensor.empty(8) + 1).realize()"]
    [target] = cli.json("tune", "--device", "PYTHON::gfx1100", "--budget", "1s", "--", *app)["targets"]
    assert target["target"].startswith("PYTHON (emulated gfx1100")


@pytest.mark.parametrize(
    ("device", "instruction"), [("NULL:CUDA:sm_90", r"mma\.sync"), ("NULL:AMDLLVM:gfx1100", r"amdgcn\.wmma")]
)
def test_guided_s_first_picks_compile_for_real_cards(device, instruction):
    done = subprocess.run(program("cross_compile.py"), env=os.environ | {"DEV": device}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with_cores, without = json.loads(done.stdout)
    assert all(pick["ops"][0] == "TC" and re.search(instruction, pick["source"]) for pick in with_cores)
    assert all({"LOCAL", "GROUP", "GROUPTOP"} & set(pick["ops"]) for pick in without)
    assert all(pick["binary_bytes"] > 500 for pick in (*with_cores, *without))


@pytest.mark.parametrize("device", ["AMD", "NV", "CUDA", "METAL"])
def test_the_main_job_on_a_real_card(device, cli):
    if cli.start("doctor", "--device", device).wait():
        pytest.skip(f"no {device} card opens here")
    [target] = cli.json("tune", *DUMMY, "--device", device, "--budget", "10s")["targets"]
    assert target["trials"] and target["target"].startswith(device) and "emulated" not in target["target"]
