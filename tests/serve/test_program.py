"""A program under `autotune run` gets the signals, and gives the exit code, that it would without it."""

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import eventually, program

AUTOTUNE = str(Path(sys.executable).with_name("autotune"))


class Listener:
    """tests/programs/signals.py under `autotune run`."""

    def __init__(self, cli):
        self.run = cli.start("run", "--", *program("signals.py"))
        self.pid = int(self.run.stdout.readline())
        children = Path(f"/proc/{self.run.pid}/task/{self.run.pid}/children")
        [self.witness] = eventually(lambda: set(map(int, children.read_text().split())) - {self.pid})

    def next(self):
        return self.run.stdout.readline().strip()

    def rest(self):
        """What is still on its way. A marker can overtake a signal that is pending beside it, so two are sent."""
        names = []
        for _ in range(2):
            self.run.send_signal(signal.SIGRTMIN)
            names += iter(self.next, "SIGRTMIN")
        self.run.send_signal(signal.SIGUSR2)
        assert self.run.wait(30) == 0
        return names


@pytest.fixture
def listener(cli):
    return Listener(cli)


def test_a_signal_to_the_process_group_arrives_once_and_a_later_one_to_run_still_arrives(listener):
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGWINCH):
        os.killpg(listener.run.pid, number)
        assert listener.next() == number.name
    listener.run.send_signal(signal.SIGRTMIN)  # the kernel would merge a second SIGTERM with one that is still pending
    assert listener.next() == "SIGRTMIN"
    listener.run.terminate()
    assert listener.rest() == ["SIGTERM"]


def test_a_signal_to_each_process_of_the_job_arrives_once(listener):
    """As systemd and Slurm send it."""
    for pid in (listener.witness, listener.pid, listener.run.pid):
        os.kill(pid, signal.SIGTERM)
    assert listener.rest() == ["SIGTERM"]


def test_a_signal_to_run_alone_arrives(listener):
    for name in ("TERM", "INT", "QUIT", "HUP", "USR1", "ALRM", "XCPU", "WINCH", "ABRT", "RTMAX"):
        listener.run.send_signal(signal.Signals[f"SIG{name}"])
        assert listener.next() == f"SIG{name}"
    assert listener.rest() == []


def test_signals_still_arrive_without_the_witness(listener):
    os.kill(listener.witness, signal.SIGKILL)
    listener.run.terminate()
    assert listener.rest() == ["SIGTERM"]


def test_killing_run_leaves_no_process(listener):
    processes = [os.pidfd_open(pid) for pid in (listener.pid, listener.witness)]
    listener.run.kill()
    for process in processes:
        assert select.select([process], [], [], 60)[0]
        os.close(process)


@pytest.mark.parametrize("name", ["INT", "KILL", "PIPE"])
def test_run_dies_of_the_program_s_signal_once_it_has_reported(cli, name):
    result = cli.run("sh", "-c", f"kill -{name} $$", code=-signal.Signals[f"SIG{name}"])
    assert (result.stats["hits"], result.stderr) == (0, "autotune: 0 of 0 kernels hit\n")


def test_ctrl_c_ends_a_shell_s_loop():
    loop = f'for i in 1 2; do "{AUTOTUNE}" run -- sh -c "echo $i; exec sleep 20"; done'
    with subprocess.Popen(["bash", "-c", loop], stdout=subprocess.PIPE, start_new_session=True) as shell:
        shell.stdout.readline()
        os.killpg(shell.pid, signal.SIGINT)
        assert (shell.stdout.read(), shell.wait()) == (b"", -signal.SIGINT)


def test_an_ignored_signal_stays_ignored():
    command = ["nohup", AUTOTUNE, "run", "--", "sh", "-c", "kill -HUP $$; exit 7"]
    assert subprocess.run(command, capture_output=True).returncode == 7


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", "--stats /dev/full", ""])
def test_output_that_cannot_be_written_leaves_the_exit_code_alone(tmp_path, redirection):
    reader, broken_pipe = os.pipe()
    os.close(reader)
    line = f'"{AUTOTUNE}" run --stats stats.json {redirection} -- sh -c "exit 7"'
    assert subprocess.run(line, shell=True, cwd=tmp_path, stderr=broken_pipe).returncode == 7
    os.close(broken_pipe)
    assert "--stats" in redirection or json.loads((tmp_path / "stats.json").read_text())["hits"] == 0


def test_a_command_that_cannot_start_gets_a_shell_s_exit_code(cli):
    assert "cannot run no-such-program" in cli("run", "--", "no-such-program", code=127).stderr
    assert "Permission denied" in cli("run", "--", __file__, code=126).stderr
