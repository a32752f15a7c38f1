"""A binary that no worker has verified is checked before this process runs it.

Each kernel has its own number of rows, so that tinygrad's caches hand no other test what a faulty compiler made.
"""

import contextlib
import importlib.util
import os
import pickle
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from tinygrad import Tensor
from tinygrad.runtime.support.compiler_cpu import ClangCompiler
from tinygrad.runtime.support.elf import elf_loader

import autotune
from autotune.compiler.codegen import guess
from autotune.compiler.codegen.code_hashes import binary_hash
from autotune.model.record import CHECK_VERSION
from autotune.system import child
from autotune.tune.measure.pool import Pool, Task
from tests.support import instance_of, matmul
from tests.travelling import PLAIN, WITH_TASKS, export, tuned

INNER, COLUMNS = 37, 48
NEXT_CLANG = {"compiler": "clang 99"}
FAULTS = {  # what the compiler does to a source
    "other binary": lambda source: source + "\nconst int harmless = 1;",
    "wrong": lambda source: source.replace("0.0f", "1.0f", 1),
    "lacking instruction": lambda source: re.sub(r"(void r_\w+\(.*\{)", r"\1 __builtin_trap();", source),
    "wrong on many threads": lambda source: source.replace("job, tasks, own)", "job, tasks - pool->threads / 3, own)"),
}


@pytest.fixture(autouse=True)
def disabled(monkeypatch):
    monkeypatch.setattr(guess, "guess", lambda *_: None)  # so that what follows a refused record is the default
    yield
    autotune.disable()


@pytest.fixture
def run(monkeypatch):
    """Runs a product, with a compiler that has a fault for all but its default. Returns its state and cause."""
    compile_ = ClangCompiler.compile

    def run(rows, fault=None):
        def faulty(self, source):
            is_tuned = "pool" in source or f"void r_{rows // 2}_{COLUMNS}_2_{INNER}(" in source
            return compile_(self, FAULTS[fault](source) if fault and is_tuned and "team" not in source else source)

        monkeypatch.setattr(ClangCompiler, "compile", faulty)
        x, weight = (np.random.default_rng(0).integers(-3, 4, (n, INNER)).astype("f4") for n in (rows, COLUMNS))
        assert np.array_equal((Tensor(x) @ Tensor(weight).T).numpy(), x @ weight.T)
        [kernel] = [each for each in autotune.stats()["kernels"] if each["shape"].startswith(f"{rows}x")]
        return kernel["state"], kernel["cause"]

    return run


def product(rows):
    return matmul(rows, INNER, COLUMNS)


def start_no_process(monkeypatch):
    monkeypatch.setattr(child.Child, "__init__", lambda *_: pytest.fail("a check was started"))


def test_the_very_binary_needs_no_check_and_counts_as_similar_unless_exact(
    measurer, store, tmp_path, run, monkeypatch, caplog
):
    found = [
        tuned(measurer, product(50), PLAIN, **NEXT_CLANG),
        tuned(measurer, product(52), WITH_TASKS, PLAIN, model="x"),
    ]
    start_no_process(monkeypatch)
    autotune.enable(submit_misses=True)
    autotune.enable(store=export(tmp_path / "file", *found))
    assert (run(50)[0], run(52)[0], caplog.messages) == ("similar", "similar", [])
    assert [autotune.stats()[name] for name in ("similar", "covered", "hits", "errors")] == [2, 1, 0, 0]
    autotune.disable()
    assert len(store.redis.keys("autotune:1:asked:*")) == 2
    autotune.enable(store=tmp_path / "file", exact=True)
    assert run(50) == ("missed", f"tuned only for another compiler (clang 99, not {measurer.device.target.compiler})")


def test_any_other_binary_is_checked_once_and_only_a_right_one_runs(measurer, tmp_path, run, monkeypatch, caplog, home):
    similar = {54: "other binary", 56: "wrong", 58: "wrong on many threads", 62: "lacking instruction"}
    found = [tuned(measurer, product(rows), PLAIN, **NEXT_CLANG) for rows in (54, 56, 62)]
    kernel, record = tuned(measurer, product(58), WITH_TASKS, PLAIN, **NEXT_CLANG)
    found.append((kernel, replace(record, candidates=(record.candidates[0], record.plain._replace(seconds=4.0)))))
    found.append(tuned(measurer, product(66), PLAIN))  # this target's own
    path = export(tmp_path / "file", *found)

    for is_remembered in (False, True):
        caplog.clear()
        autotune.enable(store=path, nearby=True, threads=1)
        assert run(70, "wrong") == ("missed", "not in the store file and not right here")
        assert run(74)[0] == "nearby"
        autotune.disable()
        autotune.enable(store=path, threads=1)
        assert run(66, "wrong") == ("missed", "with an unusable record")
        states = [run(rows, fault) for rows, fault in similar.items()]
        assert [state for state, _ in states] == ["similar", "missed", "missed", "missed"]
        assert all(cause.endswith(" and not right here") for _, cause in states[1:])
        assert "a record's opts are wrong on this machine (its output differs" in caplog.text
        assert ("checking tuned kernels" in caplog.text) != is_remembered
        autotune.disable()
        start_no_process(monkeypatch)
    results = b"".join(each.read_bytes() for each in (home / "ready").iterdir())
    assert b"it crashes: " in results and b"threads differs from that on one" in results


def test_where_nothing_can_be_checked_only_a_binary_that_a_worker_checked_serves(
    measurer, tmp_path, run, monkeypatch, caplog
):
    found = [tuned(measurer, product(78), PLAIN, **NEXT_CLANG), *(tuned(measurer, product(n), PLAIN) for n in (82, 90))]
    kernel, record = tuned(measurer, product(94), PLAIN)
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "numpy" and find_spec(name, *rest))
    autotune.enable(store=export(tmp_path / "file", *found, (kernel, replace(record, check=CHECK_VERSION - 1))))
    assert run(78, "other binary")[1].endswith(" and not checked here")
    assert run(82, "other binary") == run(94) == ("missed", "with an unusable record")
    assert run(90) == ("tuned", "")
    assert "pip install numpy" in caplog.text


def test_a_record_of_an_earlier_check_and_generator_is_checked_and_then_served(measurer, tmp_path, run, caplog):
    found = []
    for rows, candidates in ((86, (WITH_TASKS, PLAIN)), (98, (PLAIN,))):
        kernel, record = tuned(measurer, product(rows), *candidates)
        earlier = tuple(each._replace(code="0" * 16, binary="") for each in record.candidates)
        found.append((kernel, replace(record, candidates=earlier, check=1)))
    autotune.enable(store=export(tmp_path / "file", *found))
    assert (run(86), autotune.stats()["errors"], "checking tuned kernels" in caplog.text) == (("tuned", ""), 0, True)
    assert run(98, "wrong") == ("missed", "with an unusable record")


def test_an_amd_binary_is_known_by_its_machine_code_and_not_by_its_symbols(measurer):
    # This process must not load LLVM, since it may load pocl's own.
    code = "import pickle, sys, tinygrad; pickle.dump(tinygrad.Device.default.renderer, sys.stdout.buffer)"
    renderer = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"DEV": "NULL:AMDLLVM:gfx1100"})
    with contextlib.closing(Pool(1)) as pool:
        pool.use(replace(measurer.device, name="AMD", renderer=renderer))
        program = pickle.loads(pool.result(Task("lower_as_served", instance_of(product(8)), PLAIN)).payload)
    binary = program.src[3].arg
    sections = {each.name: each.header for each in elf_loader(binary)[1]}

    def with_a_byte_changed(section):
        at = sections[section].sh_offset + 1
        changed = program.src[3].replace(arg=binary[:at] + bytes([binary[at] ^ 1]) + binary[at + 1 :])
        return binary_hash(program.replace(src=(*program.src[:3], changed)))

    assert with_a_byte_changed(".symtab") == binary_hash(program) != with_a_byte_changed(".text")
