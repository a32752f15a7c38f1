import shutil
import subprocess
import sys

import pytest

from autotune import AutotuneError
from autotune.db.connection import Connection
from tests.support import DUMMY, SAMPLES, RedisServer, free_port


def one_line(result):
    assert result.stdout == ""
    [line] = result.messages
    return line


@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        (("tune", "--model", "gpt9"), 2, "unknown model 'gpt9'; choose from bert"),
        (("tune", *DUMMY, "--device", "TPU"), 2, "unknown device 'TPU'"),
        (("worker", "--device", "NULL"), 2, "unknown device 'NULL'"),
        (("submit", *DUMMY, "--strategy", "luck"), 2, "unknown strategy 'luck'"),
        (("submit", *DUMMY, "--budget", "soon"), 2, "malformed budget 'soon'"),
        (("submit", *DUMMY, "--dtype", "int3"), 2, "unknown dtype 'int3'"),
        (("submit", *DUMMY, "--batch-size", "0"), 2, "--batch-size"),
        (("submit", *DUMMY, "--seq-len", "8"), 2, "dummy has no sequence length"),
        (("submit", "--model", "bert", "--seq-len", "513"), 2, "at most 512 tokens"),
        (("submit", *DUMMY, "--train"), 2, "dummy has no training step"),
        (("submit", "--model", "bert", "--train", "--optimizer", "sgd"), 2, "bert trains with lamb"),
        (("submit", "--onnx", "absent.onnx"), 2, "there is no file absent.onnx"),
        (("submit", *DUMMY, "--shape", "x=1"), 2, "--shape goes with --onnx"),
        (("store", "export", "out"), 1, "no record matches"),
        (("store", "prune", "--older-than", "6M"), 2, "write 6mo for months"),
        (("tune", "--", "no-such-program"), 1, "cannot run no-such-program"),
        (("submit",), 2, "name one workload"),
        (("submit", *DUMMY, "--", "true"), 2, "name one workload"),
        (("submit", "--dtype", "float16", "--", "true"), 2, "--dtype goes with --model"),
        (("status", "--redis", "localhost:6379"), 2, "malformed Redis URL"),
        (("status", "--redis", "redis://127.0.0.1:port"), 2, "malformed Redis URL"),
        (("status", "--redis", "redis://127.0.0.1:1?colour=red"), 2, "malformed Redis URL"),
        (("run", "--redis", "http://127.0.0.1", "--", "true"), 2, "malformed Redis URL"),
        (("run", "--stats", "no/such/folder/stats.json", "--", "true"), 2, "--stats"),
        (("submit", "--", sys.executable, "-c", "1 / 0"), 1, "exit code 1: ZeroDivisionError"),
        (("submit", "--", sys.executable, "-c", "import tinygrad"), 1, "ran no kernel"),
        (("submit", "--", "no-such-program"), 1, "cannot run no-such-program"),
        (("report", "nope"), 1, "no submission 'nope'"),
        (("cancel", "nope"), 1, "no submission 'nope'"),
        (("worker", "--device", "CL:9"), 1, "device CL:9 does not open"),
        (("compare", *DUMMY, "--methods", "raw,luck"), 2, "unknown method 'luck'"),
        (("compare", *DUMMY, "--kernel", "1"), 2, "has kernels 0 to 0"),
        (("submit", *DUMMY, "--priority", "0"), 2, "the priority must be a whole number from 1"),
        (("submit", *DUMMY, "--strategy", "rl", "--checkpoint", __file__), 1, "not a whole safetensors file"),
        (
            ("submit", *DUMMY, "--checkpoint", SAMPLES / "1" / "policy.safetensors"),
            2,
            "with the strategy rl",
        ),
        (("policy", "evaluate", *DUMMY, "--checkpoint", "absent"), 1, "absent: No such file"),
        (("policy", "train"), 2, "name what to learn from"),
        (("policy", "train", *DUMMY, "--learning-rate", "fast"), 2, "learning_rate must be a number"),
        (("policy", "train", *DUMMY, "-o", "no/such/policy"), 2, "there is no folder no/such"),
        (("worker", "--device", "TPU:all"), 2, "unknown device 'TPU'"),
        (("tuen",), 2, "No such command"),
    ],
)
def test_bad_input_gets_one_clear_line(cli, args, code, cause):
    assert cause in one_line(cli(*args, code=code))


@pytest.mark.parametrize("args", [("submit", *DUMMY), ("tune", *DUMMY), ("worker",), ("status",), ("store", "ls")])
def test_an_unreachable_redis_is_named_without_its_password(cli, args):
    result = cli(*args, "--redis", f"redis://:hunter2@127.0.0.1:{free_port()}", code=1)
    assert "cannot reach Redis at redis://***@127.0.0.1" in one_line(result)
    assert "hunter2" not in result.stderr


def test_a_password_is_used_and_a_wrong_one_is_named(cli, tmp_path):
    with RedisServer(tmp_path / "server", "--requirepass", "right") as server:
        assert cli.json("status", "--redis", server.url.replace("//", "//:right@")) == []
        assert "password" in one_line(cli("status", "--redis", server.url.replace("//", "//:wrong@"), code=1))


def test_a_full_redis_is_named(server, cli):
    server.client.config_set("maxmemory", 1)
    assert "is full" in one_line(cli("submit", *DUMMY, code=1))


def test_a_missing_compiler_comes_with_the_command_that_installs_it(cli):
    assert "install it with:" in one_line(cli("tune", *DUMMY, env={"CC": "no-such-clang", "CCACHE": "0"}, code=1))


def test_a_missing_redis_server_comes_with_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name, **_: name if name == "apt-get" else None)
    with pytest.raises(AutotuneError, match=r"redis-server was not found.*apt-get install redis-server"):
        Connection()


def test_doctor_passes_here_and_names_what_is_broken(cli):
    def statuses(*args, **options):
        return {check["name"]: check["status"] for check in cli.json("doctor", *args, **options)}

    assert statuses() == dict.fromkeys(("versions", "redis", "compiler", "device"), "ok")
    broken = statuses("--redis", f"redis://127.0.0.1:{free_port()}", env={"CC": "true"}, code=1)
    assert broken == {"versions": "ok", "redis": "failed", "compiler": "failed", "device": "failed"}


@pytest.mark.parametrize("use", ["autotune.cli.main()", "autotune.enable()", "autotune.Producer"])
def test_windows_is_told_to_use_wsl(use):
    posix_only = "dict.fromkeys(['resource', 'fcntl', 'pwd', 'termios'])"
    code = f"import sys, click; sys.modules.update({posix_only}); sys.platform = 'win32'; import autotune.cli; {use}"
    done = subprocess.run([sys.executable, "-c", code, "doctor"], capture_output=True, text=True)
    assert done.returncode == 1 and "install WSL" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr or "main" not in use
