"""What this machine's checks of new binaries have found, so that each binary is checked once.

A pass is also noted in tinygrad's compile cache, beside the binary. A program that is shipped with that cache then
stays tuned on a machine that can neither compile nor check.
"""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from autotune import settings
from autotune.compiler.device import notes
from autotune.db import wire
from autotune.errors import FormatError
from autotune.model.kernel import Kernel
from autotune.model.record import CHECK_VERSION
from autotune.model.target import Target
from autotune.model.text import digest
from autotune.system import cache_folder, files

MOST_BYTES = 32 << 20  # beyond this, the results that were used longest ago are forgotten
_PASSED = "passed"


@dataclass(frozen=True)
class CheckResult:
    FORMAT: ClassVar[int] = 1

    wrong: str  # why, or "" if it was right


def name(kernel: Kernel, target: Target, driver: str, binary: str) -> str:
    """All that a result depends on."""
    names_its_instructions = target.device == "CPU" and "native" not in target.arch.split(",")
    hardware = target.arch if names_its_instructions else target.instructions or target.model
    return digest(kernel.key, target.device, hardware, target.flags, driver, binary, CHECK_VERSION)


def read(name: str) -> str | None:
    """Why the binary is wrong, or "" if it is right. None if it has not been checked."""
    with contextlib.suppress(OSError, FormatError):
        cache_folder.mark_used(path := _folder() / name)
        if not (wrong := wire.unpack(CheckResult, path.read_bytes()).wrong):
            notes.write(name, _PASSED)
        return wrong
    return "" if notes.read(name) == _PASSED else None


def write(name: str, wrong: str) -> None:
    if not wrong:
        notes.write(name, _PASSED)
    with contextlib.suppress(OSError):  # a home that cannot be written only costs the next start a check
        files.write_atomically(_folder() / name, wire.pack(CheckResult(wrong)), make_folder=True)
        _tidy_once(_folder())


def _folder() -> Path:
    return settings.home() / "checks"


@functools.cache
def _tidy_once(folder: Path) -> None:
    cache_folder.forget_least_used(folder, MOST_BYTES)
