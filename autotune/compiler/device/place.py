"""How another process opens, or compiles for, a device that this process has open."""

from __future__ import annotations

import pickle
from typing import NamedTuple

from tinygrad import Device
from tinygrad.helpers import CCACHE, DEV

from autotune.compiler import version
from autotune.compiler.device import target


class Place(NamedTuple):
    device: str
    dev: str  # the value for tinygrad's DEV
    driver: str  # a GPU's driver may compile the binary again. Empty for a CPU

    @classmethod
    def of(cls, device: str) -> Place:
        kind = device.partition(":")[0]
        return cls(device, repr(DEV.target(kind)), "" if kind == "CPU" else target.driver(device))

    @property
    def environment(self) -> dict[str, str]:
        """That process then has our tinygrad, and our compile cache."""
        return {"DEV": self.dev, "CCACHE": str(CCACHE.value), **version.installation().environment}

    def pickled_renderer(self) -> bytes:
        return pickle.dumps(Device[self.device].renderer)
