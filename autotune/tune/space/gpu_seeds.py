"""Where the guided search starts on a device with workgroups: a fixed sample of the shapes that win on GPUs.

Each is a register tile or a tensor core, perhaps after a SWAP. Its sums are unrolled and perhaps shared among a group
of threads, and locals fill the rest of the workgroup. There are too many to list, so they are drawn at random.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from random import Random

from autotune.tune.space import features
from autotune.tune.space.moves import OUTPUT_KINDS, Move, Space, Variant, divisors
from autotune.tune.space.variants import canonical

_DRAWS = 360
_UPCASTS, _UNROLLS = (1, 2, 2, 3, 4, 4, 4, 6, 8, 8), (1, 2, 4, 4, 4, 4, 8)
_GROUPS, _WORKGROUPS = (1, 1, 1, 1, 2, 4, 4, 8, 8, 16, 32, 32, 64, 128), (32, 64, 128, 128, 128, 256, 256)
_WINDOW = 7  # a reduced axis this short, such as a convolution's, may be unrolled whole


@functools.lru_cache(maxsize=48)
def seeds(space: Space) -> list[Variant]:
    rng = Random(0)
    drawn = (canonical(_Draw(space, rng).variant) for _ in range(_DRAWS))
    return [
        variant for variant in dict.fromkeys([*((move,) for move in space.tensor_cores), *drawn]) if space.nest(variant)
    ]


class _Draw:
    def __init__(self, space: Space, rng: Random) -> None:
        self._space, self._rng = space, rng
        self.variant: Variant = ()
        outputs = [axis.origin for axis in space.structure.axes if axis.kind in OUTPUT_KINDS]
        on_cores = bool(space.tensor_cores) and rng.random() < 0.7
        if on_cores:
            self._add(rng.choice(list(space.tensor_cores)))
        if len(outputs) > 1 and rng.random() < 0.3:
            self._add(Move("SWAP", *sorted(rng.sample(outputs, 2))))
        for axis in self._two_of(outputs):
            self._split("UPCAST", axis, rng.choice(_UPCASTS))

        sums = features.side_by_side(space.structure)
        unroll, group = rng.choice(_UNROLLS), 1 if on_cores else rng.choice(_GROUPS)
        long_axes = [self._unroll(sorted(axes), unroll) for axes in sums]
        locals_first, workgroup = rng.random() < 0.3, rng.choice(_WORKGROUPS)
        if locals_first:
            self._add_locals(outputs, workgroup / group)
        for axis in long_axes:
            self._split("GROUP", axis, group ** (1 / len(sums)))
        if not locals_first:
            self._add_locals(outputs, workgroup)

    def _unroll(self, axes: Sequence[int], amount: int) -> int:
        """Returns the axis that it chose to split."""
        sizes = {axis: self._space.structure.axes[axis].size for axis in axes}
        chosen = self._rng.choices(axes, [math.log(1 + sizes[axis]) ** 3 for axis in axes])[0]
        for axis in axes:
            if axis != chosen and sizes[axis] <= _WINDOW and self._rng.random() < 0.6:
                self._split("UNROLL", axis, sizes[axis])
        self._split("UNROLL", chosen, amount)
        return chosen

    def _add_locals(self, outputs: Sequence[int], workgroup: float) -> None:
        axes = self._two_of(outputs)
        for axis in axes:
            nest = self._space.nest(self.variant)
            room = workgroup / (nest.workgroup if nest else 1)
            self._split("LOCAL", axis, room if axis == axes[-1] else room ** self._rng.random())

    def _two_of(self, axes: Sequence[int]) -> list[int]:
        return self._rng.sample(axes, min(2, len(axes)))

    def _split(self, op: str, axis: int, wanted: float) -> None:
        """By the nearest amount that divides what is left of the axis."""
        nest, kinds = self._space.nest(self.variant), (*OUTPUT_KINDS, "REDUCE")
        left = (
            next((loop.factor for loop in nest.loops if loop.origin == axis and loop.kind in kinds), 1) if nest else 1
        )
        amount = min((1, *divisors(left, 256)), key=lambda each: abs(math.log(each / wanted)))
        if amount > 1:
            self._add(Move(op, axis, amount))

    def _add(self, move: Move) -> None:
        if self._space.nest(longer := (*self.variant, move)):
            self.variant = longer
