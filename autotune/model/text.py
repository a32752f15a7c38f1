"""Short stable names, and times as people read them."""

from __future__ import annotations

import hashlib


def digest(*parts: object) -> str:
    """A short stable name for some strings, numbers and tuples of them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def show_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 or not seconds else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1 if seconds * scale < 100 else 0}f} {unit}"
