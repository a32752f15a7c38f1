"""Carry a winning variant from a similar kernel, or from a nearby target, to this kernel's shape."""

from __future__ import annotations

import math

from autotune.tune.space.features import KERNEL, Features
from autotune.tune.space.moves import Move, Space, Variant
from autotune.tune.space.variants import canonical

_KERNEL_WEIGHTS = (0.1, 0.15, 0.25, 1.0, 0.4, 0.5, 2.0, 1.5)  # in the order of features.KERNEL
_TWIN_DISTANCE = 1.0
Role = tuple[object, ...]


def distance(a: Features, b: Features) -> float:
    """0 for the same kernel, about 1 for the same layer at another size, and more for another kind of kernel."""
    gaps = (weight * abs(x - y) for weight, x, y in zip(_KERNEL_WEIGHTS, a.kernel, b.kernel))
    return sum(gaps) + 0.5 * len(set(_roles(a)) ^ set(_roles(b)))


def is_twin(a: Features, b: Features) -> bool:
    """The same layer, at another batch size or length or on another target."""
    layer = slice(KERNEL.index("k_reduce"), None)
    return a.kernel[layer] == b.kernel[layer] and distance(a, b) < _TWIN_DISTANCE


def carry(variant: Variant, source: Features, target: Features, space: Space) -> Variant:
    """Each move goes to the axis that plays the same role, with the nearest amount that divides it."""
    theirs, ours, fitted = _roles(source), _roles(target), ()
    for move in variant:
        if move.op in ("TC", "NOLOCALS"):
            options = [move]
        else:
            axis = ours.index(theirs[move.axis]) if theirs[move.axis] in ours else -1
            options = [each for each in space.moves(fitted) if (each.op, each.axis) == (move.op, axis)]
        if options and space.nest(longer := (*fitted, min(options, key=lambda each: _gap(each, move)))):
            fitted = longer  # type: ignore[assignment]
    return tile if space.nest(tile := canonical(fitted)) else fitted


def _gap(a: Move, b: Move) -> float:
    return abs(math.log(max(a.amount, 1) / max(b.amount, 1)))


def _roles(features: Features) -> list[Role]:
    """For each axis: whether it is reduced, whether each operand ignores it or is contiguous along it, and how many
    such axes lie inside it."""
    accesses = (features.store, *features.operands)
    kinds = [
        (axis.kind == "REDUCE", *(min(access.strides[index], 2) for access in accesses))
        for index, axis in enumerate(features.structure.axes)
    ]
    return [(*kind, kinds[index + 1 :].count(kind)) for index, kind in enumerate(kinds)]
