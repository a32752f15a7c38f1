"""The output check's part for floats that a program may compare with another kernel's. They keep the default's bits.

The other cases cannot see this. Their numbers have few bits and so seldom round, and no two of their floats are equal.
"""

from __future__ import annotations

import math

import numpy as np

from autotune.compiler.device.launch import Slot
from autotune.compiler.kernel import equal_inputs, value_arrays
from autotune.compiler.kernel.compared import Compared
from autotune.model.program import Program
from autotune.tune.measure import inputs, outputs
from autotune.tune.measure.cases import MOST_ALLOWANCE, USUAL
from autotune.tune.measure.loaded import LoadedKernel, Outputs

# Two ways to round may agree on all but one value in a few hundred. So rounds go on until this many were compared,
# as long as they take no more than about `_WORK` iterations and elements.
_WANTED, _WORK, _MOST_ROUNDS = 16_384, 10_000_000, 64
_LEAST, _MOST_LARGE_ROUNDS = 64, 8  # the same for a kernel that is too large for that
_BLOCK = 65521  # a buffer repeats this many random numbers
_SCALES = 1.0, 0.3, 0.6, 2.0, 0.15  # by turns, since an activation rounds nothing where it saturates
_TIED_VALUES = 7
_MOST_ERROR = 0.2  # after a sum. A comparison that comes out the other way moves a result by about its own size


def matters(compared: Compared) -> bool:
    return compared.has_floats and bool(compared.is_exact or compared.roundings())


def why_wrong(kernel: LoadedKernel, program: Program, default: Program) -> str:
    """Why its compared floats are not the default's, or ""."""
    compared = kernel.buffers.operands.compared
    work = kernel.buffers.operands.iterations() + sum(slot.size for slot in kernel.buffers.slots)
    seen = 0
    try:
        for number in range(_MOST_ROUNDS if compared.roundings() > 1 else 1):
            trial = _Round(kernel, number)
            if trial.differs(trial.run(program), trial.run(default)):
                return "it rounds floats that a program may compare, unlike the default"
            seen += trial.values
            is_spent = (number + 2) * work > _WORK and (seen >= _LEAST or number + 1 >= _MOST_LARGE_ROUNDS)
            if seen >= _WANTED or is_spent:
                break
    finally:
        kernel.distrust_inputs()
    return ""


class _Round:
    """One set of inputs. Floats use all of their bits, and the two sides of a comparison are often equal."""

    def __init__(self, kernel: LoadedKernel, number: int) -> None:
        self._kernel, self._number, self._variables = kernel, number, kernel.values("usual")
        operands, slots = kernel.buffers.operands, kernel.buffers.slots
        self._compared = compared = operands.compared
        free = compared.compared_slots() - operands.restricted - operands.packed.keys()
        ours = [slot for slot in slots if slot.index in free and "float" in slot.dtype]
        self._raw = {slot.index: self._floats(slot) if slot in ours else kernel.contents(slot, USUAL) for slot in slots}
        numbers = self._numbers() if compared.comparisons else {}
        made_equal = [equal_inputs.make_equal(each, numbers, self._variables, number) for each in compared.comparisons]
        if any(made_equal):
            self._raw |= {slot.index: inputs.as_raw(numbers[slot.index], slot.dtype) for slot in ours}
        # How many values the round compares. Long rows share their maxima, since a buffer repeats.
        counter = value_arrays.Evaluator(value_arrays.reading({}), self._variables)
        terms = max(map(counter.terms, compared.maxima), default=1)
        self.values = min(operands.outputs(self._variables), max(1, _BLOCK // terms), *filter(None, made_equal))
        if not all(made_equal) and number == 0:
            self.values = min(self.values, _LEAST - 1)  # so that a round with ties follows

    def run(self, program: Program) -> Outputs:
        buffers = self._kernel.buffers
        for slot in buffers.slots:
            buffers.write(slot, self._raw[slot.index].view(np.uint8).data)
        buffers.launch(program, self._variables)
        return self._kernel.outputs()

    def differs(self, ours: Outputs, theirs: Outputs) -> bool:
        if self._compared.is_exact:
            is_same = all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in zip(ours, theirs))
        else:
            limit = min(MOST_ALLOWANCE * self._kernel.tolerance(USUAL), _MOST_ERROR)
            is_same = all(outputs.error(np.where(np.isfinite(b), a, b), b) <= limit for a, b in zip(ours, theirs))
        return not is_same and not equal_inputs.has_nan_terms(self._compared.maxima, self._numbers(), self._variables)

    def _floats(self, slot: Slot) -> np.ndarray:
        rng = np.random.default_rng([abs(slot.index), self._number])
        length, scale = min(slot.size, _BLOCK), _SCALES[self._number % len(_SCALES)]
        if slot.index in self._compared.slots_under_a_root:  # or a logarithm
            block = rng.uniform(0.05, 1, length)
        else:
            block = rng.standard_normal(length) * scale * rng.uniform(math.sqrt(0.5), math.sqrt(2))
        if self._compared.comparisons and self._number % 4 == 1:  # for a buffer that is compared with itself
            block = rng.choice(block[:_TIED_VALUES], length)
        return np.resize(inputs.as_raw(block, slot.dtype), slot.size)

    def _numbers(self) -> dict[int, np.ndarray]:
        return {slot.index: inputs.as_numbers(self._raw[slot.index], slot.dtype) for slot in self._kernel.buffers.slots}
