"""Notes in tinygrad's compile cache, about the binaries in it. They go wherever that cache is shipped."""

from __future__ import annotations

import contextlib
import sqlite3

from tinygrad.helpers import CCACHE, diskcache_get, diskcache_put

_TABLE = "autotune_notes_1"


def read(name: str) -> str | None:
    with contextlib.suppress(sqlite3.Error, OSError):
        return diskcache_get(_TABLE, name) if CCACHE else None
    return None


def write(name: str, note: str) -> None:
    with contextlib.suppress(sqlite3.Error, OSError):  # the cache may be read-only
        if CCACHE and read(name) != note:
            diskcache_put(_TABLE, name, note)
