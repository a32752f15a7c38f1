import os
import pickle
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from tinygrad import Device

from autotune.compiler.codegen.code_hashes import binary_hash
from autotune.db import wire
from autotune.model.candidate import BARE, Candidate, Opt, Recipe
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance
from autotune.model.record import CHECK_VERSION, Verdict
from autotune.model.workload import Sighting
from tests.support import Commands, program, record_of


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A folder with a pickled JIT, and the home that knows its programs."""
    folder = tmp_path_factory.mktemp("recorded")
    with Commands(folder) as cli:
        cli.run(*program("save_jit.py", "save", "old.pkl"), env={"AUTOTUNE_HOME": str(folder / "home")})
    return folder


@pytest.fixture
def saved(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path, dirs_exist_ok=True) / "old.pkl"


def is_right_in_a_fresh_process(path, device):
    command = program("save_jit.py", "check", path)
    return subprocess.run(command, env=os.environ | {"DEV": device}, stdout=subprocess.PIPE).stdout == b"right\n"


def test_it_tunes_validates_runs_and_saves_a_jit_that_keeps_its_state(cli, warm_cli, saved, tmp_path):
    result = cli.json("replay", saved, "--budget", "0.3s", "--validate", "--run", "-o", "new.pkl")
    assert [(row["label"], row["calls"], row["valid"]) for row in result["kernels"]] == [
        ("elementwise", 1, True),
        ("matmul", 2, True),
        ("matmul", 1, True),
    ]
    assert all(result[name] > 0 for name in ("before_s", "after_s", "run_before_s", "run_after_s"))
    records = {record["shape"] + str(record["opts"]) for record in warm_cli.json("store ls")}
    assert {row["shape"] + str(row["opts"]) for row in result["kernels"]} == records
    assert is_right_in_a_fresh_process(tmp_path / "new.pkl", "CPU")

    again = warm_cli("replay", saved, "--kernel", "1").stdout
    assert (again.count("matmul"), "elementwise" in again, len(warm_cli.json("status"))) == (1, False, 1)


def test_it_moves_a_jit_from_cpu_to_cl(warm_cli, saved, tmp_path):
    result = warm_cli.json("replay", saved, "--device", "CL", "--budget", "0.2s", "--validate", "-o", "moved.pkl")
    assert result["target"].startswith("CL")
    assert is_right_in_a_fresh_process(tmp_path / "moved.pkl", "CL")


def test_buffers_that_replay_adds_are_never_taken_for_the_loading_program_s_own(
    warm_cli, saved, tmp_path, store, home, measurer_of
):
    """The scratch, the intermediate results and that program's inputs all have the same size."""
    target = measurer_of("CL").device.target
    for origin in (wire.unpack(Sighting, path.read_bytes()) for path in (home / "programs").iterdir()):
        recipe = Recipe.of("transpose", (BARE, BARE), side=1) if origin.label == "matmul" else None
        store.replace_record(record_of(Kernel(origin.data).key, target, Verdict.TUNED, (), 2, 1, recipe=recipe), b"")
    result = warm_cli.json("replay", saved, "--device", "CL", "-o", "moved.pkl")
    assert [row["kind"] for row in result["kernels"]] == ["opts", "transpose", "transpose"]
    assert is_right_in_a_fresh_process(tmp_path / "moved.pkl", "CL")


def test_a_kernel_that_fails_validation_is_named_and_nothing_is_saved(cli, saved, tmp_path, store, measurer, home):
    origins = [wire.unpack(Sighting, path.read_bytes()) for path in (home / "programs").iterdir()]
    compiler = tmp_path / "cc"
    compiler.write_text("#!/bin/sh\nsed '/^void r_16_128_2_/s/{$/{ return;/' | clang \"$@\"\n")
    compiler.chmod(0o755)
    for origin in origins:  # each record vouches for what that compiler makes, as if the check had missed its fault
        kernel, opts = Kernel(origin.data), (Opt("UPCAST", 0, 2),) if origin.label == "matmul" else ()
        right = pickle.loads(measurer.served(KernelInstance(kernel), Candidate(opts)).payload)
        source = re.sub(r"(?m)^(void r_16_128_2_.*\{)$", r"\1 return;", right.src[2].arg)
        binary = right.src[3].replace(arg=Device["CPU"].renderer.compiler.compile(source))
        fields = {"check": CHECK_VERSION, "binaries": (binary_hash(right.replace(src=(*right.src[:3], binary))), "")}
        store.replace_record(record_of(kernel.key, measurer.device.target, Verdict.TUNED, opts, 2, 1, **fields), b"")
    failed = cli("replay", saved, "--validate", "-o", "new.pkl", env={"CC": str(compiler)}, code=1)
    assert "kernel 1, 2 differs" in failed.stderr
    assert not (tmp_path / "new.pkl").exists()


def test_records_under_the_target_s_former_name_are_used_and_nothing_is_tuned(cli, saved, store, measurer, home):
    former = replace(measurer.device.target, compiler=f"{measurer.device.target.compiler} ALIGNED=1")
    for origin in (wire.unpack(Sighting, path.read_bytes()) for path in (home / "programs").iterdir()):
        store.replace_record(
            record_of(Kernel(origin.data).key, former, Verdict.TUNED, (Opt("UPCAST", 0, 2),), 2, 1), b""
        )
    [row] = cli.json("replay", saved, "--kernel", "1", env={"ALIGNED": "1"})["kernels"]
    assert (row["opts"], store.workloads()) == (["UPCAST(0,2)"], {})


def test_unknown_programs_come_with_how_to_record_them(warm_cli, recorded):
    assert "under `autotune run --`" in warm_cli("replay", recorded / "old.pkl", code=1).stderr


def test_files_that_are_no_jit_are_named_and_the_help_warns(warm_cli, tmp_path):
    (tmp_path / "text").write_text("hello")
    (tmp_path / "list").write_bytes(pickle.dumps([]))
    assert "does not load as a pickle" in warm_cli("replay", "text", code=1).stderr
    assert "holds a list, not a TinyJit" in warm_cli("replay", "list", code=1).stderr
    assert "does not exist" in warm_cli("replay", "http://127.0.0.1/model.pkl", code=2).stderr
    assert "pickle runs code" in warm_cli("replay", "--help").stdout
