"""Run a program under the capture hook, until it ends, its time is up or the user stops it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

from autotune.db import wire
from autotune.errors import AutotuneError, UsageError, one_line
from autotune.model.target import Target
from autotune.model.workload import Sighting
from autotune.system import scripts, tools
from autotune.system.processes import describe_exit
from autotune.system.relay import Relay
from autotune.workloads import recorder, warm_ups
from autotune.workloads.tally import Tally

_FIRST_PROGRESS_S, _PROGRESS_EVERY_S = 3.0, 5.0
_GRACE_S = 3.0  # after each signal, before a harder one


class Audience(Protocol):
    """Whoever started the capture from a command line."""

    def progress(self, name: str, seconds: float, kernels: int) -> None: ...

    def waiting_for_jits(self, name: str, longest_s: float) -> None:
        """Its time is up, but a TinyJit has not reached its steady state."""

    def stopped_too_soon(self, name: str) -> None:
        """It is stopped all the same."""

    def interrupted(self, name: str, kernels: int) -> None:
        """Ctrl-C has stopped the program. Return to go on with what it ran, or raise."""


audience: ContextVar[Audience | None] = ContextVar("audience", default=None)


async def watch(
    tally: Tally, words: Sequence[str], name: str, settings: Mapping[str, str], limit_s: float | None = None
) -> None:
    """The program's output goes to our stderr. Its errors are kept in a file if it fails."""
    problems: list[AutotuneError] = []
    warming = warm_ups.WarmUps()

    def answer(request: dict[str, Any]) -> None:
        tally.add(wire.unpack(Sighting, packed) for packed in request.get("sightings", ()))
        if "tinygrad" in request and not tally.kernels:
            tally.tinygrad = tuple(request["tinygrad"])
        if "script" in request and not tally.kernels:
            tally.script = request["script"]
        if "target" in request:
            tally.origin = wire.unpack(Target, request["target"])
        if "count_as" in request:
            tally.count_as = request["count_as"]
        if "jit" in request:
            warming.note(request["jit"], request["state"])
        if "error" in request:
            problems.append((UsageError if request["usage"] else AutotuneError)(request["error"]))

    descriptor, log = tempfile.mkstemp(prefix="autotune-capture-", suffix=".log")
    code, user = 0, audience.get()
    try:
        with Relay(recorder.RELAY_VARIABLE, answer) as relay, _ctrl_c(is_ours=user is not None) as interrupted:
            environment = tools.program_environment() | relay.environment() | dict(settings)
            try:
                process = await asyncio.create_subprocess_exec(
                    *tools.locate(words, environment), stdout=2, stderr=descriptor, env=environment
                )
            except OSError as error:
                program = scripts.shown_program(words[0])
                raise AutotuneError(f"cannot run {program}: {error.strerror or one_line(error)}") from None
            try:
                await _wait(process, interrupted, limit_s, name, tally, warming)
                if user and warming.unfinished and (process.returncode is None or interrupted.is_set()):
                    user.stopped_too_soon(name)
                if process.returncode is None:
                    await _stop(process.pid)
                elif not interrupted.is_set():
                    code = process.returncode
            finally:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
    finally:
        os.close(descriptor)
        if not code:
            os.unlink(log)
        else:
            _hide_arguments(Path(log), words)
    if problems:
        raise problems[0]
    if user and interrupted.is_set():
        user.interrupted(name, tally.kernels)
    if code:
        raise AutotuneError(await asyncio.to_thread(_explain_failure, name, code, Path(log)))


async def _wait(
    process: asyncio.subprocess.Process,
    interrupted: asyncio.Event,
    limit_s: float | None,
    name: str,
    tally: Tally,
    warming: warm_ups.WarmUps,
) -> None:
    async def show_progress(user: Audience) -> None:
        start = time.monotonic()
        await asyncio.sleep(_FIRST_PROGRESS_S)
        while True:
            user.progress(name, time.monotonic() - start, tally.kernels)
            await asyncio.sleep(_PROGRESS_EVERY_S)

    endings = [asyncio.create_task(process.wait()), asyncio.create_task(interrupted.wait())]
    others = [asyncio.create_task(show_progress(user))] if (user := audience.get()) else []
    try:
        await asyncio.wait(endings, timeout=limit_s, return_when=asyncio.FIRST_COMPLETED)
        end = time.monotonic() + warm_ups.LONGEST_WAIT_S
        if user and warming.is_worth_a_wait and not any(each.done() for each in endings):
            user.waiting_for_jits(name, warm_ups.LONGEST_WAIT_S)
        while warming.is_worth_a_wait and time.monotonic() < end and not any(each.done() for each in endings):  # noqa: ASYNC110 - another thread hears of the JITs
            await asyncio.sleep(0.05)
    finally:
        for task in (*endings, *others):
            task.cancel()


@contextlib.contextmanager
def _ctrl_c(is_ours: bool) -> Iterator[asyncio.Event]:
    pressed, loop = asyncio.Event(), asyncio.get_running_loop()
    with contextlib.ExitStack() as undo:
        if is_ours and signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            before = signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(pressed.set))
            undo.callback(signal.signal, signal.SIGINT, before)
        yield pressed


async def _stop(pid: int) -> None:
    """End a program and every process that it started."""
    import psutil

    def living(processes: set[psutil.Process]) -> set[psutil.Process]:
        found = set()
        for each in processes:
            with contextlib.suppress(psutil.Error):
                if each.is_running() and each.status() != psutil.STATUS_ZOMBIE:
                    found |= {each, *each.children(recursive=True)}
        return found

    try:
        family = {psutil.Process(pid)}
    except psutil.NoSuchProcess:
        return
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        for each in (family := living(family)):
            with contextlib.suppress(psutil.Error):
                each.send_signal(number)
        end = time.monotonic() + _GRACE_S
        while (family := living(family)) and time.monotonic() < end:  # noqa: ASYNC110 - they are not our children
            await asyncio.sleep(0.05)


def _hide_arguments(log: Path, words: Sequence[str]) -> None:
    errors = log.read_bytes().decode(errors="surrogateescape")
    log.write_bytes(scripts.without_arguments(errors, words).encode(errors="surrogateescape"))


def _explain_failure(name: str, code: int, log: Path) -> str:
    errors = log.read_text(errors="replace").strip()
    if not errors:
        log.unlink()
        return f"{name} failed with {describe_exit(code)}"
    if "No such file or directory: 'clang'" in errors or "no usable devices" in errors:
        tools.require("clang")
    return f"{name} failed with {describe_exit(code)}: {errors.splitlines()[-1].strip()[:200]} (more in {log})"
