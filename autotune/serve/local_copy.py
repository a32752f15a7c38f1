"""The local copy of the records that this machine has used, for when Redis is away. It may always be deleted."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from autotune import settings
from autotune.model.record import Record
from autotune.store import readable
from autotune.system import files


def read(kernel: str) -> dict[str, bytes]:
    """The kernel's records, by target key."""
    found = {}
    with contextlib.suppress(OSError):
        for target in os.listdir(_folder()):
            with contextlib.suppress(OSError):
                found[target] = (_folder() / target / kernel).read_bytes()
    return found


def update(kernel: str, stored: Mapping[str, bytes], used: Collection[str]) -> None:
    """Copy the records of the `used` targets, and delete each other copy that is no longer what the store holds.

    If the home cannot be written, no copy is kept.
    """
    copies = read(kernel)
    for target in {*copies, *used}:
        with contextlib.suppress(OSError):
            if copies.get(target) == stored.get(target):
                continue
            if target in used and target in stored:
                files.write_atomically(_folder() / target / kernel, stored[target], make_folder=True)
            else:
                (_folder() / target / kernel).unlink()


def forget(record: Record) -> None:
    """Delete the copy of this record's kernel and target, if it holds the same opts."""
    if (copied := readable(Record, read(record.kernel).get(record.target.key))) and copied.opts == record.opts:
        (_folder() / record.target.key / record.kernel).unlink(missing_ok=True)


def _folder() -> Path:
    return settings.home() / "records"
