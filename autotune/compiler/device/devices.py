"""Device names as users write them: `CPU`, `AMD:1`, or any value of tinygrad's DEV, such as `CPU:LLVM`."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from autotune.compiler.version import device_kinds
from autotune.errors import UsageError

# NULL computes nothing and its timings are made up; the rest only hold data.
_NOT_FOR_TUNING = {"NULL", "DISK", "NPY", "TINYFS", "RDMA"}
# We read only the kind and the GPU's index. tinygrad parses the rest, in the process that opens the device.
_NAME = re.compile(r"(?P<interface>[^+;]*\+)?(?P<kind>[A-Za-z]+)(?::(?P<index>\d+))?(?P<rest>(:[^:+;]*){0,2})")


@dataclass(frozen=True)
class DeviceName:
    kind: str
    index: int
    dev: str  # the value for tinygrad's DEV

    @classmethod
    def parse(cls, text: str) -> DeviceName:
        kinds = sorted(device_kinds() - _NOT_FOR_TUNING)
        match = _NAME.fullmatch(text.strip())
        if match is None or (kind := match["kind"].upper()) not in kinds:
            raise UsageError(f"unknown device {text!r}; choose from {', '.join(kinds)}")
        dev = f"{match['interface'] or ''}{kind}{match['rest']}"
        if dev == kind:
            # A bare name keeps the renderer that DEV chooses for it, as it does in the user's programs.
            chosen = (part for part in os.environ.get("DEV", "").split(";") if _kind_of(part) == kind)
            dev = next(chosen, kind)
        return cls(kind, int(match["index"] or 0), dev)

    @classmethod
    def chosen(cls, text: str | None) -> DeviceName | None:
        """The device that `text` names, or else the one in DEV. None leaves the choice to tinygrad."""
        if text is not None:
            return cls.parse(text)
        kind = _kind_of(os.environ.get("DEV", "").partition(";")[0])
        return cls.parse(kind) if kind else None

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind


def _kind_of(dev: str) -> str:
    return dev.rpartition("+")[2].partition(":")[0].upper()
