"""One block of a stencil's outputs: pack its pixels and weights, reduce in register tiles, and finish it."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import size
from autotune.compiler.recipes.stencils import pieces_of
from autotune.compiler.recipes.vector import repair
from autotune.compiler.recipes.vector.code import LANES
from autotune.compiler.recipes.vector.stencil_layout import Layout, Shape, floats_in, strides
from autotune.compiler.recipes.vector.units import Numbered
from autotune.compiler.recipes.vector.values import (
    INT,
    UNSIGNED,
    Index,
    Int,
    Pointer,
    Scalar,
    Vector,
    choose,
    divided_up,
    floats,
    least,
    seldom,
)
from autotune.compiler.recipes.vector.writer import Span, Writer

MOST_UNROLLED_TAPS = 7
_IMAGE, _WEIGHTS = floats("image"), floats("weights")
_HAS_EXTREME = """\
__attribute__((noinline)) static int has_infinity_or_nan(const float* numbers, int count) {
  int found = 0;
  for (int at = 0; at < count; at++) found |= !(__builtin_fabsf(numbers[at]) < __builtin_inff());
  return found;
}"""
# AVX2 picks the even elements of two vectors with one instruction, if they may come out in this order.
_QUICK_ORDER = 0, 1, 4, 5, 2, 3, 6, 7
_Counters = Mapping[UOp, Index]  # a place in a block. Along a spread axis it counts the outputs of one phase


class StencilBlocks(Numbered):
    """Blocks that have the same weights follow each other, so a thread packs those once."""

    def __init__(self, code: Writer, layout: Layout, vectors: int) -> None:
        super().__init__(code, layout.blocks, layout.blocks, floats_in(layout.sums))
        self._code, self._layout, self._stencil, self._vectors = code, layout, layout.stencil, vectors
        self._spans = {axis: self._span(axis) for axis in layout.pieces}
        self._phases: dict[UOp, Index] = {}  # by spread output axis: the present output's remainder
        self._functions: dict[UOp, str] = {}
        self._packed_for, self._is_extreme = INT.named("weights_block"), INT.named("is_extreme")
        order = sorted(layout.pieces, key=lambda axis: axis not in layout.weights)
        self._counts = {axis: layout.blocks_along(axis) for axis in order}
        # Padding that has the same place in every block is filled once, before the first.
        uncut = (each.pixel for each in self._stencil.windows if self._counts[each.output] == 1)
        edges = [(axis, *piece) for axis in uncut for piece in pieces_of(self._stencil.image, axis)]
        self._fill = next((float(value.arg) for *_, value in edges if value.op is Ops.CONST), 0.0)
        self._padding = [edge[:3] for edge in edges if edge[3].op is Ops.CONST and edge[3].arg == self._fill]

    @contextlib.contextmanager
    def loop(self, first: Index, end: Index) -> Iterator[None]:
        code, layout = self._code, self._layout
        code.variable(INT, self._packed_for.text, -1)
        code.variable(INT, self._is_extreme.text, 0)
        code.reserve(_IMAGE, reach := max(self._reach, floats_in(layout.image)))
        # What was past the last pixel may be denormal, and so slow.
        with code.loop("at", reach, start=0 if self._padding else floats_in(layout.image)) as at:
            code.set(_IMAGE[at], self._fill)
        with super().loop(first, end):
            for axis, inner in strides(self._counts).items():
                if isinstance((span := self._spans[axis]).first, Int):
                    code.define(span.first, UNSIGNED.cast(self.number) // inner % self._counts[axis] * span.most)
                    if isinstance(span.count, Int):
                        code.define(span.count, least(span.most, size(axis) - span.first))
            yield

    def write(self) -> None:
        """The body of that loop."""
        code, total, shape = self._code, self._stencil.total, self._layout.sums
        here = {axis: code.index(axis) - span.first for axis, span in self._spans.items()}
        code.addresses[total] = code.reserve(code.values_of(total), floats_in(shape)) + _offset(shape, here)
        if self._stencil.weights is not None:
            self._pack_weights(self._stencil.weights)
        self._pack_image(self._stencil.image, list(self._layout.image))
        self._reduce()
        if self._stencil.needs_finite_weights:
            with code.when(seldom(self._is_extreme)), code.each(list(self._spans.values())):
                code.set(code.addresses[total][0], repair.plain_sum(code, total))
        *outer, last = self._spans.values()
        output = code.loops.store.src[0].buf_uop
        with code.each(outer):
            for _ in self._in_vectors(last, may_repeat=output not in code.loops.store.src[1].toposort()):
                code.call("finish", code.loops.store)

    def _span(self, axis: UOp) -> Span:
        whole, piece = self._code.whole(axis), self._layout.pieces[axis]
        return whole if piece == whole.most else self._code.piece(whole, piece, whole.most % piece == 0)

    def _in_vectors(self, span: Span, may_repeat: bool = True) -> Iterator[None]:
        """Loops along a span, for clang to vectorise. In place of a masked vector, the last one overlaps the others."""
        code = self._code
        lanes = min(code.lanes, 1 << span.most.bit_length() - 1)
        if isinstance(span.count, int):
            whole, rest = span.count // lanes * lanes, span.count % lanes
            last = max(min(lanes, LANES[0]), 1 << (rest - 1).bit_length()) if may_repeat and rest > 1 else rest
            runs: list[tuple[Int | bool, Index, Index, int]] = [(True, 0, whole, whole)]
            runs += [(True, span.count - last, last, last)] * bool(rest)
        else:
            count = span.count
            end = UNSIGNED.cast(count) // lanes * lanes
            overlaps = (count > lanes) & (end < count) if may_repeat else INT.named("0")
            runs = [(True, 0, INT.cast(end), span.most)]
            runs += [(overlaps, count - lanes, lanes, lanes)] if may_repeat else []
            runs += [(overlaps < 1, INT.cast(end), count - INT.cast(end), 1)]
        for condition, start, length, longest in runs:
            with code.when(condition):
                if (width := min(lanes, 1 << longest.bit_length() - 1)) >= LANES[0]:
                    code.pragma(f"clang loop vectorize_width({width}) interleave_count(1) unroll(disable)")
                with code.loop("lane", length) as lane:
                    code.define(code.index(span.axis), span.first + start + lane)
                    yield

    def _pack_weights(self, weights: UOp) -> None:
        """Past the end of an axis its last weights are repeated, so that the array has no stale numbers."""
        code, shape = self._code, self._layout.weights
        code.reserve(_WEIGHTS, floats_in(shape))
        block = self.number // math.prod(count for axis, count in self._counts.items() if axis not in shape)
        with code.when(block.differs_from(self._packed_for)):
            code.set(self._packed_for, block)
            with contextlib.ExitStack() as scopes:
                counters = {}
                for axis in sorted(shape, key=lambda each: self._stencil.window_of(each) is not None):
                    counters[axis] = scopes.enter_context(code.loop(code.fresh_name(), shape[axis]))
                    at = (self._spans[axis].first if axis in self._spans else 0) + counters[axis]
                    is_exact = size(axis) % shape[axis] == 0 and shape[axis] == self._layout.pieces.get(
                        axis, size(axis)
                    )
                    code.define(code.index(axis), at if is_exact else least(at, size(axis) - 1))
                code.evaluate("weight", weights, _WEIGHTS[_offset(shape, counters)])
            if self._stencil.needs_finite_weights:
                code.helpers["has_infinity_or_nan"] = _HAS_EXTREME
                code.set(self._is_extreme, INT.call("has_infinity_or_nan", _WEIGHTS, floats_in(shape)))

    def _pack_image(self, value: UOp, axes: Sequence[UOp]) -> None:
        """The padding has loops of its own, so that no load is masked."""
        code, shape = self._code, self._layout.image
        for span, piece in self._pieces(value, axes[0]):
            if axes[1:]:
                with code.each([span]):
                    self._pack_image(piece, axes[1:])
                continue
            for _ in self._in_vectors(span):
                place = _IMAGE[_offset(shape, {axis: code.index(axis) - self._first_of(axis) for axis in shape})]
                if piece.op is Ops.CONST:
                    code.set(place, float(piece.arg))
                else:
                    code.evaluate(self._functions.setdefault(piece, f"pixel{len(self._functions)}"), piece, place)

    def _first_of(self, axis: UOp) -> Index:
        """Where the block starts along one of the image's axes."""
        for window in self._stencil.windows:
            if axis is window.pixel:
                return self._spans[window.output].first * window.stride // window.spread
        return self._spans[axis].first if axis in self._spans else 0

    def _pieces(self, value: UOp, axis: UOp) -> Iterator[tuple[Span, UOp]]:
        code, first, length = self._code, self._first_of(axis), self._layout.image[axis]
        if all(axis is not each.pixel for each in self._stencil.windows):
            yield self._spans.get(axis) or code.whole(axis), value
            return
        for start, end, piece in pieces_of(value, axis):
            if any(axis is own and low <= start and end <= high for own, low, high in self._padding):
                continue
            if isinstance(first, int):
                yield Span(axis, start, end - start, end - start), piece
                continue
            own_first = code.let(choose(INT, first < start, start, first))
            own_count = code.let(least(first + length, end) - own_first)
            with code.when(own_count > 0):
                yield Span(axis, own_first, own_count, min(length, end - start)), piece

    def _reduce(self) -> None:
        code, layout, lanes = self._code, self._layout, self._code.lanes
        counters: dict[UOp, Index] = {}
        with contextlib.ExitStack() as scopes:
            for axis in (each for each in layout.pieces if each not in (layout.along, layout.down)):
                counters[axis] = scopes.enter_context(code.loop(code.fresh_name(), self._steps(axis), unroll=False))
            for window in (each for each in self._stencil.windows if each.spread > 1):
                phase = code.loop(code.fresh_name(), window.spread, unroll=False)
                self._phases[window.output] = scopes.enter_context(phase)
            whole, rest = divmod(layout.sums[layout.along] // layout.unit(layout.along), self._vectors)
            edge = whole * self._vectors * lanes
            for start, end, vectors in ((0, edge, self._vectors), (edge, edge + rest * lanes, rest)):
                if start < end:
                    columns = least(end, self._steps(layout.along))
                    with code.loop("column", columns, vectors * lanes, start, unroll=False) as column:
                        self._tiles(counters | {layout.along: column}, vectors)

    def _steps(self, axis: UOp) -> Index:
        return divided_up(self._spans[axis].count, self._stencil.spread(axis))

    def _tiles(self, counters: _Counters, vectors: int) -> None:
        if (down := self._layout.down) is None:
            return self._tile(counters, vectors)
        with self._code.loop("row", self._steps(down), self._layout.rows, unroll=False) as row:
            self._tile({**counters, down: row}, vectors)

    def _tile(self, counters: _Counters, vectors: int) -> None:
        """The taps along the rows are written out, so that one load of pixels serves each row that it lies under."""
        code, layout, stencil = self._code, self._layout, self._stencil
        start = 0.0 if stencil.total.arg[0] is Ops.ADD else -math.inf
        shifts = [
            {layout.along: vector * code.lanes} | ({} if layout.down is None else {layout.down: row})
            for row, vector in itertools.product(range(layout.rows), range(vectors))
        ]
        registers = [code.variable(code.vector, start=start) for _ in shifts]
        window = stencil.window_of(layout.down)
        unrolled = window.tap if window and window.spread == 1 and size(window.tap) <= MOST_UNROLLED_TAPS else None
        taps = [{}] if unrolled is None else [{unrolled: tap} for tap in range(size(unrolled))]
        steps = [
            (self._pixel_offset(shift | tap), _offset(layout.weights, shift | tap), at)
            for at, shift in enumerate(shifts)
            for tap in taps
        ]
        with contextlib.ExitStack() as scopes:
            terms = {axis: scopes.enter_context(self._term_loop(axis)) for axis in layout.terms if axis is not unrolled}
            image = code.let(_IMAGE + self._pixel_offset({**counters, **terms}))
            weights = code.let(_WEIGHTS + _offset(layout.weights, {**counters, **terms})) if layout.weights else None
            pixels: dict[Index, Vector] = {}
            factors: dict[Index, Vector] = {}
            for pixel, weight, at in sorted(steps, key=lambda step: step[:2] if window else step[1::-1]):
                if pixel not in pixels:
                    pixels[pixel] = code.let(self._pixels(image + pixel))
                if stencil.weights is not None and weight not in factors:
                    address = (_WEIGHTS if weights is None else weights) + weight
                    factors[weight] = code.let(self._loaded(address, layout.along in layout.weights))
                self._accumulate(registers[at], pixels[pixel] * factors[weight] if factors else pixels[pixel])
        for register, shift in zip(registers, shifts):
            self._keep(register, {axis: at + shift.get(axis, 0) for axis, at in counters.items()})

    def _term_loop(self, axis: UOp) -> contextlib.AbstractContextManager[Int]:
        """Of a transposed convolution's taps, only those that meet a pixel in the present phase."""
        code, window = self._code, self._stencil.window_of(axis)
        if not window or window.spread == 1:
            return code.loop(code.fresh_name(), size(axis), unroll=bool(window) or size(axis) <= 2)
        spread, phase = window.spread, self._phases[window.output]
        first = (window.offset + spread - phase) * pow(window.dilation, -1, spread) % spread
        return code.loop(code.fresh_name(), size(axis), spread, first, unroll=False)

    def _pixel_offset(self, counters: _Counters) -> Index:
        places = dict(counters)
        for window in self._stencil.windows:
            reach = window.dilation * counters.get(window.tap, 0)
            if window.spread > 1 and window.tap in counters:
                reach = (reach + self._phases[window.output] - window.offset) // window.spread
            places[window.pixel] = window.stride * counters.get(window.output, 0) + reach
        return _offset(self._layout.image, places)

    @property
    def _reach(self) -> int:
        """How far into the image's array the last tile reads."""
        layout, last = self._layout, {}
        for axis, length in (layout.image | layout.sums).items():
            last[axis] = length // self._stencil.spread(axis) - 1
        for each in self._stencil.windows:
            taps = (each.dilation * (size(each.tap) - 1) + each.spread - 1 - each.offset) // each.spread
            last[each.pixel] = each.stride * last[each.output] + taps
        offset = _offset(layout.image, last)
        assert isinstance(offset, int)
        return offset + self._stride * self._code.lanes

    @property
    def _stride(self) -> int:
        """From one lane's pixel to the next one's."""
        return window.stride if (window := self._stencil.window_of(self._layout.along)) else 1

    @property
    def _order(self) -> Sequence[int]:
        """The output that each lane has."""
        return _QUICK_ORDER if (self._stride, self._code.lanes) == (2, len(_QUICK_ORDER)) else range(self._code.lanes)

    def _pixels(self, address: Pointer[Scalar]) -> Vector:
        if self._stride == 1:
            return self._loaded(address, self._layout.along not in self._stencil.filters)
        wide = self._code.vector_of(dtypes.float32, self._code.lanes << (self._stride - 1).bit_length())
        return self._code.vector.cast(address.to(wide)[0].shuffled([self._stride * at for at in self._order]))

    def _loaded(self, address: Pointer[Scalar], is_vector: bool) -> Vector:
        code = self._code
        return code.vector.cast(address.to(code.vector_of(dtypes.float32))[0] if is_vector else address[0])

    def _accumulate(self, register: Vector, term: Vector) -> None:
        code = self._code
        if self._stencil.total.arg[0] is Ops.ADD:
            return code.add(register, term)
        bits = code.vector_of(dtypes.int32)
        wins = code.let(bits.cast(register.combined("<", term)))
        code.set(register, code.vector.cast(wins & bits.cast(term) | ~wins & bits.cast(register)))

    def _keep(self, register: Vector, counters: _Counters) -> None:
        code, stencil = self._code, self._stencil
        outputs = {axis: stencil.spread(axis) * at + self._phases.get(axis, 0) for axis, at in counters.items()}
        place = code.values_of(stencil.total) + _offset(self._layout.sums, outputs)
        if (spread := stencil.spread(self._layout.along)) == 1:
            order = [self._order.index(at) for at in range(code.lanes)]
            return code.set(place.to(code.vector)[0], register if self._stride == 1 else register.shuffled(order))
        with code.loop("lane", code.lanes) as lane:
            code.set(place[lane * spread], register[lane])


def _offset(shape: Shape, counters: _Counters) -> Index:
    return sum(counters[axis] * stride for axis, stride in strides(shape).items() if axis in counters)
