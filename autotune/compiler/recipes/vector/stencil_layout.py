"""How a stencil's outputs are cut into blocks, and where a block's pixels, weights and sums lie in scratch."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import size
from autotune.compiler.recipes.stencils import Stencil
from autotune.compiler.recipes.vector.writer import round_up

Shape = dict[UOp, int]  # an array's axes with their lengths, the outermost first
_LEAST_FILTERS = 3  # for a tile's rows to go along them
_MANY_TERMS, _ENOUGH_BLOCKS = 1 << 21, 16  # a block with more terms is cut, until there are tasks for several threads
# What a block costs, in copies of one float: each run of memory, each weight, and each term.
_RUN, _WEIGHT, _TERM = 24, 0.5, 0.3


def row_axis(stencil: Stencil, along: UOp) -> UOp | None:
    """The axis of a register tile's rows: filters, which share their pixels, or outputs that share their weights."""
    filters = [axis for axis in stencil.filters if axis is not along and size(axis) >= _LEAST_FILTERS]
    outputs = [each.output for each in stencil.windows if each.output is not along]
    return max(filters, key=size) if filters else next(reversed(outputs), None)


def strides(shape: Shape) -> Shape:
    lengths = list(shape.values())
    return {axis: math.prod(lengths[at + 1 :]) for at, axis in enumerate(shape)}


def floats_in(shape: Shape) -> int:
    return math.prod(shape.values())


@dataclass(frozen=True)
class Layout:
    stencil: Stencil
    along: UOp  # the axis of the vectors
    down: UOp | None  # the axis of a tile's rows
    lanes: int
    rows: int
    pieces: Mapping[UOp, int]  # how much of each output axis a block has

    @classmethod
    def within(cls, floats: int, stencil: Stencil, along: UOp, lanes: int, rows: int) -> Layout:
        """Blocks are halved until they fit in so many floats, each time along the axis where that costs least."""
        outputs, down = stencil.loops.outputs, row_axis(stencil, along)
        rows = 1 if down is None else min(rows, -(-size(down) // stencil.spread(down)))
        layout = cls(stencil, along, down, lanes, rows, {axis: size(axis) for axis in outputs})
        smallest = replace(layout, pieces={axis: min(size(axis), layout.unit(axis)) for axis in outputs})
        floats = max(floats, min(3 * smallest.floats, smallest.floats + 2 * floats))
        while layout.floats > floats or layout._is_too_much_work:
            if not (halves := [half for axis in outputs if (half := layout._halved(axis))]):
                break
            layout = min(halves, key=layout._price_of)
        return layout

    def unit(self, axis: UOp) -> int:
        """The outputs that one vector, or one tile's rows, reach over."""
        return self.stencil.spread(axis) * (self.lanes if axis is self.along else self.rows if axis is self.down else 1)

    @functools.cached_property
    def sums(self) -> Shape:
        """It has room for whole tiles."""
        axes = sorted(self.pieces, key=lambda axis: axis is self.along)
        return {axis: round_up(self.pieces[axis], self.unit(axis)) for axis in axes}

    @functools.cached_property
    def image(self) -> Shape:
        """Its rows have no room for whole vectors. The spare lanes read on into the next row."""
        stencil, shape = self.stencil, {}
        for axis in sorted([*stencil.channels, *self.pieces], key=lambda each: each is self.along):
            if window := stencil.window_of(axis):
                shape[window.pixel] = window.pixels(self.pieces[axis])
            elif axis in stencil.image.ranges:
                shape[axis] = self.pieces.get(axis, size(axis))
        return shape

    @functools.cached_property
    def terms(self) -> list[UOp]:
        """The reduced axes. Taps are innermost, unless their number differs from one output to the next."""
        taps = [each.tap for each in sorted(self.stencil.windows, key=lambda each: each.output is self.down)]
        return [*taps, *self.stencil.channels] if self.stencil.is_transposed else [*self.stencil.channels, *taps]

    @functools.cached_property
    def weights(self) -> Shape:
        if (weights := self.stencil.weights) is None:
            return {}
        is_in_order = not self.stencil.is_transposed
        terms = sorted(self.terms, key=lambda axis: -self.stencil.loops.step(weights, axis) * is_in_order)
        axes = sorted([*self.pieces, *terms], key=lambda axis: axis is self.along)
        return {axis: self.sums.get(axis, size(axis)) for axis in axes if axis in weights.ranges}

    @property
    def floats(self) -> int:
        return floats_in(self.sums) + floats_in(self.image) + floats_in(self.weights)

    def blocks_along(self, axis: UOp) -> int:
        return -(-size(axis) // self.pieces[axis])

    @property
    def blocks(self) -> int:
        return math.prod(map(self.blocks_along, self.pieces))

    @property
    def _is_too_much_work(self) -> bool:
        return floats_in(self.sums) * self.stencil.terms > _MANY_TERMS and self.blocks < _ENOUGH_BLOCKS

    def _halved(self, axis: UOp) -> Layout | None:
        piece = round_up(-(-self.pieces[axis] // 2), self.unit(axis))
        return replace(self, pieces={**self.pieces, axis: piece}) if piece < self.pieces[axis] else None

    def _price_of(self, half: Layout) -> float:
        """How much slower it is, for the room that it saves."""
        return round(math.log(half._cost / self._cost) / max(1e-3, math.log(self.floats / half.floats)), 3)

    @functools.cached_property
    def _cost(self) -> float:
        image_run, output_run = list(self.image.values())[-1], self.pieces[self.stencil.loops.outputs[-1]]
        image = floats_in(self.image) * (1 + _RUN / image_run)
        sums = floats_in(self.sums) * (1 + _RUN / output_run + _TERM * self.stencil.terms)
        return self.blocks * (image + sums + _WEIGHT * floats_in(self.weights))
