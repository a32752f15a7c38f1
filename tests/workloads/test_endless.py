"""Capturing programs that never end."""

import asyncio
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.cli.capturing import CaptureAudience
from autotune.workloads import warm_ups, watching
from autotune.workloads.capture import Command, capture
from tests.support import PROGRAMS, eventually, processes_of, program


@pytest.mark.slow
def test_a_program_that_ignores_signals_is_stopped_with_its_children_and_its_kernels_kept(tmp_path, home, monkeypatch):
    flag = tmp_path / "running"
    wait = asyncio.wait

    async def until_it_runs(tasks, **options):
        assert options.pop("timeout") == 30  # counted here from when the program is under way, however slow the machine
        await asyncio.to_thread(eventually, flag.exists)
        return await wait(tasks, timeout=0.1, **options)

    monkeypatch.setattr(asyncio, "wait", until_it_runs)
    monkeypatch.setattr(watching, "_GRACE_S", 0.2)
    words = "sh", "-c", '"$@"; true', "sh", *program("endless.py", flag, "stubborn")
    [entry] = asyncio.run(capture(Command(words, limit_s=30), None)).entries
    assert (entry.label, entry.calls > 10) == ("matmul", True)
    assert processes_of(home) == []


def test_capture_for_submits_what_ran_and_shows_progress(server, cli, tmp_path):
    shutil.copy(PROGRAMS / "endless.py", tmp_path)  # a name is cut at 80 characters, which full paths can use up
    result = cli("submit", "--capture-for", "8s", "--", "python", "endless.py", "running")
    assert result.progress[0].startswith("capturing `endless.py`: ")
    assert len(server.client.keys("autotune:1:kernel:*")) == 1


def test_ctrl_c_offers_to_go_on_at_a_terminal_and_names_the_flag_elsewhere(server, cli, tmp_path):
    flag = tmp_path / "running"
    arguments = "submit", "--", *program("endless.py", flag)
    piped = cli.start(*arguments)
    eventually(flag.exists)
    os.killpg(piped.pid, signal.SIGINT)
    assert ("--capture-for" in piped.communicate(timeout=60)[1], piped.returncode) == (True, 130)
    assert not server.client.keys("autotune:1:kernel:*")

    flag.unlink()
    keyboard, terminal = pty.openpty()
    command = [Path(sys.executable).with_name("autotune"), *arguments]
    options = {"stdin": terminal, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as asked:
        eventually(flag.exists)
        os.killpg(asked.pid, signal.SIGINT)
        os.write(keyboard, b"y\n")
        assert ("Go on with the 1 kernels" in asked.communicate(timeout=60)[1], asked.returncode) == (True, 0)
    os.close(keyboard)
    os.close(terminal)
    assert len(server.client.keys("autotune:1:kernel:*")) == 1


@pytest.mark.parametrize(
    ("flags", "labels", "warns"), [((), ["elementwise+exp", "matmul"], False), (("once",), ["elementwise+exp"], True)]
)
def test_a_capture_goes_on_until_a_jit_reaches_its_steady_state_or_warns(
    tmp_path, monkeypatch, capsys, flags, labels, warns
):
    flag, wait = tmp_path / "go", asyncio.wait

    async def until_the_first_step(tasks, **options):
        await asyncio.to_thread(eventually, (tmp_path / "go.begun").exists)
        asyncio.get_running_loop().call_later(0.3, flag.touch)
        return await wait(tasks, **options)

    async def as_a_command():
        watching.audience.set(CaptureAudience(may_go_on=True))
        return await capture(Command(tuple(program("slow_start.py", flag, *flags)), limit_s=0.01), None)

    monkeypatch.setattr(asyncio, "wait", until_the_first_step)
    monkeypatch.setattr(warm_ups, "_LONGEST_REST_S", 0.5 if warns else 60)
    assert [entry.label for entry in asyncio.run(as_a_command()).entries] == labels
    said = capsys.readouterr().err
    assert ("going on until it has" in said, "steady state of a TinyJit" in said) == (True, warns)
