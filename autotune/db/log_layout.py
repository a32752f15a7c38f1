"""The files of the embedded Redis's append-only log, kept in a form that every Redis from 6.2 on, and Valkey, reads.

PATH decides which server runs, so it can change from one command to the next. Two things differ between them:
- A snapshot at the start of the log is read only by the release that wrote it, and later ones. So the log holds plain
  commands, and one that has a snapshot is rewritten by the first server that can read it.
- Redis 6 keeps one file. Later releases move that file into a folder of parts, which Redis 6 does not see.
"""

from __future__ import annotations

import os
import re
import shutil
import time
from pathlib import Path

from autotune.errors import FormatError

ONE_FILE, PARTS_FOLDER = "appendonly.aof", "appendonlydir"
_MANIFEST = "appendonly.aof.manifest"
_JOINED, _DISCARDED = "appendonly.joined", "discarded-parts"  # while parts are joined
_SNAPSHOT = re.compile(rb"(REDIS|VALKEY)\d+(?:.{1,9}-ver.(\d+\.\d+))?", re.DOTALL)


def is_in_parts(folder: Path) -> bool:
    return bool(_parts(folder))


def files(folder: Path) -> list[Path]:
    """The log's files, oldest first. Only the newest is appended to."""
    return [path for path in _parts(folder) or [folder / ONE_FILE] if path.exists()]


def snapshot_writer(folder: Path) -> str | None:
    """The server whose snapshot the log starts with, as in `Redis 8.8`. None if it holds only commands."""
    for path in files(folder)[:1]:
        with path.open("rb") as file:
            if found := _SNAPSHOT.match(file.read(64)):
                return f"{found[1].decode().title()} {(found[2] or b'').decode()}".strip()
    return None


def prepare(folder: Path) -> Path | None:
    """See to it that the server will overlook no data. Call it while none runs.

    Redis 6 used to start a second log beside the parts. That one is moved to a home of its own, which is returned.
    """
    _finish_joining(folder)
    one_file, parts = folder / ONE_FILE, _parts(folder)
    if not parts and any(path.stat().st_size for path in (folder / PARTS_FOLDER).glob(f"{ONE_FILE}*")):
        raise FormatError(
            f"{folder / PARTS_FOLDER} holds data, but its {_MANIFEST} is missing or lists none of it. "
            "Restore that from a backup; or, to start an empty store, move the folder away"
        )
    if parts == [folder / PARTS_FOLDER / ONE_FILE] and one_file.exists() and not parts[0].exists():
        parts.pop().with_name(_MANIFEST).unlink()  # a server was stopped as it moved the one file into the folder
    if missing := [path for path in parts if not path.exists()]:
        raise FormatError(f"{missing[0]} is part of its log, and is missing. Restore it from a backup")
    if not (parts and one_file.exists()):
        return None
    if not one_file.stat().st_size:
        one_file.unlink()
        return None
    home = folder / f"second-store-{time.time_ns()}"
    (home / folder.name).mkdir(parents=True)
    one_file.rename(home / folder.name / ONE_FILE)
    return home


def join_parts(folder: Path) -> None:
    """Make one file of the parts, for Redis 6. If this is interrupted, `prepare` finishes it or forgets it."""
    with (folder / _JOINED).open("wb") as joined:
        for path in _parts(folder):
            with path.open("rb") as part:
                shutil.copyfileobj(part, joined)
        joined.flush()
        os.fsync(joined.fileno())
    (folder / PARTS_FOLDER).rename(folder / _DISCARDED)
    _finish_joining(folder)


def _finish_joining(folder: Path) -> None:
    if (joined := folder / _JOINED).exists():
        if (folder / PARTS_FOLDER).exists():
            joined.unlink()
        else:
            joined.replace(folder / ONE_FILE)
    shutil.rmtree(folder / _DISCARDED, ignore_errors=True)


def _parts(folder: Path) -> list[Path]:
    """The base and the increments that the manifest lists. Those of type `h` are history, about to be deleted."""
    manifest = folder / PARTS_FOLDER / _MANIFEST
    listed = manifest.read_bytes() if manifest.exists() else b""
    names = re.findall(rb"^file ([\w.]+) seq \d+ type [bi]\b", listed, re.MULTILINE)
    return [manifest.with_name(name.decode()) for name in names]
