"""What this machine's checks of new binaries have found, so that each binary is checked once."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from autotune import settings
from autotune.db import wire
from autotune.errors import FormatError
from autotune.system import cache_folder, files
from autotune.types import CHECK_VERSION, Candidate, Kernel, Target, digest

MOST_BYTES = 32 << 20  # beyond this, the results that were used longest ago are forgotten


@dataclass(frozen=True)
class CheckResult:
    FORMAT: ClassVar[int] = 1

    wrong: str  # why, or "" if it was right


def name(kernel: Kernel, target: Target, driver: str, binary: str, candidate: Candidate) -> str:
    """All that a result depends on. The candidate stands for the launch sizes, which a card's binary leaves out."""
    hardware = target.instructions or target.model
    return digest(kernel.key, target.device, hardware, target.flags, driver, binary, str(candidate), CHECK_VERSION)


def read(name: str) -> str | None:
    """Why the binary is wrong, or "" if it is right. None if it has not been checked."""
    with contextlib.suppress(OSError, FormatError):
        cache_folder.mark_used(path := _folder() / name)
        return wire.unpack(CheckResult, path.read_bytes()).wrong
    return None


def write(name: str, wrong: str) -> None:
    with contextlib.suppress(OSError):  # a home that cannot be written only costs the next start a check
        files.write_atomically(_folder() / name, wire.pack(CheckResult(wrong)), make_folder=True)
        _tidy_once(_folder())


def _folder() -> Path:
    return settings.home() / "checks"


@functools.cache
def _tidy_once(folder: Path) -> None:
    cache_folder.forget_least_used(folder, MOST_BYTES)
