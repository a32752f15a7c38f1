"""The tinygrad settings that change a kernel's code or speed, and hold for a whole process.

A worker adopts a workload's codegen flags (kernel/flags.py), but it cannot adopt these. So they are part of the
worker's own target, where they are written after the compiler, as in `clang 19 ALIGNED=0`.
"""

from __future__ import annotations

import os
from typing import Any

Defaults = dict[str, int | float | str]

_EVERY_DEVICE: Defaults = {
    "ALIGNED": 1,
    "ALLOW_HALF8": 0,
    "DMC": 0,
    "EXPAND_SSA": 0,
    "LLVMOPT": "1",
    "THREADS": 1,
    "OCCUPANCY_FLOOR": 4096,
    "TUPLE_ORDER": 1,
}
_WITH_WORKGROUPS: Defaults = {"MV": 1, "MV_BLOCKSIZE": 4, "MV_ROWS_PER_THREAD": 4, "MV_THREADS_PER_ROW": 8}


def defaults(kind: str, device: Any) -> Defaults:
    """The settings that matter on this open device, each with tinygrad's default."""
    found = dict(_EVERY_DEVICE)
    if device.renderer.has_local:
        found |= _WITH_WORKGROUPS
    if kind == "QCOM":
        found["FLOAT16"] = 0
    if kind == "AMD":
        found |= {"AMD_AQL": int(device.xccs > 1), "WAVES_PER_SH": 0}
        if device.is_am():  # tinygrad's own driver; the kernel's ignores this setting
            found["AM_POWER_LIMIT"] = 0.0
    return found


def changed(defaults: Defaults) -> str:
    """` NAME=value` for each setting that is not at its default."""
    values = {name: _value(name, default) for name, default in defaults.items()}
    return "".join(f" {name}={value}" for name, value in values.items() if value != defaults[name])


def _value(name: str, default: int | float | str) -> int | float | str:
    text = os.environ.get(name, default)
    try:
        return type(default)(text)
    except ValueError:  # tinygrad reports this itself, if it ever reads the setting
        return text
