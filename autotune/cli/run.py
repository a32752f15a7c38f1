"""`autotune run`."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import TextIO, cast

import click

from autotune import settings
from autotune.cli import options, terminal
from autotune.errors import UsageError
from autotune.serve import run as job
from autotune.serve.options import Options
from autotune.system import scripts
from autotune.system.user_program import end_like

NOT_COVERED = 3


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--stats", "stats_path", metavar="FILE", help="Write what hit and missed, as JSON.")
@click.option("--store", metavar="FILE", multiple=True, help="Read an exported file, with no Redis. May be repeated.")
@click.option("--submit-misses", is_flag=True, help="Send the kernels that have no record to the fleet.")
@click.option("--name", metavar="NAME", help="With --submit-misses: their workload's name. Default: misses of SCRIPT.")
@click.option("--live", is_flag=True, help="Take up new records while it runs.")
@click.option("--nearby", is_flag=True, help="On a miss, refit the record of the same layer at another size.")
@click.option("--threads", metavar="N", help="For CPU kernels. By default, every core that the program may use.")
@click.option("--exact", is_flag=True, help="Use no instant kernel, and no record of a similar CPU or compiler.")
@click.option("--require", metavar="90%", help="Exit with 3 if less of its time ran on searched records.")
@options.redis
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND ...")
def run(
    stats_path: str | None,
    name: str | None,
    store: tuple[str, ...],
    threads: str | None,
    require: str | None,
    url: str | None,
    command: tuple[str, ...],
    **switches: bool,
) -> int:
    """Run any program on tuned or instant kernels. It gets this command's signals, and this command ends as it does."""
    required = 0.0 if require is None else settings.share(require)
    if count := settings.threads(threads):
        os.environ[settings.THREADS_VARIABLE] = str(count)
    if name is not None:
        if not switches["submit_misses"]:
            raise UsageError("--name goes with --submit-misses")
        from autotune.db import workload_names

        os.environ[workload_names.NAME_VARIABLE] = workload_names.checked(name)
    stats = None if stats_path is None else _open_stats(stats_path, store)
    try:
        ending = job.run(command, url, store, Options(**switches), _say)
    except OSError as error:
        _say(f"cannot run {scripts.shown_program(command[0])}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
    if stats:
        try:
            _write_line(stats, json.dumps(ending.stats))
        except OSError as error:
            _say(f"cannot write {stats.name}: {error.strerror}")
    if ending.summary:
        _say(ending.summary)
    if ending.code == 0 and (covered := ending.stats["covered"]) < required:
        from autotune.serve.usage import percent

        _say(f"only {percent(covered)} of the time ran on searched records, and {required * 100:g}% is required")
        return NOT_COVERED
    end_like(ending.code)


def _open_stats(path: str, store_files: tuple[str, ...]) -> TextIO:
    """Opening empties the file, so it waits until the command line has been found right."""
    if os.path.isfile(path) and any(os.path.exists(each) and os.path.samefile(each, path) for each in store_files):
        raise UsageError(f"--stats would overwrite {path}, which --store reads")
    try:
        return cast(TextIO, click.open_file(path, "w"))
    except OSError as error:
        raise UsageError(f"cannot write {path}, for --stats: {error.strerror}") from None


def _say(text: str) -> None:
    """Print a line to stderr. If stderr is closed, full or a broken pipe, that must not change the exit code."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            _write_line(sys.stderr, f"autotune: {terminal.printable(text)}")


def _write_line(file: TextIO, text: str) -> None:
    """Write without Python's buffer. Python would retry a failed write at exit, and change the exit code to 120."""
    os.write(file.fileno(), f"{text}\n".encode())
