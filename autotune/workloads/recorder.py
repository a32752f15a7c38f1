"""The capture hook inside a user's program: it tells the producer of every kernel that runs."""

from __future__ import annotations

import contextlib
import dataclasses
import os

from autotune.compiler import llm_app, version
from autotune.db import wire
from autotune.errors import AutotuneError, UsageError
from autotune.model.workload import Sighting
from autotune.system import relay, scripts

RELAY_VARIABLE, DEVICE_VARIABLE = "AUTOTUNE_CAPTURE_RELAY", "AUTOTUNE_CAPTURE_DEVICE"
_REPLY_S = 60.0


def start(address: str) -> None:
    try:
        version.require_supported()
    except AutotuneError as error:
        refuse(address, error)
        return
    from autotune.compiler.kernel import capture, user_lines
    from autotune.compiler.runtime import origins

    _tell(address, {"tinygrad": dataclasses.astuple(version.installation())})
    if (kind := os.environ.get(DEVICE_VARIABLE, "CPU")) != "CPU":
        capture.stand_in(kind)
    llm_app.make_importable()
    capture.keep_beam_from_searching()
    origins.start_recording()
    user_lines.start_marking()
    is_told = False

    def on_kernels(sightings: list[Sighting]) -> None:
        nonlocal is_told
        if not is_told:
            _tell(address, {"script": scripts.of_this_process()})
        report(address, sightings)
        is_told = is_told or report_target(address)

    capture.watch(on_kernels)
    capture.watch_warm_ups(lambda jit, state: _tell(address, {"jit": f"{os.getpid()}:{jit}", "state": state}))


def refuse(address: str, error: AutotuneError) -> None:
    relay.ask(address, {"error": str(error), "usage": isinstance(error, UsageError)}, _REPLY_S)


def report(address: str, sightings: list[Sighting]) -> None:
    _tell(address, {"sightings": [wire.pack(seen) for seen in sightings]})


def count_as(address: str, runs: int) -> None:
    """From now on, each run of a kernel stands for this many."""
    _tell(address, {"count_as": runs})


def report_target(address: str) -> bool:
    """Returns whether there was one to report."""
    from autotune.compiler.device import target

    if found := target.of_program():
        _tell(address, {"target": wire.pack(found)})
    return found is not None


def _tell(address: str, news: dict[str, object]) -> None:
    with contextlib.suppress(OSError, ValueError):  # a process that outlives its capture just goes on
        relay.ask(address, news, _REPLY_S)
