"""A program's arguments are neither stored nor shown."""

import asyncio
import re
import sys
from pathlib import Path

import pytest

import autotune
from autotune.db import workload_names
from autotune.errors import AutotuneError
from autotune.system import scripts
from autotune.workloads.capture import Command, capture
from autotune.workloads.gguf import GgufFile
from autotune.workloads.onnx import OnnxFile
from tests.support import matmul

APP = "import sys, tinygrad; print(sys.argv[1:]); (tinygrad.Tensor.empty(4) + 1).realize()"


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("python src/app.py SECRET.py", "app.py"),
        ("/opt/bin/python3.12 -u -W ignore -Xutf8 -BX pycache_prefix=SECRET app.py SECRET", "app.py"),
        ("python --check-hash-based-pycs never -- app.py", "app.py"),
        ("python -m tinygrad.llm SECRET", "tinygrad.llm"),
        ("python -Wignore -umpackage SECRET", "package"),
        ("python -c SECRET SECRET.py", ""),
        ("python -ucSECRET", ""),
        ("python - SECRET", ""),
        ("./run.sh SECRET", "run.sh"),
        ("bash run.sh SECRET", "run.sh"),
        ("sh -ec SECRET", ""),
        ("env KEY=SECRET python app.py", ""),
        ("./serve SECRET.py", ""),
    ],
)
def test_the_script_that_a_command_names(line, script):
    assert scripts.of_command(line.split()) == script
    assert "SECRET" not in f"{(command := Command(tuple(line.split())))} {command!r}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "script"),
    [
        (("env", "KEY=SECRET", "sh", "-c", "python app.py SECRET"), "app.py"),
        (("env", "python", "-m", "package", "SECRET"), "package"),
        (("python", "-c", APP, "SECRET"), "python"),
    ],
)
def test_a_launched_program_is_named_after_what_ran_its_kernels(words, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "package").mkdir()
    for name, code in {"app.py": APP, "package/__init__.py": APP, "package/__main__.py": ""}.items():
        (tmp_path / name).write_text(code)
    workload = asyncio.run(capture(Command(words), None))
    assert workload.name == workload_names.of_script(script, [workload.entries[0].kernel])


def test_arguments_reach_the_program_and_nothing_else(server, warm_cli, tmp_path, capfd):
    (tmp_path / "app.py").write_text(APP)
    first = warm_cli.json("submit", "--", "python", "app.py", "https://host/?sig=SECRET")["workload"]
    assert "SECRET" in capfd.readouterr().err
    assert re.fullmatch("app.py [0-9a-f]{8}", first)
    assert warm_cli.json("submit", "--", "python", "app.py", "other")["workload"] == first
    assert warm_cli.json("submit", "--name", "my run", "--", "python", "app.py", "SECRET")["workload"] == "my run"
    warm_cli("run", "--submit-misses", "--name", "live", "--", "python", "app.py", "SECRET")
    assert [each["workload"] for each in warm_cli.json("status")] == [first, first, "my run", "live"]
    logs = b"".join(file.read_bytes() for file in tmp_path.glob("server/**/*.aof"))
    assert first.encode() in logs and b"SECRET" not in logs


def test_a_producer_may_name_its_tensors(server):
    async def name():
        async with autotune.Producer() as producer:
            return (await (await producer.submit(matmul(), name="encoder")).report()).workload

    assert asyncio.run(name()) == "encoder"


def test_a_failure_repeats_no_argument(tmp_path):
    (app := tmp_path / "app.py").write_text("import sys; raise ValueError(sys.argv[1:] + sys.argv[1].split('='))")
    with pytest.raises(AutotuneError, match=r"`app.py` failed .*<argument 2>.*<argument 3>") as raised:
        asyncio.run(capture(Command((sys.executable, str(app), "--key=SECRET1", "a://b?SECRET2")), None))
    log = Path(re.search(r"more in (.*)\)", str(raised.value))[1]).read_text()
    assert str(app) in log and "SECRET" not in log + str(raised.value)


@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        (("submit", "--", "KEY=SECRET", "python"), 1, "cannot run KEY=..."),
        (("submit", "--", "python app.py a/SECRET"), 1, "cannot run python ..."),
        (("submit", "--", "true", "SECRET"), 1, "`true` ran no kernel"),
        (("submit", "--gguf", "https://host/a.gguf?sig=SECRET"), 2, "download it first"),
        (("submit", "--onnx", "https://host/a.onnx?sig=SECRET"), 2, "download it first"),
        (("submit", "--name", " ", "--", "true"), 2, "1 to 80 characters"),
        (("submit", "--name", "a", "--model", "dummy"), 2, "--name goes with a program"),
    ],
)
def test_errors_repeat_no_argument(server, warm_cli, args, code, cause):
    said = warm_cli(*args, code=code).stderr
    assert cause in said and "SECRET" not in said


def test_a_downloaded_file_s_name_loses_its_query():
    assert (str(GgufFile("a/m.gguf?sig=SECRET")), str(OnnxFile("m.onnx?sig=SECRET", {}))) == ("m.gguf", "m.onnx")


NAMES = (
    "app.py 0bad0bad",
    "app.py 11111111",
    "misses of app.py",
    "webapp.py 22222222",
    "exp",
    "exp 2",
    "bert 1x8 float32",
)


@pytest.mark.parametrize(
    ("text", "selected"),
    [
        ("app.py", NAMES[:3]),
        ("app.py 11111111", NAMES[1:2]),
        ("11111111", NAMES[1:2]),
        ("web", NAMES[3:4]),
        ("exp", NAMES[4:5]),
        ("bert", NAMES[6:]),
        ("bad", ()),
        ("pp.py", ()),
    ],
)
def test_what_a_text_selects(text, selected):
    assert workload_names.selected(NAMES, text) == set(selected)
