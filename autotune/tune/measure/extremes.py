"""Cases with infinite, huge and tiny inputs, which show a scale taken out of a sum, or a zero that stands for a mask.

Each is the signed fill with a small change, chosen so that a sum's result does not depend on the order of its terms.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.compiler.device.launch import Slot
from autotune.compiler.kernel.operands import Operands
from autotune.tune.measure import inputs
from autotune.tune.measure.cases import Case, Fill
from autotune.tune.measure.contents import Contents

FILLS = Fill.INFINITE, Fill.HUGE, Fill.TINY
TOLERANCE = 1e-3  # of tiny inputs, which use every bit, so that their sums round
# The huge number overflows when it meets a code, and not when it meets a weight. A sum has it in only one term.
_HUGE, _TINY = 2.0**122, 2.0**-120
_LEAST_OUTPUT = 2.0**-131  # added to tiny outputs, to excuse a subnormal's last bits
_SMALL = 2.0**-40  # in this unit, tiny outputs and ordinary ones are both in the range that `outputs.error` is for
_MOST_TINY_TERMS = 1 << 21  # some CPUs take a hundred times as long over a subnormal number


def cases(operands: Operands, keeps_subnormals: bool) -> list[Case]:
    """What a maximum makes of a NaN depends on the order of its terms, and so does where a product overflows."""
    if not operands.summed or operands.has_maximum or operands.has_product:
        return []
    tries_tiny = keeps_subnormals and operands.iterations() <= _MOST_TINY_TERMS
    scaled = [Fill.HUGE, *[Fill.TINY] * tries_tiny] if operands.activations is not None else []
    return [Case(fill) for fill in (Fill.INFINITE, *scaled)]


def changes(slot: Slot, operands: Operands, kind: Fill) -> bool:
    """Whether this buffer holds anything else than the signed fill."""
    if kind is Fill.INFINITE:
        return slot.index in operands.summed and "float" in slot.dtype
    # A bias of the usual size would hide a tiny sum.
    is_bias = kind is Fill.TINY and slot.dtype == "float32" and slot.index not in operands.summed
    return is_bias or slot.index == operands.activations


def fill(slot: Slot, kind: Fill) -> Contents:
    signed = inputs.block(slot, Fill.SIGNED)
    if kind is Fill.TINY:
        return Contents(slot, signed * np.float32(_TINY * 1.2345678))
    # A window's edge and a loop's remainder meet the first element or the last.
    changed = {0: _HUGE} if kind is Fill.HUGE else {0: np.inf, max(1, slot.size - 1): -np.inf}
    places, numbers = (np.array(list(each))[: slot.size] for each in (changed, changed.values()))
    return Contents(slot, signed, places, inputs.as_raw(numbers, slot.dtype))


def rescaled(outputs: Sequence[np.ndarray], kind: Fill) -> list[np.ndarray]:
    """Outputs in a unit that suits the case, since a tolerance is not made for numbers at the ends of their range."""
    if kind not in (Fill.HUGE, Fill.TINY):
        return list(outputs)
    scale, floor = (_HUGE, 0.0) if kind is Fill.HUGE else (_SMALL, _LEAST_OUTPUT)
    with np.errstate(all="ignore"):
        return [(each.astype(np.float64) + floor) / scale if each.dtype.kind == "f" else each for each in outputs]
