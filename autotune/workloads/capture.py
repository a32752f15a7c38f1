"""Capture a workload without blocking the event loop."""

from __future__ import annotations

import asyncio
import dataclasses
import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from autotune.compiler import version
from autotune.compiler.device.devices import DeviceName
from autotune.db import workload_names
from autotune.errors import AutotuneError, UsageError
from autotune.model.workload import Sighting, Workload
from autotune.system import scripts
from autotune.system.processes import python_command
from autotune.workloads import recorder
from autotune.workloads.gguf import GgufFile
from autotune.workloads.models import ModelSpec
from autotune.workloads.onnx import OnnxFile
from autotune.workloads.tally import Tally
from autotune.workloads.watching import watch

if TYPE_CHECKING:
    from tinygrad import Tensor

_scheduling = threading.Lock()  # tinygrad's settings and caches are global


@dataclass(frozen=True)
class Command:
    """A user's program."""

    words: tuple[str, ...] = field(repr=False)
    limit_s: float | None = None  # it is stopped after this long
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)  # beyond the user's own
    name: str | None = None  # the workload's, if the user chose one

    def __str__(self) -> str:
        """What messages call it. Its arguments may hold secrets, so they are neither shown nor stored."""
        return self.name or scripts.of_command(self.words) or scripts.file_name(scripts.shown_program(self.words[0]))

    def workload_name(self, workload: Workload, running_script: str) -> str:
        """`running_script` is that of the process that ran the first kernel, which a launcher may have started."""
        script = scripts.of_command(self.words) or running_script or str(self)
        return self.name or workload_names.of_script(script, (entry.kernel for entry in workload.entries))


WorkloadSource = ModelSpec | OnnxFile | GgufFile | Command


async def capture(
    source: WorkloadSource | Sequence[Tensor],
    device: DeviceName | None,
    on_new: Callable[[Sighting], None] = lambda seen: None,
    cores: int | None = None,
) -> Workload:
    """List a workload's kernels. `on_new` is called for each new one, from another thread.

    A user's program may use `cores` processes to compile.
    """
    tally = Tally(on_new)
    on_device = {"DEV": device.dev, recorder.DEVICE_VARIABLE: device.kind} if device else {}
    if cores is not None and "PARALLEL" not in os.environ:
        on_device["PARALLEL"] = str(cores if cores > 1 else 0)  # a pool of one would only add its start-up
    if isinstance(source, ModelSpec | GgufFile):
        # The device's name can change a few kernels. CPU's limits are the strictest, so its kernels run anywhere.
        named = {"DEV": device.kind if device else os.environ.get("DEV") or "CPU"}
        await watch(
            tally, _our_program("builtin" if isinstance(source, ModelSpec) else "gguf", source), str(source), named
        )
    elif isinstance(source, OnnxFile):
        words = _our_program("onnx", dataclasses.replace(source, environment={}))
        await watch(tally, words, source.path.partition("?")[0], {**source.environment, **on_device})
    elif isinstance(source, Command):
        await watch(tally, source.words, f"`{source}`", {**source.environment, **on_device}, source.limit_s)
    else:
        await asyncio.to_thread(_schedule, tally, source)
    workload = tally.workload(
        str(source) if isinstance(source, WorkloadSource) else "tensors", isinstance(source, Command)
    )
    if not workload.entries:
        if workload.refused:
            raise AutotuneError(f"every kernel of {workload.name} was refused; the first was {workload.refused[0]}")
        if isinstance(source, Command) and source.limit_s:
            raise AutotuneError(f"`{source}` ran no kernel in {source.limit_s:g} s; it may need a longer --capture-for")
        if isinstance(source, Command):
            raise AutotuneError(f"`{source}` ran no kernel; it must realize a tensor, in a Python run without -I or -E")
        if isinstance(source, OnnxFile):
            raise AutotuneError(f"{source.path} needs no kernel")
        raise AutotuneError("these tensors need no kernel; submit them before they are realized")
    if isinstance(source, Command):
        return dataclasses.replace(workload, name=source.workload_name(workload, tally.script))
    return workload


def _our_program(module: str, source: ModelSpec | OnnxFile | GgufFile) -> list[str]:
    return python_command(f"autotune.workloads.{module}", json.dumps(dataclasses.asdict(source)))


def _schedule(tally: Tally, tensors: Sequence[Tensor]) -> None:
    version.require_supported()
    from tinygrad import Tensor

    from autotune.compiler.device import target
    from autotune.compiler.kernel.capture import of_tensors

    if strays := [type(each).__name__ for each in tensors if not isinstance(each, Tensor)]:
        raise UsageError(f"submit takes tinygrad tensors, not {strays[0]}")
    tally.tinygrad = dataclasses.astuple(version.installation())
    with _scheduling:
        tally.add(of_tensors(tensors))
        tally.origin = target.of_program()
