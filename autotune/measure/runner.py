"""The sandbox's inside: the only code that opens the device. Each call stands alone, so a restart loses nothing."""

from __future__ import annotations

import time

import numpy as np

from autotune.compiler import launch
from autotune.compiler.program import DeviceInfo, Program, Subject
from autotune.measure import inputs
from autotune.measure.cases import Case

_OUTPUT_CACHE_BYTES = 128 << 20
_SAMPLE_S, _MOST_LAUNCHES = 1e-3, 20
_TF32_TOLERANCE = 1e-2


class Runner:
    def __init__(self) -> None:
        self._rig: launch.Rig | None = None
        self._filled = False
        self._outputs: dict[tuple[Subject, str, Case], list[np.ndarray]] = {}

    def open(self, device: str | None) -> DeviceInfo:
        info = launch.open_device(device)
        self._device = info.name
        return info

    def self_test(self) -> None:
        launch.self_test(self._device)

    def load(self, subject: Subject, program: Program) -> None:
        """Allocate and fill the buffers and load the program, so that the run limit covers only the run."""
        rig = self._rig_for(subject)
        rig.load(program)
        if not self._filled:
            self._fill(rig, 0)

    def cases(self, subject: Subject) -> list[Case]:
        symbolic = any(low != high for low, high in self._rig_for(subject).bounds.values())
        return [Case(0), Case(1), *((Case(1, "least"), Case(0, "most")) if symbolic else ())]

    def remember(self, subject: Subject, program: Program, case: Case) -> float | None:
        """Run on freshly filled buffers and keep the outputs. Returns the time, or None if they were already kept."""
        key, rig = (subject, program.binary, case), self._rig_for(subject)
        if key in self._outputs:
            self._outputs[key] = self._outputs.pop(key)
            return None
        self._fill(rig, case.fill)
        seconds = rig.launch(program, self._values(rig, case))
        self._outputs[key] = [self._read(rig, slot) for slot in rig.slots if slot.written]
        while len(self._outputs) > 3 and sum(a.nbytes for v in self._outputs.values() for a in v) > _OUTPUT_CACHE_BYTES:
            del self._outputs[next(iter(self._outputs))]
        while len(self._outputs) > 256:
            del self._outputs[next(iter(self._outputs))]
        return seconds

    def error(self, subject: Subject, binary: str, reference: str, case: Case) -> float:
        """How far two remembered outputs differ, in units of the kernel's tolerance."""
        ours, theirs = (self._outputs[subject, name, case] for name in (binary, reference))
        worst = max((inputs.error(a, b) for a, b in zip(ours, theirs)), default=0.0)
        tolerance = inputs.tolerance(self._rig_for(subject).float_types)
        if dict(subject.flags).get("ALLOW_TF32"):
            tolerance = max(tolerance, _TF32_TOLERANCE)
        return worst / tolerance if tolerance else worst

    def time(self, subject: Subject, program: Program, case: Case) -> float:
        """One sample. A short kernel is launched several times and the fastest counts, which also warms it up."""
        rig = self._rig_for(subject)
        values, end = self._values(rig, case), time.perf_counter() + _SAMPLE_S
        times = [rig.launch(program, values)]
        while len(times) < _MOST_LAUNCHES and time.perf_counter() < end:
            times.append(rig.launch(program, values))
        return min(times)

    def _rig_for(self, subject: Subject) -> launch.Rig:
        if self._rig is None or self._rig.subject != subject:
            self._rig, self._filled = None, False
            launch.release_memory(self._device)
            self._rig = launch.Rig(self._device, subject)
        return self._rig

    def _fill(self, rig: launch.Rig, pattern: int) -> None:
        # Outputs too: some kernels read their own, and a stale right answer would hide one that writes nothing.
        for slot in rig.slots:
            rig.write(slot, inputs.fill(slot, pattern).view(np.uint8).data)
        self._filled = True

    @staticmethod
    def _read(rig: launch.Rig, slot: launch.Slot) -> np.ndarray:
        rig.read(slot, (raw := inputs.empty(slot)).view(np.uint8).data)
        return inputs.as_numbers(raw, slot.dtype)

    @staticmethod
    def _values(rig: launch.Rig, case: Case) -> dict[str, int]:
        usual = dict(rig.subject.bindings) if case.size == "usual" else {}
        return {
            name: low if case.size == "least" else min(max(usual.get(name, high), low), high)
            for name, (low, high) in rig.bounds.items()
        }
