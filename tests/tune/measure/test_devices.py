"""GPU boxes: what can be checked without a card, and the main job on each card that is there."""

import collections
import contextlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from dataclasses import replace

import pytest
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import CUDARenderer

from autotune.compiler.device.devices import DeviceName
from autotune.errors import AutotuneError
from autotune.fleet import presence, supervisor
from autotune.model.candidate import BARE, Opt, Recipe
from autotune.model.program import DeviceInfo
from autotune.model.record import Verdict
from autotune.model.trial import Outcome
from autotune.monitor import doctor
from autotune.system.child import Child
from autotune.tune.measure.check import Check
from autotune.tune.measure.device_lock import DeviceLock
from autotune.tune.measure.measurer import Measurer
from autotune.tune.measure.pool import Task
from autotune.tune.measure.sandbox import DeviceSick, Sandbox
from autotune.tune.measure.slow_runs import SlowRuns
from tests.support import (
    HARDWARE,
    PROGRAMS,
    all_trials,
    changed,
    eventually,
    free_port,
    importing_from,
    instance_of,
    matmul,
    processes_of,
    program,
    scrape,
)

TWO_CARDS = importing_from(PROGRAMS / "two_cards")
# The headers that pip installed match the NVRTC that it installed. Without them, tinygrad looks for a CUDA toolkit.
_PIP_HEADERS = os.path.join(sysconfig.get_path("purelib"), "nvidia", "cuda_runtime")
CUDA_HEADERS = {"CUDA_PATH": _PIP_HEADERS if os.path.isdir(_PIP_HEADERS) else os.environ.get("CUDA_PATH", "")}
NEEDS_LLVM_20 = pytest.mark.skipif("LLVM_PATH" not in os.environ, reason="scripts/setup found no conda for LLVM 20")


def test_all_supervises_a_worker_for_each_card_and_they_share_a_queue(store, cli, home):
    port = free_port()
    parent = cli.start("worker", "--device", "CPU:all", "--metrics-port", port, "--log-format", "json", env=TWO_CARDS)
    eventually(lambda: len(presence.workers(store)) == 2)
    assert sorted(each.device for each in presence.workers(store)) == ["CPU", "CPU:1"]
    assert list(presence.live_targets(store).values()) == [2]
    assert 'device="CPU:1"' in "".join(eventually(lambda: scrape(port + 1)))

    with open(f"/proc/{parent.pid}/task/{parent.pid}/children") as file:
        os.kill(int(file.read().split()[0]), signal.SIGKILL)
    eventually(lambda: len(presence.workers(store)) == 3)  # the dead one's heartbeat has not run out yet
    parent.terminate()
    events = [json.loads(line) for line in parent.communicate(timeout=60)[1].splitlines()]
    assert parent.returncode == 0
    assert [event["level"] for event in events if "ended with Killed" in event["message"]] == ["error"]
    eventually(lambda: set(processes_of(home)) <= {store.redis.info()["process_id"]})


def test_two_workers_never_hold_one_device_at_once():
    card, holders, overlaps = DeviceInfo("NV:1", HARDWARE, "", False, b""), [], []

    def work(name):
        for _ in range(20):
            with DeviceLock(replace(card, name=name)).held():
                holders.append(name)
                time.sleep(0.002)
                overlaps.append(len(holders) > 1)
                holders.remove(name)

    threads = [threading.Thread(target=work, args=(name,)) for name in ("NV:1", "NV:1", "CUDA:1")]
    with DeviceLock(replace(card, name="NV:2")).held():  # another card is no obstacle
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert overlaps == [False] * 60


def test_a_sharded_model_is_tuned_on_one_card_and_hits_on_all(warm_cli, store):
    app = program("sharded.py")
    [target] = warm_cli.json("tune", "--budget", "0.1s", "--", *app)["targets"]
    assert target["trials"] and warm_cli.run(*app).stats["misses"] == 0
    [record] = [each for each in store.all_records() if each.label == "matmul"]
    opts = changed(record, recipe=None, opts_s=0.0, verdict=Verdict.TUNED, opts=(Opt("UPCAST", 0, 2),))
    tiles = changed(opts, recipe=Recipe.of("tiles", lanes=8, vectors=2, rows=4))
    for planted, compiled in ((opts, ["r", "UPCAST(0,2)"]), (tiles, ["tiles"])):
        assert store.replace_record(planted, store.records([record.pair])[0][1])
        result = warm_cli.run(*app)
        assert (json.loads(result.stdout), result.stats["errors"]) == ([compiled], 0)


@pytest.mark.slow
def test_a_card_that_tinygrad_does_not_support_gets_no_worker(monkeypatch, caplog):
    monkeypatch.setenv("PYTHONPATH", TWO_CARDS["PYTHONPATH"])
    for unsupported, usable in (("CPU", [1]), ("CPU:1", [0])):
        monkeypatch.setenv("UNSUPPORTED_CARD", unsupported)
        assert supervisor.usable_cards(DeviceName.parse("CPU")) == usable
    assert "Unsupported arch: gfx1036" in caplog.text


def test_a_sandbox_that_restarts_opens_the_same_device_or_is_sick(monkeypatch):
    monkeypatch.setenv("DEV", "PYTHON")
    with contextlib.closing(Sandbox(None)) as sandbox:
        first = sandbox.open().target
        sandbox.close()
        monkeypatch.setenv("DEV", "CPU")  # as when the card is gone, and tinygrad's default is the next back end
        assert sandbox.open().target == first
        sandbox.close()
        monkeypatch.setenv("ALIGNED", "0")
        with pytest.raises(DeviceSick, match=r"is now PYTHON.*ALIGNED=0"):
            sandbox.open()


def test_on_cuda_trials_get_cubins_and_finalists_get_the_ptx_that_users_run(monkeypatch):
    monkeypatch.setenv("CUDA_PATH", CUDA_HEADERS["CUDA_PATH"])
    renderer, instance, raced = pickle.dumps(CUDARenderer(Target("CUDA", arch="sm_90"))), instance_of(matmul()), []

    def is_ptx(compiled):
        return b".target sm_90" in pickle.loads(compiled.payload).src[3].arg[:400]

    with Measurer(DeviceName.parse("CPU"), 1) as measurer:
        measurer.pool.use(DeviceInfo("CUDA", HARDWARE, "", False, renderer))
        monkeypatch.setattr(measurer, "floor_s", lambda: 0.0)
        monkeypatch.setattr(measurer.sandbox, "time", lambda _, compiled, *__: raced.append(compiled) or 1.0)
        monkeypatch.setattr(Check, "why_wrong", lambda _, compiled: raced.append(compiled) or "")
        monkeypatch.setattr(SlowRuns, "can_cut_short", lambda *_: False)  # as on a GPU
        assert not is_ptx(measurer.program(instance, BARE))
        measurer.judge(instance, BARE, None, 1.0)
        assert is_ptx(measurer.pool.result(Task("known_kernel"))[1])
    assert len(raced) > 2 and all(map(is_ptx, raced))


def test_a_child_s_peak_memory_is_its_own():
    ballast = bytearray(b"x") * (600 << 20)
    child = Child(collections.Counter, {})
    child.call("total", timeout=60)
    child.kill()
    assert 1 << 20 < child.peak_memory < len(ballast) / 2


def test_an_emulator_s_timings_stay_under_a_target_of_their_own(cli):
    app = [sys.executable, "-c", "from tinygrad import Tensor; (Tensor.empty(8) + 1).realize()"]
    [target] = cli.json("tune", "--device", "PYTHON::gfx1100", "--budget", "1s", "--", *app)["targets"]
    assert target["target"].startswith("PYTHON (emulated gfx1100")


@pytest.mark.parametrize(
    ("device", "instruction"),
    [
        pytest.param("NULL:CUDA:sm_90", r"mma\.sync", id="sm_90"),
        pytest.param("NULL:AMDLLVM:gfx1100", r"amdgcn\.wmma", id="gfx1100"),
        pytest.param("NULL:AMDLLVM:gfx950", r"amdgcn\.mfma", id="gfx950", marks=NEEDS_LLVM_20),
    ],
)
@pytest.mark.slow
def test_guided_s_first_picks_compile_for_real_cards(device, instruction):
    environment = os.environ | CUDA_HEADERS | {"DEV": device}
    done = subprocess.run(program("cross_compile.py"), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with_cores, without = json.loads(done.stdout)
    assert with_cores[0]["ops"][0] == "TC"
    assert all(("TC" in pick["ops"]) == bool(re.search(instruction, pick["source"])) for pick in with_cores)
    assert all({"LOCAL", "GROUP", "GROUPTOP"} & set(pick["ops"]) for pick in without)
    assert all(pick["binary_bytes"] > 500 for pick in (*with_cores, *without))


def test_doctor_names_the_headers_that_nvrtc_lacks(monkeypatch, tmp_path):
    renderer = pickle.dumps(CUDARenderer(Target("CUDA", arch="sm_90")))
    card = DeviceInfo("CUDA", replace(HARDWARE, compiler="NVRTC 12"), "", False, renderer)
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    with pytest.raises(AutotuneError, match=r"half kernel.*cuda_fp16\.h.*nvidia-cuda-runtime"):
        doctor.require_half(card)
    monkeypatch.setenv("CUDA_PATH", CUDA_HEADERS["CUDA_PATH"])
    doctor.require_half(card)


def test_doctor_fails_where_only_half_kernels_do_not_compile(cli, tmp_path):
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\nexec clang -D__fp16=missing "$@"\n')
    compiler.chmod(0o755)
    device = cli.json("doctor", env={"CC": str(compiler)}, code=1)[-1]
    assert device["status"] == "failed" and "cannot compile a half kernel" in device["detail"]


@pytest.mark.parametrize("device", ["CPU", "AMD", "NV", "CUDA", "METAL"])
def test_the_main_job_on_a_real_card(device, cli, request):
    """It opens no other back end, so `-k CUDA` is safe on a shared card. CPU keeps the test itself in working order."""
    env = CUDA_HEADERS | {"DEV": device}
    opening = [sys.executable, "-c", "from tinygrad import Device; Device.default"]
    if subprocess.run(opening, env=os.environ | env, capture_output=True).returncode:
        pytest.skip(f"tinygrad opens no {device} card here")
    store = request.getfixturevalue("store")
    size, budget = (128, "1s") if device == "CPU" else (2048, "10s")
    app = program("half_matmul.py", size)

    cli("doctor", "--device", device, env=env)
    [target] = cli.json("tune", "--device", device, "--budget", budget, "--", *app, env=env)["targets"]
    assert target["trials"] and target["target"].startswith(device) and "emulated" not in target["target"]
    assert [kernel["label"] for kernel in target["kernels"]] == ["matmul"]
    _, *candidates = all_trials(store)  # the first is tinygrad's default
    assert any(trial.outcome is Outcome.TIMED for trial in candidates), candidates
    stats = cli.run(*app, env=env).stats
    assert (stats["hits"], stats["misses"], stats["errors"]) == (1, 0, 0)
