"""The README's commands as a new user runs them: with no variable of tinygrad's or ours, and no shortcut."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import PROGRAMS, ROOT, RedisServer, eventually

APP = "python", PROGRAMS / "layer.py"
pytestmark = pytest.mark.slow


class Machine:
    """An empty home, with clang and redis-server on the PATH."""

    def __init__(self, folder, *paths):
        (tools := folder / "tools").mkdir()
        for name in ("clang", "redis-server"):
            (tools / name).symlink_to(shutil.which(name))
        path = os.pathsep.join(map(str, (*paths, tools, "/usr/bin", "/bin")))
        self.folder, self.env = folder, {"HOME": str(folder), "PATH": path, "LANG": "C.UTF-8"}

    def start(self, *command, **env):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(list(map(str, command)), cwd=self.folder, env=self.env | env, text=True, **pipes)

    def __call__(self, *command, code=0, **env):
        out, err = (process := self.start(*command, **env)).communicate(timeout=300)
        assert (process.returncode, "Traceback" in err) == (code, False), err
        return out, err


def is_searched(report):
    kernels = [kernel for target in report["targets"] for kernel in target["kernels"]]
    return report["state"] == "done" and report["trials"] > 0 and not any(each["reason"] for each in kernels)


def test_the_checkout_s_script_tunes_a_model(tmp_path):
    out, _ = Machine(tmp_path)(ROOT / "scripts" / "autotune", "tune", "--model", "dummy", "--budget", "1s", "--json")
    assert is_searched(json.loads(out))


@pytest.fixture(scope="module")
def wheel_environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "autotune", folder / "source" / "autotune", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    pip = sys.executable, "-m", "pip", "--python", folder / "env" / "bin" / "python"
    usual = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([*pip, "install", "--quiet", "--no-compile", folder / "source"], env=usual, check=True)
    return folder / "env" / "bin"


def test_a_wheel_in_a_new_environment_does_every_job(tmp_path, wheel_environment):
    machine = Machine(tmp_path, wheel_environment)
    assert str(ROOT) not in machine("python", "-c", "import autotune; print(autotune.__file__)")[0]
    assert "smallest kernel takes" in machine("autotune", "doctor")[0]
    assert is_searched(json.loads(machine("autotune", "tune", "--budget", "1s", "--json", "--", *APP)[0]))
    assert "2 of 2 kernels hit" in machine("autotune", "run", "--", *APP)[1]
    assert not list(wheel_environment.parent.glob("lib/*/site-packages/scipy"))
    [refusal] = machine("autotune", "ranker", "fit", code=1)[1].splitlines()
    assert refusal.endswith(f"run: {wheel_environment / 'python'} -m pip install lightgbm")

    with RedisServer(tmp_path / "fleet") as server:
        url = {"AUTOTUNE_REDIS_URL": server.url}
        worker = machine.start("autotune", "worker", **url)
        try:
            eventually(lambda: server.client.exists("autotune:1:workers"))
            report = machine("autotune", "submit", "--wait", "--budget", "1s", "--json", "--", *APP, **url)[0]
        finally:
            worker.terminate()
            worker.communicate(timeout=30)
        assert is_searched(json.loads(report)) and not json.loads(report)["caution"]
        assert "2 of 2 kernels hit" in machine("autotune", "run", "--", *APP, **url)[1]


def test_the_variables_of_a_user_who_runs_beam_change_no_command(tmp_path):
    machine, habits = Machine(tmp_path, Path(sys.executable).parent), {"BEAM": "2", "JITBEAM": "2", "DEBUG": "2"}
    assert is_searched(json.loads(machine("autotune", "tune", "--budget", "0.1s", "--json", "--", *APP, **habits)[0]))
    assert json.loads(machine("autotune", "store", "export", "--tinygrad-cache", "--json", **habits)[0])[0]["records"]
