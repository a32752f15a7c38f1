"""Unpack a layer's weights once into float16, so that tensor cores can multiply them by a whole prompt.

Where the kernel multiplies in float32, rounding to float16 would change its result. So each number is stored as two
pieces of float16, a high and a low one. The pieces are further rows of one plain matrix product, and the last part adds
their products up. The pieces cannot hold extreme numbers, so a repair sums the outputs that meet one in the plain way.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, UOp

from autotune.compiler.codegen import halves
from autotune.compiler.kernel import packed_bytes
from autotune.compiler.recipes import gpu_repair
from autotune.compiler.recipes.kind import FirstTries, Kind, has_workgroups
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, unravelled, volume
from autotune.compiler.recipes.products import Operand, operands
from autotune.compiler.recipes.rewrites.rewriting import Rewrite, offset_along
from autotune.compiler.recipes.weights import weights_of
from autotune.model.candidate import Candidate

_MOST_PARTS = 7  # two for each side, the product, the repair, and the rest of the kernel
_TILE = 16  # every tensor core's sides divide this
_LEAST_TOKENS = 8
_HIGH_BITS, _LOW_PIECE = 0xFFFFE000, 2.0**-10  # the bits of a float32 that float16 has; what 1 in a low piece is worth
_LEAST_HALF, _LEAST_NORMAL, _LARGEST_SCALED = 2.0**-24, 2.0**-14, 2.0**14
# A row is scaled by its largest number. Below this range that underflows, and above it the others are lost beside it.
_LEAST_LARGEST, _GREATEST_LARGEST = 2.0**-60, 2.0**30


def first_tries(loops: KernelLoops) -> FirstTries:
    if volume(_product(loops)[1].axes) >= _LEAST_TOKENS:
        yield {}, 0.9 if _has_cores(loops.renderer) else 0.2


def build(loops: KernelLoops) -> UOp:
    total, *sides = _product(loops)
    rewrite, terms = Rewrite(loops, _MOST_PARTS), sorted(total.src[1:], key=lambda axis: axis.arg[:-1])
    numbers = itertools.count(1 + max(axis.arg[0] for axis in loops.axes))
    is_in_halves = (total.src[0].src[0] if total.src[0].op is Ops.CAST else total.src[0]).dtype == dtypes.float16
    tokens, weights = (_Matrix(rewrite, side, terms, next(numbers), is_in_halves) for side in sides)

    token, row = (UOp.range(each.height, next(numbers)) for each in (tokens, weights))
    term = UOp.range(volume(terms), next(numbers), AxisType.REDUCE)
    product = tokens.memory.index(token * size(term) + term) * weights.memory.index(row * size(term) + term)
    summed = product.cast(dtypes.float32).reduce(term, arg=Ops.ADD)
    products = rewrite.set_aside(summed if _has_cores(loops.renderer) else halves.widened(summed), [token, row]).src[0]

    pairs = list(itertools.product(tokens.pieces, weights.pieces))
    places = [ours * weights.height + theirs for (ours, _), (theirs, _) in pairs]
    first, *others = (products.index(at) * (ours[1] * theirs[1]) for at, (ours, theirs) in zip(places, pairs))
    quick = sum(others, first) * tokens.scale * weights.scale
    repaired = rewrite.new_scratch(dtypes.float32, volume(sides[0].axes) * weights.height).index(places[0])
    rewrite.add_repair(_repair(loops, total, quick, repaired, numbers))
    rewrite.replace(total, gpu_repair.is_not_finite(quick).where(repaired, quick).cast(total.dtype))
    return rewrite.finish()


def _repair(loops: KernelLoops, total: UOp, quick: UOp, place: UOp, numbers: Iterator[int]) -> UOp:
    """A store of each sum, with a thread for each."""
    axes = loops.outputs_of(total)
    count, threads = gpu_repair.count(axes), gpu_repair.threads(loops.renderer)
    group, thread = gpu_repair.grid((count + (threads - 1)) // threads, loops.renderer, numbers)
    exists = (number := group * threads + thread) < count
    position = unravelled(exists.where(number, 0), axes)
    quick, plain, place = (each.substitute(position, walk=True) for each in (quick, total, place))
    value = gpu_repair.redone(quick, exists & gpu_repair.is_not_finite(quick), plain, numbers)
    return place.src[0].index(place.src[1].valid(exists)).store(value)


def for_candidate(part: UOp, candidate: Candidate) -> UOp:
    """A tensor core keeps the product of two float16 numbers whole. Any other code must multiply them as float32."""
    return part if any(opt.op == "TC" for opt in candidate.opts or ()) else halves.widened(part)


class _Matrix:
    """One side of the product in scratch. Its rows are padded with whatever was there, which no output depends on.

    Where the pieces cannot hold a number, they or its row's scale are not finite, which calls for the repair.
    """

    def __init__(self, rewrite: Rewrite, side: Operand, terms: Sequence[UOp], number: int, is_in_halves: bool) -> None:
        value, axes, self.scale = side.value, [*side.axes, *terms], UOp.const(1.0, dtypes.float32)
        fits = value.op is Ops.CAST and value.src[0].dtype == dtypes.float16  # so the program says
        if fits and (is_in_halves or not packed_bytes.is_round_trip(value)):
            stored, worths = value.src[0], [1.0]
        else:
            if not fits:  # each row is scaled into the range of float16
                largest = value.maximum(-value).reduce(*terms, arg=Ops.MAX)
                is_extreme = (largest < _LEAST_LARGEST) | (largest > _GREATEST_LARGEST)
                scale = (largest > 0).where(is_extreme.where(math.inf, largest * (1 / _LARGEST_SCALED)), 1.0)
                self.scale = rewrite.set_aside(scale, side.axes)
                value = value * self.scale.reciprocal()
            else:
                value = ((value.maximum(-value) < _LEAST_HALF) & value.ne(0)).where(math.inf, value)
            axes.insert(0, piece := UOp.range(2, number))
            masked = (value.bitcast(dtypes.uint32) & _HIGH_BITS).bitcast(dtypes.float32)
            high = (value.maximum(-value) < _LEAST_NORMAL).where(0.0, masked)
            stored, worths = (piece < 1).where(high, (value - high) / _LOW_PIECE), [1.0, _LOW_PIECE]
        count = volume(side.axes)
        self.height = -(-len(worths) * count // _TILE) * _TILE
        self.memory = rewrite.set_aside(stored.cast(dtypes.float16), axes, self.height * volume(terms)).src[0]
        self.pieces = [(offset_along(side.axes) + at * count, worth) for at, worth in enumerate(worths)]  # their rows


def _product(loops: KernelLoops) -> tuple[UOp, Operand, Operand]:
    """The heaviest sum, its activations and its weights. Raises Unfit."""
    total = max(loops.sums, key=lambda each: volume(each.src[0].ranges), default=None)
    if total is not None and dtypes.is_float(total.dtype) and (sides := operands(loops, total)):
        is_plain = len(loops.outputs_of(total)) == sum(len(side.axes) for side in sides)
        for tokens, weights in (sides, sides[::-1]) if is_plain else ():
            found = weights_of(loops, total, weights.value)
            if found and found.is_packed and found.terms % _TILE == 0:
                return total, tokens, weights
    raise Unfit(f"it is not one matrix of packed weights times another, with a multiple of {_TILE} terms")


def _has_cores(renderer: Renderer) -> bool:
    return any((core.dtype_in, core.dtype_out) == (dtypes.float16, dtypes.float32) for core in renderer.tensor_cores)


KIND = Kind("parts", has_workgroups, {}, first_tries, build, for_candidate=for_candidate)
