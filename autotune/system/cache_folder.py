"""Keep a folder of files that can be made again within a size, by deleting those that were used longest ago."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_BLOCK_BYTES = 4096  # the least that a file takes on disk
# AUTOTUNE_HOME may be a folder that the user keeps files in too. Ours are named by a hash, or are drafts.
_OURS = re.compile(r"[0-9a-f]{16,}(-\w+)?|\.[0-9a-f]+\.draft")


def mark_used(path: Path) -> bool:
    """Update the file's time of last use. Returns False if there is no such file, or it may not be changed."""
    with contextlib.suppress(OSError):
        os.utime(path)
        return True
    return False


def forget_least_used(folder: Path, most_bytes: int) -> None:
    found = []
    for entry in (each for each in os.scandir(folder) if _OURS.fullmatch(each.name) and each.is_file()):
        with contextlib.suppress(FileNotFoundError):  # another program is doing the same
            found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(found, reverse=True):
        total += max(size, _BLOCK_BYTES)
        if total > most_bytes:
            Path(path).unlink(missing_ok=True)
