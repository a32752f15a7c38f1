"""Whatever is stored in Redis reaches a terminal as text."""

import contextlib
import os
import pty
import subprocess
import sys
from dataclasses import replace

import pytest

from autotune.cli import terminal
from autotune.model.record import Verdict
from autotune.model.submission import Search, Terms
from autotune.producer import enqueue
from tests.support import HARDWARE, matmul, record_of, workload_of

TITLE = "\x1b]0;title\x07"  # sets the window's title
SPELLED = r"\x1b]0;title\x07"


def in_a_terminal(*args):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "300"}
    shown = b""
    with subprocess.Popen([sys.executable, *args], stdin=theirs, stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux's way to say that the other end has closed
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
    os.close(ours)
    return shown.decode()


@pytest.mark.parametrize("command", ["status", "report {id}", "store show"])
def test_stored_names_labels_hosts_and_targets_are_spelled_out(store, command):
    workload = replace(workload_of(matmul()), name=TITLE, refused=(TITLE,))
    submission = enqueue(store, workload, None, Terms(Search()))
    record = record_of(workload.entries[0].kernel, replace(HARDWARE, model=TITLE), Verdict.DEFAULT, (), 1.0, 1.0)
    assert store.replace_record(replace(record, label=TITLE, host=TITLE), b"")
    shown = in_a_terminal("-m", "autotune", *command.format(id=submission).split())
    assert (SPELLED in shown, "\x1b]" in shown) == (True, False)


def test_logs_and_the_progress_bar_are_spelled_out_and_the_bar_still_draws():
    code = f"""
import logging, click
from autotune.cli import logs, output, terminal
terminal.escape_all_output()
with logs.logged("text", "worker"), output.live_line() as show:
    logging.warning("log " + {TITLE!r})
    show("bar " + {TITLE!r}, 0.5)
    click.echo("note " + {TITLE!r}, err=True)
"""
    shown = in_a_terminal("-c", code)
    assert all(f"{kind} {SPELLED}" in shown for kind in ("log", "bar", "note"))
    assert ("\x1b[" in shown, "\x1b]" in shown, r"\x1b[" in shown) == (True, False, False)


def test_only_what_a_terminal_would_obey_is_spelled_out():
    assert terminal.printable("é 模\t\n\r\x08\x9b\u202e\udcff") == "é 模\t\n" + r"\r\x08\x9b\u202e\udcff"
