"""How another process opens, or compiles for, a device that this process has open."""

from __future__ import annotations

import pickle
from typing import NamedTuple

from tinygrad import Device
from tinygrad.engine import realize
from tinygrad.helpers import CCACHE, DEV
from tinygrad.uop.ops import UOp

from autotune.compiler import version
from autotune.compiler.codegen import parts
from autotune.compiler.device import target
from autotune.model.text import digest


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

    def drivers_own_hash(self, program: UOp) -> str:
        """OpenCL compiles as it loads. Two of its compilers may report one version, but their binaries differ."""
        if not self.device.startswith("CL") or self.device not in Device._opened_devices:
            return ""
        return digest(*(realize.get_runtime(self.device, part).lib for part in parts.each(program)))
