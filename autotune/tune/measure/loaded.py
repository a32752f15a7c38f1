"""One kernel in the sandbox: put a case into its buffers, run a program on it, and compare the outputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from autotune.compiler.device.launch import KernelBuffers, Slot
from autotune.model.program import Program
from autotune.tune.measure import extremes, inputs, needles, outputs
from autotune.tune.measure.cases import Case, Fill, Size

Outputs = list[np.ndarray]
_TF32_TOLERANCE = 1e-2
# Wide values make large sums. Their rounding is large beside what a function such as tanh then makes of them.
_WIDE_TOLERANCE = 1e-2


class LoadedKernel:
    def __init__(self, buffers: KernelBuffers) -> None:
        self.buffers = buffers
        self._contents: dict[int, Hashable] = {}  # what each input holds, so that it is not written again

    def values(self, size: Size) -> dict[str, int]:
        usual = dict(self.buffers.instance.bindings) if size == "usual" else {}
        return {
            name: low if size == "least" else min(max(usual.get(name, high), low), high)
            for name, (low, high) in self.buffers.bounds.items()
        }

    def put(self, case: Case) -> None:
        """Fill every buffer for this case.

        Outputs are filled too: some kernels read their own, and a stale right answer would hide a kernel that writes
        nothing.
        """
        for slot in self.buffers.slots:
            name, make = self._source(slot, case)
            if slot.written or self._contents.get(slot.index) != name:
                self.buffers.write(slot, make().view(np.uint8).data)
                self._contents[slot.index] = name

    def contents(self, slot: Slot, case: Case) -> np.ndarray:
        return self._source(slot, case)[1]()

    def put_inputs(self, case: Case) -> None:
        """Fill the buffers only if the inputs have changed. That is enough for a timing."""
        if any(self._contents.get(slot.index) != self._source(slot, case)[0] for slot in self.buffers.slots):
            self.put(case)

    def run(self, program: Program, case: Case) -> tuple[Outputs, float]:
        self.put(case)
        seconds = self.buffers.launch(program, self.values(case.size))
        return self.outputs(), seconds

    def outputs(self) -> Outputs:
        return [inputs.as_numbers(self._read(slot), slot.dtype) for slot in self.buffers.slots if slot.written]

    def inputs_are_intact(self, case: Case) -> bool:
        """Whether they still hold this case, which was the last to be put in."""
        return all(
            np.array_equal(self._read(slot).view(np.uint8), self.contents(slot, case).view(np.uint8))
            for slot in self.buffers.slots
            if not slot.written
        )

    def distrust_inputs(self) -> None:
        """Have the inputs written afresh next time. A wrong kernel may have written anywhere."""
        self._contents.clear()

    def tolerance(self, case: Case) -> float:
        exact = outputs.tolerance(self.buffers.float_types, self.buffers.operands.use_of_halves)
        tf32 = _TF32_TOLERANCE if dict(self.buffers.instance.flags).get("ALLOW_TF32") else 0
        wide = extremes.TOLERANCE if case.fill is Fill.TINY else _WIDE_TOLERANCE if case.fill >= Fill.WIDE else 0
        return exact and max(exact, tf32, wide)

    def error(self, ours: Outputs, theirs: Outputs, case: Case) -> float:
        """In units of the kernel's tolerance."""
        ours, theirs = (extremes.rescaled(each, case.fill) for each in (ours, theirs))
        return max(map(outputs.error, ours, theirs), default=0.0) / (self.tolerance(case) or 1)

    def _source(self, slot: Slot, case: Case) -> tuple[Hashable, Callable[[], np.ndarray]]:
        """A name for what the buffer holds in this case, and the function that makes it."""
        operands, chosen = self.buffers.operands, case.needles
        if slot.written and slot.index not in operands.read:
            return "unwritten", lambda: inputs.unwritten(slot)
        if slot.index in operands.restricted:
            return "restricted", lambda: inputs.fill(slot, Fill.POSITIVE)
        if case.fill in extremes.FILLS:
            if extremes.changes(slot, operands, case.fill):
                return case, lambda: extremes.fill(slot, case.fill)
            return self._source(slot, case._replace(fill=Fill.SIGNED))
        if chosen and (load := operands.reduced_loads[chosen.load]).slot == slot.index:
            return case, lambda: needles.fill(slot, load, chosen, self.values(case.size))
        if (layout := operands.packed.get(slot.index)) and (layout.floats or slot.dtype[-1] == "8" or case.fill):
            fill = Fill.SIGNED if operands.is_layer else case.fill  # so that large weights are written only once
            return (fill, case.seed), lambda: inputs.fill_packed(slot, layout, fill, case.seed)
        if case.whole_bytes and "int" in slot.dtype:
            return case, lambda: inputs.fill_with_bytes(slot, case.seed)
        if chosen and (others := chosen.others) is not None:
            return others, lambda: inputs.constant(slot, others)
        return (case.fill, case.seed), lambda: inputs.fill(slot, case.fill, case.seed, operands.thresholds[slot.index])

    def _read(self, slot: Slot) -> np.ndarray:
        self.buffers.read(slot, (raw := inputs.empty(slot)).view(np.uint8).data)
        return raw
