"""Programs under `autotune run` and `enable()`, with records that the tests put in the store."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from autotune import keys
from autotune.lookup import reader
from autotune.lookup.resolver import Resolver
from autotune.types import Opt, Record, Verdict
from autotune.workloads.capture import Command, capture
from tests.support import HARDWARE, free_port, program

OPTS = (Opt("UPCAST", 0, 2), Opt("UPCAST", 1, 8))  # legal, and neither the heuristic's choice nor stock BEAM's
LISTED = [list(opt) for opt in OPTS]


@pytest.fixture(scope="module")
def workload():
    return asyncio.run(capture(Command(tuple(program("layer.py"))), None))


@pytest.fixture
def put(store, lab, workload):
    def write(opts=OPTS, index=0, verdict=Verdict.TUNED, **target):
        record = Record(workload.entries[index].kernel, replace(lab.device.target, **target), verdict, opts, 2.0, 1.0)
        assert store.replace_record(record, b"")
        return record

    return write


def compiled(result):
    return json.loads(result.stdout)["opts"]


@pytest.mark.parametrize(
    ("mode", "env"),
    [
        ("eager", {}),
        ("eager", {"PARALLEL": "2"}),
        ("jit", {}),
        ("eager", {"BEAM": "2"}),
        ("jit", {"JITBEAM": "2"}),
        ("jit", {"HCQ2": "1"}),
    ],
)
def test_hits_compile_with_the_stored_opts(put, cli, mode, env):
    put()
    put((), index=1, verdict=Verdict.DEFAULT)
    result = cli.run(*program("layer.py", mode), env=env | {"BEAM_DEBUG": "1"})
    assert "BEAM_SEARCH" not in result.stdout
    assert LISTED in compiled(result)
    assert result.stats == {"hits": 2, "misses": 0, "errors": 0, "causes": {}}
    assert result.stderr == "autotune: 2 of 2 kernels hit\n"


def test_enable_needs_no_wrapper_and_loads_neither_rq_nor_the_search(put):
    put()
    result = subprocess.run(program("layer.py", "enable"), capture_output=True, text=True, check=True)
    assert LISTED in compiled(result)
    assert (json.loads(result.stdout)["heavy"], result.stderr) == ([], "")


def test_disable_gives_the_default_back(put, cli):
    put()
    code = f"import autotune, runpy; autotune.enable(); autotune.disable(); runpy.run_path({program('layer.py')[1]!r})"
    assert LISTED not in compiled(cli.run(sys.executable, "-c", code))


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ({"device": "AMD", "model": "gfx1100"}, "tuned only for another device (AMD gfx1100)"),
        ({"model": "older"}, "tuned only for another CPU (CPU older)"),
        ({"compiler": "clang 9"}, "tuned only for another compiler (clang 9, not"),
        ({"tinygrad": "0.14.0+0"}, "tuned only for another tinygrad build (0.14.0+0)"),
        ({"flags": (("TC", 0),)}, "tuned only for other codegen flags (TC=0)"),
    ],
)
def test_a_miss_explains_itself(put, cli, target, cause):
    put(**target)
    result = cli.run(*program("layer.py"))
    assert LISTED not in compiled(result)
    assert cause in result.stderr
    assert "1 never submitted" in result.stderr
    assert (result.stats["hits"], result.stats["misses"], result.stderr.count("\n")) == (0, 2, 1)


@pytest.mark.parametrize("opts", [(Opt("UPCAST", 0, 5),), (Opt("UPCAST", 9, None),), (Opt("FASTER", 0, 1),)])
def test_illegal_opts_cost_only_their_own_kernel_its_hit(put, cli, opts):
    put()
    put(opts, index=1)
    result = cli.run(*program("layer.py"), env={"PARALLEL": "2"})
    assert LISTED in compiled(result)
    assert [result.stats[name] for name in ("hits", "misses", "errors")] == [1, 1, 1]


def test_a_record_from_a_host_with_more_cores_hits(put, cli):
    put((Opt("THREAD", 0, 32),))
    result = cli.run(*program("layer.py"), env={"NUM_CPU_THREADS": "1"})
    assert [["THREAD", 0, 32]] in compiled(result)


def test_corrupt_records_give_the_default_and_one_warning(store, lab, workload):
    first, second = (keys.records(entry.kernel) for entry in workload.entries)
    store.redis.hset(first, lab.device.target.key, b"\x93junk")
    store.redis.set(second, "not even a hash")
    result = subprocess.run(program("layer.py", "enable"), capture_output=True, text=True, check=True)
    assert (result.stderr.count("\n"), "damaged" in result.stderr) == (1, True)


def test_with_redis_down_the_local_copy_serves_what_was_used_before(put, server, cli):
    put()
    before = cli.run(*program("layer.py"))
    server.stop()
    after = cli.run(*program("layer.py"))
    assert after.stdout == before.stdout
    assert [after.stats[name] for name in ("hits", "misses", "errors")] == [1, 1, 1]
    assert "cannot read Redis" in after.stderr


def test_a_frozen_redis_does_not_stop_the_program(server, cli):
    server.process.send_signal(signal.SIGSTOP)
    assert "too slow" in cli.run(*program("layer.py")).stderr


def test_a_slow_redis_is_given_up_on_after_one_allowance_for_all_reads(server):
    def delay(listener):
        with listener.accept()[0] as ours, socket.create_connection(("127.0.0.1", server.port)) as theirs:
            while request := ours.recv(1 << 16):
                theirs.sendall(request)
                time.sleep(reader.WAIT_S / 5)
                ours.sendall(theirs.recv(1 << 16))

    with socket.create_server(("127.0.0.1", port := free_port())) as listener:
        threading.Thread(target=delay, args=(listener,), daemon=True).start()
        resolver = Resolver(f"redis://127.0.0.1:{port}")
        for index in range(50):
            resolver.find(HARDWARE, [str(index)])
        resolver.close()
    assert resolver.misses["not in the local copy"] >= 45


@pytest.fixture
def newer_tinygrad(tmp_path):
    (tmp_path / "site" / "tinygrad-0.99.0.dist-info").mkdir(parents=True)
    return {"PYTHONPATH": str(tmp_path / "site")}


def test_an_unsupported_tinygrad_gets_one_message_and_the_program_runs(cli, newer_tinygrad):
    enabled = subprocess.run(
        program("layer.py", "enable"), env=os.environ | newer_tinygrad, capture_output=True, text=True, check=True
    )
    refused = cli("tune", "--model", "dummy", env=newer_tinygrad, code=1)
    for result in (cli.run(*program("layer.py"), env=newer_tinygrad), enabled, refused):
        assert result.stderr.count("\n") == result.stderr.count("tinygrad 0.99.0 is not supported") == 1


def test_the_program_keeps_its_own_sitecustomize_and_its_settings_before_the_import(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    code = "import os; os.environ['NOOPT'] = '1'; from tinygrad.helpers import NOOPT; print(NOOPT.value)"
    lines = cli.run(sys.executable, "-c", code, env={"PYTHONPATH": str(tmp_path)}).stdout.split()
    assert lines == ["mine", "mine", "1"]  # once in autotune's own process


def test_child_processes_are_served_too(put, cli):
    put()
    assert LISTED in compiled(cli.run("sh", "-c", '"$@"; true', "sh", *program("layer.py")))


def test_exit_codes_and_signals_are_passed_on(cli):
    cli("run", "--", "sh", "-c", "exit 7", code=7)
    assert "cannot run no-such-program" in cli("run", "--", "no-such-program", code=127).stderr
    running = cli.start("run", "--", "sh", "-c", "echo; exec sleep 60")
    running.stdout.readline()
    time.sleep(0.1)
    running.terminate()
    assert running.wait(30) == 128 + signal.SIGTERM
