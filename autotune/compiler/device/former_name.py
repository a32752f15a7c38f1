"""The name that early 0.1.0 gave a device's target. Records stored under it are still its own."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from autotune.compiler.device import process_settings
from autotune.types import Target

# These were part of the name whenever they were set, even to their defaults.
_SPELLED_OUT = "ALIGNED", "ALLOW_HALF8", "DMC", "EXPAND_SSA", "LLVMOPT", "THREADS"


def with_alias(today: Target, device: Any) -> Target:
    defaults, model = process_settings.defaults(today.device, device), today.model
    if today.device == "AMD":  # every card went by its compute units, and its id was 0 under tinygrad's own driver
        emulated = "emulated " if model.startswith("emulated ") else ""
        model = f"{emulated}{device.arch} {device.cu_cnt} CUs, device {device.iface.props.get('device_id', 0):#x}"
    # The settings that it overlooked are added, because its records were not verified under them.
    compiler = today.compiler.removesuffix(process_settings.changed(defaults))
    compiler += "".join(f" {name}={os.environ[name]}" for name in _SPELLED_OUT if name in os.environ)
    compiler += process_settings.changed({name: value for name, value in defaults.items() if name not in _SPELLED_OUT})
    return today if (model, compiler) == (today.model, today.compiler) else replace(today, aliases=((model, compiler),))
