"""The cache of programs and schedules that are ready to load. What it holds never changes a program's results."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from tinygrad import Tensor
from tinygrad.nn.state import safe_load, safe_save

import autotune
from autotune.compiler import version
from autotune.compiler.runtime import disk_cache
from tests.support import SAMPLES, program

ALL_THE_WORK = {"get_kernel_graph", "full_rewrite_to_sink"}


@pytest.fixture
def start(cli, tmp_path):
    """Runs the model, and returns the kinds of work that tinygrad had to do."""

    def start(**env):
        result = cli.run(*program("first_run.py", 131), env={"CACHEDB": str(tmp_path / "cache.db")} | env)
        printed = json.loads(result.stdout)
        assert (printed["ran"], result.stats["errors"]) == (["E", "tiles"], 0)
        return {*printed["work"], *["check"] * ("checking " in result.stderr)}

    return start


def test_a_second_start_does_no_work_unless_an_entry_is_damaged_or_a_setting_differs(start, home):
    shutil.copytree(SAMPLES / "recipes-1" / "home", home)  # a home that has been used before
    assert start() == {*ALL_THE_WORK, "compile", "check"}
    assert start() == set()
    assert start(TRANSCENDENTAL="2") >= ALL_THE_WORK
    for at, path in enumerate(sorted((home / "ready").iterdir())):
        data = path.read_bytes()
        path.write_bytes(data[: len(data) // 2] if at % 2 else data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    assert start() >= ALL_THE_WORK
    assert start() == set()


def test_processes_that_start_together_share_it(cli, home):
    command = "run", "--", *program("first_run.py", 131)
    for process in [cli.start(*command) for _ in range(2)]:
        assert json.loads(process.communicate()[0])["ran"] == ["E", "tiles"]
    assert json.loads(cli(*command).stdout)["work"] == {}


def test_a_home_that_cannot_be_written_only_costs_time(home):
    home.write_text("a file, in the folder's place")
    disk_cache.write(name := disk_cache.name("anything"), b"data")
    assert disk_cache.read(name) is None


def test_an_entry_is_not_read_under_another_name_or_from_another_user(home, monkeypatch):
    first, second = disk_cache.name(1), disk_cache.name(2)
    disk_cache.write(first, b"data")
    shutil.copy(home / "ready" / first, home / "ready" / second)
    assert (disk_cache.read(first), disk_cache.read(second)) == (b"data", None)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert disk_cache.read(first) is None


def test_an_edit_to_a_generator_or_a_variable_of_tinygrad_s_gives_other_names(monkeypatch, tmp_path):
    shutil.copytree(Path(version.__file__).parent, tmp_path / "compiler")
    monkeypatch.setattr(version, "__file__", tmp_path / "compiler" / "version.py")
    for function in ("generators", "whole_compiler"):
        monkeypatch.setattr(version, function, getattr(version, function).__wrapped__)
    names = [disk_cache.name("a kernel"), disk_cache.name("a kernel")]
    (tmp_path / "compiler" / "recipes" / "vector" / "tiles.py").write_text("# another generator")
    names.append(disk_cache.name("a kernel"))
    monkeypatch.setenv("MV_BLOCKSIZE", "8")
    names.append(disk_cache.name("a kernel"))
    assert (names[0], len(set(names))) == (names[1], 3)


def test_the_entries_that_were_used_longest_ago_are_forgotten(home, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 25_000)
    monkeypatch.setattr(disk_cache, "_TIDY_EVERY_BYTES", 0)
    first, second, third = (disk_cache.name(number) for number in range(3))
    for age, name in ((200, first), (100, second)):
        disk_cache.write(name, bytes(10_000))
        os.utime(home / "ready" / name, (0, (home / "ready" / name).stat().st_mtime - age))
    assert disk_cache.read(first)
    disk_cache.write(third, bytes(10_000))
    assert set(os.listdir(home / "ready")) == {first, third}


def test_it_holds_neither_the_data_nor_the_file_names_of_a_program(server, home, tmp_path):
    values = np.frombuffer(b"a private value." * 64, "uint8")
    safe_save({"values": Tensor(values)}, path := str(tmp_path / "a-private-name.safetensors"))
    autotune.enable()
    try:
        assert (safe_load(path)["values"].to("CPU").reshape(32, 32).T + 0).sum().item() == values.sum()
    finally:
        autotune.disable()
    kept = b"".join(each.read_bytes() for each in (home / "ready").iterdir())
    assert kept and b"private" not in kept
