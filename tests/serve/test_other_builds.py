"""Programs whose tinygrad is not the one that the records were made with."""

import ast
import json
import shutil
import sys

import pytest

from autotune.compiler import version
from autotune.fleet import presence
from autotune.model.candidate import Candidate
from autotune.model.program import KernelInstance
from tests.records import LISTED, OPTS
from tests.support import ROOT, eventually, program


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """A checkout that calls itself 0.13.0, with a comment added to its code generator."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(version.package_dir(), folder / "tinygrad", ignore=shutil.ignore_patterns("viz", "nv*", "am"))
    (folder / "pyproject.toml").write_text('[project]\nname = "tinygrad"\nversion = "0.13.0"\n')
    with (folder / "tinygrad" / "codegen" / "simplify.py").open("a") as file:
        file.write("# a comment\n")
    return folder


def vendored(folder, name):
    code = f"import runpy, sys; sys.path.insert(0, {str(folder)!r}); runpy.run_path({program(name)[1]!r})"
    return sys.executable, "-c", code


def test_another_build_hits_if_its_code_is_the_same_and_says_so_if_not(put, cli, measurer, workload, edited):
    put(code=measurer.program(KernelInstance(workload.kernels[0]), Candidate(OPTS)).code)
    put(OPTS[:1], index=1, code="0" * 16)
    result = cli.run(*vendored(edited, "layer.py"))
    ran = json.loads(result.stdout)["opts"]
    assert LISTED in ran
    assert (result.stats["hits"], result.stats["errors"]) == (1, 0)
    assert result.stats["causes"] == {
        f"tuned only for another tinygrad build ({version.build()}) whose code differs": 1
    }


def test_tune_works_with_the_program_s_own_tinygrad_and_its_records_serve_ours(server, cli, edited):
    report = cli.json("tune", "--budget", "1s", "--", *vendored(edited, "layer.py"))
    assert "tinygrad 0.13.0+" in report["targets"][0]["target"]
    assert cli.run(*vendored(edited, "layer.py")).stats["hits"] == 2
    assert cli.run(*program("layer.py")).stats["hits"] == 2


def test_submit_says_when_no_worker_has_the_program_s_build(store, cli, edited):
    cli.start("worker")
    eventually(lambda: presence.workers(store))
    assert f"AUTOTUNE_TINYGRAD={edited}" in cli("submit", "--", *vendored(edited, "layer.py")).stderr


def test_the_probe_covers_all_that_we_import():
    listed = {(module, name.split(".")[0]) for module, names in version.NEEDED.items() for name in names.split()}
    trees = (ast.parse(path.read_text()) for path in (ROOT / "autotune" / "compiler").rglob("*.py"))
    imported = {
        (node.module.removeprefix("tinygrad."), alias.name)
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tinygrad.")
        if node.module.split(".")[1] not in ("runtime", "llm")  # drivers, and an app that only --gguf needs
        for alias in node.names
    }
    assert {pair for pair in imported - listed if ".".join(pair) not in version.NEEDED} == set()
