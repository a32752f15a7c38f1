"""The thread pool, in the programs that use it."""

import os
import platform
import subprocess
from dataclasses import replace

import pytest

from autotune import settings
from autotune.db import exports
from autotune.errors import UsageError
from autotune.system.cores import usable_cores
from tests.support import SAMPLES, program

SAMPLE = SAMPLES / "tasks-1"  # a rewrite of habits.py's layer, both of whose parts have tasks
pytestmark = pytest.mark.slow


@pytest.fixture
def records(tmp_path, measurer):
    export, target = exports.read(SAMPLE / "export"), measurer.device.target
    items = tuple(replace(item, record=replace(item.record, target=target)) for item in export.items)
    exports.write(tmp_path / "records", replace(export, items=items))
    return tmp_path / "records"


def alone(*actions, **env):
    """The pool's threads after the last action, and what was logged."""
    env = os.environ | {name: str(value) for name, value in env.items()}
    done = subprocess.run(program("threaded.py", *actions), env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return int(done.stdout.split()[-1]), done.stderr


def test_it_sleeps_when_idle_and_survives_what_programs_do(cli, records):
    habits = "threads", "eager_threads", "forks", "eager_forks", "fork_in_a_launch", "small_stacks", "interrupted"
    actions = "steps", "idle", *habits, "idle", "no_more_threads", "steps", "exit_in_a_launch"
    result = cli.run(*program("threaded.py", *actions), flags=["--store", records, "--threads", 3])
    assert (result.stdout.split(), result.stats["errors"]) == (["2"] * len(actions), 0)


def test_the_number_is_the_argument_or_else_the_variable_or_else_the_usable_cores(records):
    assert alone("enable", "steps", STORE=records, GIVEN=4, AUTOTUNE_THREADS=2)[0] == 3
    assert alone("on_one_core", "enable", "steps", STORE=records, AUTOTUNE_THREADS=2)[0] == 1
    assert alone("on_one_core", "enable", "steps", STORE=records)[0] == 0


def test_a_bad_number_stops_a_command_but_not_a_program_that_calls_enable(warm_cli, records):
    assert "threads must be a whole number from 1" in warm_cli("run", "--threads", "0", "--", "true", code=2).stderr
    threads, logged = alone("enable", "steps", STORE=records, AUTOTUNE_THREADS="many")
    assert "AUTOTUNE_THREADS must be a whole number from 1 to 1024, not 'many'" in logged
    assert (threads > 0) == (usable_cores() > 1)


def test_if_it_cannot_be_built_kernels_run_on_one_thread(records, tmp_path):
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\nexec clang -Dpthread_cond_wait=? "$@"\n')
    compiler.chmod(0o755)
    threads, logged = alone("enable", "steps", STORE=records, GIVEN=2, CC=compiler, CACHEDB=tmp_path / "cache.db")
    assert (threads, logged.count("the thread pool could not be built")) == (0, 1)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the sample holds machine code")
def test_a_saved_jit_runs_on_one_thread_on_stock_tinygrad_and_on_several_with_autotune(records):
    saved = {"SAVED_JIT": SAMPLE / "jit-x86_64.pickle", "STORE": SAMPLES / "1" / "export", "GIVEN": 2}
    assert [alone(*first, "saved_jit", **saved)[0] for first in ((), ("enable",))] == [0, 1]


@pytest.mark.quick
@pytest.mark.parametrize(("text", "threads"), [("", None), (" ", None), ("8", 8), (" 08\r", 8), ("+3", 3)])
def test_the_variable_as_people_type_it(monkeypatch, text, threads):
    monkeypatch.setenv("AUTOTUNE_THREADS", text)
    assert settings.threads() == threads


@pytest.mark.quick
@pytest.mark.parametrize("given", [0, -1, 1025, 2.5, True, "", "two", "2,4", "9" * 5000])
def test_a_bad_number_is_named(given):
    with pytest.raises(UsageError, match="threads must be a whole number from 1 to 1024, not "):
        settings.threads(given)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "450000 100000"}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": 500, "cpu,cpuacct/a/cpu.cfs_period_us": 100}, 5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 16),
    ],
)
def test_the_default_is_the_least_of_the_affinity_and_the_cgroups_quotas(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    for name, text in {"proc/self/cgroup": cgroup, **{f"sys/fs/cgroup/{a}": b for a, b in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores
