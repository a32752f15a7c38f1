"""One kernel in the sandbox: put a case into its buffers, run a program on it, and compare the outputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from autotune.compiler.device.launch import KernelBuffers, Slot
from autotune.model.program import Program
from autotune.tune.measure import extremes, inputs, needles, outputs
from autotune.tune.measure.cases import USUAL, Case, Fill, Size
from autotune.tune.measure.contents import Contents

Outputs = list[np.ndarray]
_TF32_TOLERANCE = 1e-2
# Wide values make large sums. Their rounding is large beside what a function such as tanh then makes of them.
_WIDE_TOLERANCE = 1e-2
POISON = 0xFB  # as a float, a large number that no kernel leaves behind


class LoadedKernel:
    def __init__(self, buffers: KernelBuffers) -> None:
        self.buffers = buffers
        self._held: dict[int, tuple[object, Contents]] = {}  # by each input, so that it is not written again
        self._remembered: dict[tuple[str, bool], Outputs] = {}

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
            (name, make), (held_name, held) = self._source(slot, case), self._held.get(slot.index, (None, None))
            if slot.written or held is None or held_name != name:
                contents = held if held and held_name == name else make()
                self.write(contents, None if slot.written else held)
                self._held[slot.index] = name, contents

    def write(self, contents: Contents, held: Contents | None = None) -> None:
        if self.buffers.is_in_host_memory:
            contents.write(self.raw(contents.slot), held)
        else:
            self.buffers.write(contents.slot, contents.whole().view(np.uint8).data)

    def source(self, slot: Slot, case: Case) -> Contents:
        (name, make), (held_name, held) = self._source(slot, case), self._held.get(slot.index, (None, None))
        return held if held and held_name == name else make()

    def contents(self, slot: Slot, case: Case) -> np.ndarray:
        return self.source(slot, case).whole()

    def put_inputs(self, case: Case) -> None:
        """Fill the buffers only if the inputs have changed. That is enough for a timing."""
        if any(self._held.get(slot.index, (None,))[0] != self._source(slot, case)[0] for slot in self.buffers.slots):
            self.put(case)

    def launch(self, program: Program, case: Case) -> float:
        """What an earlier run left in scratch would hide a task that is dropped, so that is overwritten too."""
        self.put(case)
        for scratch in self.buffers.memory(program)[1] if program.has_tasks else ():
            np.frombuffer(scratch, np.uint8).fill(POISON)
        return self.buffers.launch(program, self.values(case.size))

    def run(self, program: Program, case: Case) -> tuple[Outputs, float]:
        seconds = self.launch(program, case)
        return self.outputs(), seconds

    def remembered(self, program: Program, case: Case) -> Outputs:
        """Its outputs. Those of the usual case are kept, since each trial wants them."""
        if case != USUAL:
            return self.run(program, case)[0]
        if program.key not in self._remembered:
            self.distrust_inputs()
            self._remembered[program.key] = self.run(program, case)[0]
        return self._remembered[program.key]

    def outputs(self) -> Outputs:
        return [inputs.as_numbers(self._copy(slot), slot.dtype) for slot in self.buffers.slots if slot.written]

    def raw(self, slot: Slot) -> np.ndarray:
        """What the buffer holds. On a CPU it is the buffer itself, and elsewhere a copy."""
        if self.buffers.is_in_host_memory:
            return np.frombuffer(self.buffers.in_place(slot), inputs.raw_type(slot.dtype), slot.size)
        return self._copy(slot)

    def inputs_are_intact(self, case: Case) -> bool:
        """Whether they still hold this case, which was the last to be put in."""
        return all(self.source(slot, case).is_in(self.raw(slot)) for slot in self.buffers.slots if not slot.written)

    def distrust_inputs(self) -> None:
        """Have the inputs written afresh next time. A wrong kernel may have written anywhere."""
        self._held.clear()

    def tolerance(self, case: Case) -> float:
        exact = outputs.tolerance(self.buffers.float_types, self.buffers.operands.use_of_halves)
        tf32 = _TF32_TOLERANCE if dict(self.buffers.instance.flags).get("ALLOW_TF32") else 0
        wide = extremes.TOLERANCE if case.fill is Fill.TINY else _WIDE_TOLERANCE if case.fill >= Fill.WIDE else 0
        return exact and max(exact, tf32, wide)

    def error(self, ours: Outputs, theirs: Outputs, case: Case) -> float:
        """In units of the kernel's tolerance."""
        ours, theirs = (extremes.rescaled(each, case.fill) for each in (ours, theirs))
        return max(map(outputs.error, ours, theirs), default=0.0) / (self.tolerance(case) or 1)

    def _source(self, slot: Slot, case: Case) -> tuple[object, Callable[[], Contents]]:
        """A name for what the buffer holds in this case, and the function that makes it."""
        operands, chosen, period = self.buffers.operands, case.needles, case.period

        def repeating(make_block: Callable[..., np.ndarray], *arguments: Any) -> tuple[object, Callable[[], Contents]]:
            return (make_block, arguments), lambda: Contents(slot, make_block(*arguments))

        if slot.written and slot.index not in operands.read:
            return repeating(inputs.unwritten_block, slot.dtype)
        if slot.index in operands.restricted:
            return repeating(inputs.block, slot, Fill.POSITIVE, 0, (), period)
        if case.fill in extremes.FILLS:
            if extremes.changes(slot, operands, case.fill):
                return case, lambda: extremes.fill(slot, case.fill)
            return self._source(slot, case._replace(fill=Fill.SIGNED))
        if chosen and (load := operands.reduced_loads[chosen.load]).slot == slot.index:
            return case, lambda: needles.fill(slot, load, chosen, self.values(case.size))
        if (bound := operands.index_bounds.get(slot.index)) and case.fill <= Fill.SIGNED and not case.whole_bytes:
            return repeating(inputs.block_of_indices, slot, bound, case.fill, case.seed)
        if (layout := operands.packed.get(slot.index)) and (layout.floats or slot.dtype[-1] == "8" or case.fill):
            fill = Fill.SIGNED if operands.is_layer else case.fill  # so that large weights are written only once
            return repeating(inputs.packed_block, slot, layout, fill, case.seed, period)
        if case.whole_bytes and "int" in slot.dtype:
            return repeating(inputs.block_of_bytes, slot, case.seed)
        if chosen and chosen.others is not None:
            return repeating(inputs.constant_block, slot.dtype, chosen.others)
        return repeating(inputs.block, slot, case.fill, case.seed, operands.thresholds[slot.index], period)

    def _copy(self, slot: Slot) -> np.ndarray:
        self.buffers.read(slot, (raw := inputs.empty(slot)).view(np.uint8).data)
        return raw
