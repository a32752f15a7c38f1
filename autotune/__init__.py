"""A kernel-tuning farm for tinygrad. Nothing heavy is imported until it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from autotune.errors import AutotuneError, refuse_windows

if TYPE_CHECKING:
    from autotune.producer import Producer
    from autotune.serve import disable, enable, stats

__all__ = ["AutotuneError", "Producer", "disable", "enable", "stats"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        refuse_windows()
    if name == "Producer":
        from autotune.producer import Producer

        return Producer
    if name in ("disable", "enable", "stats"):
        from autotune.serve import disable, enable, stats

        return {"disable": disable, "enable": enable, "stats": stats}[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
