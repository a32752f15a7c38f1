"""A kernel-tuning farm for tinygrad. Nothing heavy is imported until it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from autotune.errors import AutotuneError

if TYPE_CHECKING:
    from autotune.serve import disable, enable, stats
    from autotune.producer import Producer

__all__ = ["AutotuneError", "Producer", "disable", "enable", "stats"]
_HOMES = {"Producer": "autotune.producer"} | dict.fromkeys(("disable", "enable", "stats"), "autotune.serve")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(_HOMES[name]), name)
