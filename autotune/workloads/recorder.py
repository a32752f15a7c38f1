"""The capture hook inside a user's program: it tells the producer of every kernel that runs."""

from __future__ import annotations

import contextlib
import dataclasses
import os

from autotune.compiler import version
from autotune.db import wire
from autotune.errors import AutotuneError, UsageError
from autotune.system import relay
from autotune.types import Sighting

RELAY_VARIABLE, DEVICE_VARIABLE = "AUTOTUNE_CAPTURE_RELAY", "AUTOTUNE_CAPTURE_DEVICE"
_REPLY_S = 60.0


def start(address: str) -> None:
    try:
        version.require_supported()
    except AutotuneError as error:
        refuse(address, error)
        return
    from autotune.compiler import capture, origins

    with contextlib.suppress(OSError, ValueError):
        relay.ask(address, {"tinygrad": dataclasses.astuple(version.installation())}, _REPLY_S)
    if (kind := os.environ.get(DEVICE_VARIABLE, "CPU")) != "CPU":
        capture.stand_in(kind)
    capture.keep_beam_from_searching()
    origins.start_recording()
    capture.watch(lambda sightings: report(address, sightings))


def refuse(address: str, error: AutotuneError) -> None:
    relay.ask(address, {"error": str(error), "usage": isinstance(error, UsageError)}, _REPLY_S)


def report(address: str, sightings: list[Sighting]) -> None:
    with contextlib.suppress(OSError, ValueError):  # a process that outlives its capture just goes on
        relay.ask(address, {"sightings": [wire.pack(seen) for seen in sightings]}, _REPLY_S)
