"""The commands of docs/shipping.md, as that page has them, in a new environment with the smallest install."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.programs.quick import quick_start
from tests.support import ROOT, matmul
from tests.travelling import PLAIN, WITH_TASKS, export, tuned

PAGE = (ROOT / "docs" / "shipping.md").read_text()
APP = """\
import numpy as np
from tinygrad import Tensor, TinyJit

x, weight = (np.random.default_rng(0).integers(-3, 4, (rows, 64)).astype("f4") for rows in (32, 48))
step, held = TinyJit(lambda x: (x @ held.T).realize()), Tensor(weight).realize()
for _ in range(3):
    assert np.array_equal(step(Tensor(x)).numpy(), x @ weight.T)
"""
APP_WITHOUT_NUMPY = """\
from tinygrad import Tensor

assert (Tensor([[1.0] * 64] * 32) @ Tensor([[2.0] * 64] * 48).T).tolist() == [[128.0] * 48] * 32
"""
SERVED = "autotune: 0 of 1 kernels hit, 100% of the time covered; used a similar target's records for 1\n"
QUICK, QUICK_START = {"PARALLEL": "0", "CC": "clang"}, ("PYTHONPATH", quick_start.FOLDER_VARIABLE)


def blocks(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


class Machine:
    """It has a new Python environment and a clang, and no Redis."""

    def __init__(self, folder):
        self.folder, self.tools = folder, folder / "tools"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
        self.tools.mkdir()
        (self.tools / "clang").symlink_to(shutil.which("clang"))
        pip = self.tools / "pip"
        pip.write_text(f'#!/bin/sh\nexec {sys.executable} -m pip --quiet --python {folder}/env/bin/python "$@"\n')
        pip.chmod(0o755)
        self._env = {
            name: value for name, value in os.environ.items() if re.match("PIP_|SSL_|HOME$|.*(?i:_proxy)", name)
        }
        self._env |= {"PATH": f"{folder}/env/bin:{self.tools}", "PIP_NO_COMPILE": "0"}
        self._env |= {"XDG_DATA_HOME": f"{folder}/data", "CACHEDB": f"{folder}/cache.db"}

    def __call__(self, script, code=0, is_quick=False):
        command = shutil.which("sh"), "-ec", script
        env = self._env | (QUICK | {name: os.environ[name] for name in QUICK_START} if is_quick else {})
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=300)
        assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stderr
        return done


@pytest.fixture(scope="module")
def machine(tmp_path_factory, measurer):
    """Its file is from a CPU of another name, and names a binary that this machine's clang does not make."""
    machine = Machine(folder := tmp_path_factory.mktemp("shipping"))
    kernel, record = tuned(measurer, matmul(), WITH_TASKS, PLAIN, model="a cloud's name for it")
    best = record.candidates[0]._replace(binary="0" * 16)
    export(folder / "records.autotune", (kernel, replace(record, candidates=(best, record.plain))))
    (folder / "app.py").write_text(APP)
    shutil.copytree(ROOT / "autotune", folder / "checkout" / "autotune", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "checkout")
    machine(f"cd checkout; {re.search('`(pip wheel .*?)`', PAGE)[1]}")
    shutil.move(folder / "checkout" / "wheels", folder)
    machine.first_run = machine(*blocks("The smallest install"))
    return machine


def test_the_smallest_install_checks_and_serves_a_file_and_names_what_other_commands_lack(machine):
    notice, summary = machine.first_run.stderr.splitlines(keepends=True)[-2:]
    assert (notice.startswith("autotune: checking "), summary) == (True, SERVED)
    installed = {path.name.partition("-")[0] for path in machine.folder.glob("env/lib/*/site-packages/*.dist-info")}
    assert installed == {"tinygrad_autotune", "tinygrad", "msgpack", "numpy", "click"}
    assert "install autotune again, without --no-deps" in machine("autotune tune --model bert", code=1).stderr


def test_the_container_runs_the_commands_of_the_smallest_install():
    [dockerfile] = blocks("In a container")
    command = " ".join(json.loads(re.search("^CMD (.*)", dockerfile, re.MULTILINE)[1]))
    assert [*re.findall("RUN (pip .*)", dockerfile), command] == blocks("The smallest install")[0].splitlines()


def test_in_ci(machine):
    [script] = blocks("In CI")
    assert machine(f"export CACHEDB=$PWD/runner.db\n{script}", is_quick=True).stderr.endswith(SERVED)
    assert any((machine.folder / ".autotune" / "ready").iterdir())


def test_inside_a_wheel(machine):
    table, code = blocks("Inside a wheel")
    (package := machine.folder / "project" / "mylib").mkdir(parents=True)
    (package.parent / "pyproject.toml").write_text(f'[project]\nname = "mylib"\nversion = "1"\n{table}')
    (package / "__init__.py").write_text(code)
    shutil.copy(machine.folder / "records.autotune", package)
    machine("pip install ./project")
    code = "import mylib, app, autotune; print(autotune.stats()['similar'])"
    assert machine(f'python -c "{code}"', is_quick=True).stdout == "1\n"


def test_with_no_compiler(machine):
    fill, run = blocks("With no compiler")
    machine(fill, is_quick=True)
    (machine.folder / "shipped").mkdir()
    for name in ("app.py", "records.autotune"):
        shutil.copy(machine.folder / name, machine.folder / "shipped")
    shutil.move(machine.folder / "kernels", machine.folder / "shipped")
    machine("python -c 'import numpy, os; os.rename(numpy.__path__[0], numpy.__path__[0] + \"_\")'")
    (machine.folder / "shipped" / "app.py").write_text(APP_WITHOUT_NUMPY)
    try:  # it has a new home, and can neither compile nor check
        path = f"PATH={machine.folder}/env/bin"
        done = machine(f"cd shipped; export {path} AUTOTUNE_HOME=$PWD/home AUTOTUNE_THREADS=3\n{run}")
    finally:
        [hidden] = machine.folder.glob("env/lib/*/site-packages/numpy_")
        hidden.rename(hidden.with_name("numpy"))
    assert done.stderr == SERVED
