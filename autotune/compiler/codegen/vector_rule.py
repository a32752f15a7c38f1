"""Which kind of vector kernel beats tinygrad's default on one thread, and with which numbers.

The default writes a reduction of up to 32 terms out in full, and clang then makes good vector code of it, where its
loads are contiguous. A longer one stays a loop of at most four lanes. An exponential mostly stays scalar.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Literal, NamedTuple

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler import recipes
from autotune.compiler.kernel import inspection, packed_bytes
from autotune.compiler.recipes.loops import KernelLoops, size, volume
from autotune.compiler.recipes.products import Operand, operands
from autotune.compiler.recipes.routing import chosen_matrix
from autotune.compiler.recipes.stencils import as_a_stencil, stencil_of
from autotune.compiler.recipes.vector import stencil
from autotune.compiler.recipes.vector.code import LANES
from autotune.compiler.recipes.vector.experts import is_worth_grouping
from autotune.compiler.recipes.vector.writer import vector_unit
from autotune.compiler.recipes.weights import Weights, matrix_times_vector
from autotune.model.candidate import Recipe

_UNROLLED = 32  # the most terms that the default writes out
_TRANSCENDENTAL = Ops.EXP2, Ops.LOG2, Ops.THREEFRY  # those that clang makes vector code of, when it is asked to
_LEAST_SIDE = 8  # of a product, for packing the other side to pay whatever its layout
# How many vectors may stream the same weights in turn: quantised or cached ones, and those that wait for memory.
_MOST_CHEAP_PASSES, _MOST_PASSES = 6, 3
_CACHED_WEIGHTS = 512 << 10
_LONG_ROW = 32  # outputs, beside which a scalar end counts for little
_LEAST_PLAIN_OUTPUTS = 128 << 10  # for a pass over memory to gain from the threads


class Way(NamedTuple):
    """How a reduction wants to be computed. Those of one kernel can share its loops only if they agree."""

    kind: Literal["stencil", "experts", "packed", "tiles", "rows", "columns"]
    axes: tuple[tuple[UOp, ...], ...] = ()  # the output axes of the vectors, and for `tiles` those of the rows

    @property
    def packs(self) -> bool:
        """Whether it works an operand out once, for many outputs."""
        return self.kind in ("stencil", "experts", "packed", "tiles")


def choose(loops: KernelLoops) -> Recipe | None:
    if turned := first_tries("turned", loops):
        return turned[0]
    total = max(loops.reductions, key=lambda each: volume(each.src[0].ranges), default=None)
    way = (total is not None and way_of(loops, total)) or _elementwise(loops)
    if not way:
        return None
    tries = first_tries(way.kind, loops)
    if way.kind == "experts" and not tries:  # other sums are fused with it
        tries = first_tries("packed", loops)
    if way.kind == "columns":
        return _columns(loops, way.axes[0][0], tries)
    return next(iter(tries), None)


def first_tries(kind: str, loops: KernelLoops) -> list[Recipe]:
    """The likeliest first."""
    tries = sorted(recipes.KINDS[kind].first_tries(loops), key=lambda each: -each[1])
    return [Recipe(kind).with_numbers(**numbers) for numbers, _ in tries]


def suits_a_stencil(loops: KernelLoops) -> bool:
    return (found := stencil_of(loops)) is not None and stencil.is_the_best_kind(found)


def way_of(loops: KernelLoops, total: UOp) -> Way | None:
    """None where the default's code for it is as good as any."""
    if total not in loops.sums or any(each not in loops.sums for each in _nodes(total.src[0], Ops.REDUCE)):
        return None
    if (found := as_a_stencil(loops, total)) and stencil.is_the_best_kind(found):
        return Way("stencil", (total.src[1:],))  # it shares its loops with no other
    sides = operands(loops, total)
    shorter = min((volume(side.axes) for side in sides or ()), default=1)
    if shorter < 2 * _LEAST_SIDE and _groups_by_expert(loops, total):
        return Way("experts", (total.src[1:],))  # it has its loops to itself
    if shorter <= _MOST_CHEAP_PASSES and _streams_weights(loops, total):
        return Way("packed")
    if sides and shorter >= _LEAST_SIDE * (1 if dtypes.is_float(total.dtype) else 2):
        return _tiles(loops, total, sides)
    if not dtypes.is_float(total.dtype):  # clang is free to reorder a sum of integers, and so vectorises it
        return None
    if packed_bytes.packed_buffers(total):  # clang does not vectorise their unpacking
        return _tiles(loops, total, sides) if sides else None
    plain = _along_terms(loops, total) or _along_outputs(loops, total, has_reuse=bool(sides))
    is_gathered = sides and _uneven_steps(loops, max(sides, key=lambda side: volume(side.axes)).value)
    if sides and shorter > (4 if is_gathered or (plain and not _has_transcendentals(total)) else 2):
        return _tiles(loops, total, sides) or plain
    return plain or _narrow_maximum(loops, total)


def _groups_by_expert(loops: KernelLoops, total: UOp) -> bool:
    chosen = chosen_matrix(loops, total)
    return chosen is not None and _is_dense(chosen.product.weights) and is_worth_grouping(chosen)


def _streams_weights(loops: KernelLoops, total: UOp) -> bool:
    """Whether it is a matrix times a few vectors, and each row of the matrix is one run of memory."""
    if volume(total.src[1:]) < _UNROLLED or not (product := matrix_times_vector(loops, total)):
        return False
    weights, rows = product.weights, volume(product.rows)
    passes = volume(axis for axis in product.batch if axis not in weights.main.row.ranges)
    is_cheap_to_repeat = weights.is_packed or rows * weights.terms <= _CACHED_WEIGHTS
    most_passes = _MOST_CHEAP_PASSES if is_cheap_to_repeat else _MOST_PASSES
    return passes <= most_passes and _is_dense(weights) and bool(first_tries("packed", loops))


def _is_dense(weights: Weights) -> bool:
    steps = (abs(after - before) for before, after in itertools.pairwise(weights.main.offsets))
    if not weights.is_packed:
        return all(step == 1 for step in steps)
    return sum(step * weights.main.buffer.dtype.itemsize > 4 for step in steps) <= weights.terms // 16  # for scales


def _tiles(loops: KernelLoops, total: UOp, sides: tuple[Operand, Operand]) -> Way | None:
    """A tile's sums pass through scratch, which only enough terms repay."""
    if _is_costly(loops):
        least = 4
    elif dtypes.is_int(total.dtype):
        least = _UNROLLED
    else:
        least = 12 if _is_contiguous(loops, total.src[0], loops.outputs_of(total)[-1]) else 8
    return Way("tiles", tuple(side.axes for side in sides)) if volume(total.src[1:]) >= least else None


def _along_terms(loops: KernelLoops, total: UOp) -> Way | None:
    """Joining the lanes of each output takes as long as several vectors of terms."""
    axis, terms = loops.reduced_axes(total)[-1], volume(total.src[1:])
    if _has_transcendentals(total):
        is_long = _default_is_scalar(loops, total)
    else:
        is_padded = any(axis in load.src[1].get_valid().ranges for load in loops.loads(total.src[0]))
        is_long = terms > _UNROLLED and size(axis) >= 16 and not is_padded
    return Way("rows") if is_long and size(axis) >= LANES[1] and _is_contiguous(loops, total.src[0], axis) else None


def _along_outputs(loops: KernelLoops, total: UOp, has_reuse: bool) -> Way | None:
    is_padded = any(load.src[1].op is Ops.WHERE for load in loops.loads(total.src[0]))
    axes = [axis for axis in loops.outputs_of(total) if size(axis) > LANES[1]]
    if not (way := _columns_along(axis for axis in axes if _is_contiguous(loops, total.src[0], axis))):
        return None
    if volume(total.src[1:]) > _UNROLLED or (_has_transcendentals(total) and _default_is_scalar(loops, total)):
        return None if is_padded and has_reuse else way
    if _default_has_own_vectors(loops):
        return way if _is_costly(loops) else None
    # clang leaves a short row of a padded image scalar.
    return way if is_padded and not has_reuse and size(way.axes[0][0]) < _UNROLLED else None


def _elementwise(loops: KernelLoops) -> Way | None:
    """Where clang vectorises the default's own loop, there is nothing to gain on one thread."""
    outputs = volume(loops.outputs)
    is_a_copy = loops.operations() < outputs  # which `columns` would not share out
    if loops.reductions or is_a_copy or _nodes(loops.store, Ops.SIN, Ops.POW):
        return None
    if not (is_costly := _is_costly(loops)) and outputs < _LEAST_PLAIN_OUTPUTS:
        return None
    axes = (axis for axis in loops.outputs[-1:] if size(axis) >= (LANES[1] if is_costly else _LONG_ROW))
    way = _columns_along(axis for axis in axes if _is_contiguous(loops, loops.store, axis))
    return way if way and (_is_narrow(loops.store.src[0]) or _default_has_own_vectors(loops)) else None


def _narrow_maximum(loops: KernelLoops, total: UOp) -> Way | None:
    """The default compares 16-bit floats one by one, so here even gathered vectors gain."""
    is_narrow = total.arg[0] is Ops.MAX and _is_narrow(total) and volume(total.src[1:]) >= 4
    return _columns_along(axis for axis in loops.outputs_of(total)[-1:] if is_narrow and size(axis) >= _LONG_ROW)


def _is_narrow(node: UOp) -> bool:
    return node.dtype in (dtypes.float16, dtypes.bfloat16)


def _is_costly(loops: KernelLoops) -> bool:
    """Whether an output takes much arithmetic besides its terms. Rounding to bfloat16 is done with integers."""
    after = loops.store.toposort(lambda node: node.op is not Ops.REDUCE)
    rounds = any(node.dtype == dtypes.bfloat16 and node.op in (Ops.ADD, Ops.MUL) for node in after)
    return rounds or loops.store.src[0].dtype == dtypes.bfloat16 or _has_transcendentals(loops.store)


def _default_is_scalar(loops: KernelLoops, total: UOp) -> bool:
    """Whether it works out the transcendentals of this reduction's terms one by one."""
    is_a_loop = volume(total.src[1:]) > _UNROLLED or any(axis.src[0].op is not Ops.CONST for axis in total.src[1:])
    return is_a_loop or _innermost_upcast(loops) % 4 == 0


def _default_has_own_vectors(loops: KernelLoops) -> bool:
    """Whether it upcasts its innermost output axis. clang then seldom vectorises that loop."""
    return _innermost_upcast(loops) > 1


def _innermost_upcast(loops: KernelLoops) -> int:
    turns = inspection.default_upcasts(loops.kernel, loops.renderer)
    return next((size(axis) // turns.get(axis.arg[:-1], size(axis)) for axis in loops.as_scheduled.outputs[-1:]), 1)


def _columns_along(axes: Iterable[UOp]) -> Way | None:
    return next((Way("columns", ((axis,),)) for axis in reversed(list(axes))), None)


def _columns(loops: KernelLoops, axis: UOp, tries: list[Recipe]) -> Recipe | None:
    """The first try, if its vectors lie along this axis, with steps that fit the axis."""
    inside = loops.outputs[loops.outputs.index(axis) :]
    if not tries or dict(tries[0].numbers)["axis"] != sum(each not in loops.outer_halves for each in inside) - 1:
        return None
    if not loops.sums:
        return tries[0]
    widest, _ = vector_unit(loops.renderer)
    steps = [(lanes, vectors) for lanes in LANES[::-1] if lanes <= widest for vectors in (4, 2, 1)]
    lanes, vectors = min(steps, key=lambda step: _time_for_a_term(size(axis), *step))
    return tries[0].with_numbers(lanes=lanes, vectors=vectors)


def _time_for_a_term(length: int, lanes: int, vectors: int) -> int:
    """Along one run of outputs, in additions. One vector alone waits for its last addition."""
    steps, rest = divmod(length, lanes * vectors)
    needed = -(-rest // lanes)
    if not rest:
        last = 0
    elif rest.bit_count() == 1 and rest >= LANES[0]:
        last = max(2, needed)
    elif rest % lanes and lanes == LANES[-1]:  # with a mask
        last = 2 * needed
    else:
        last = 2 * rest  # one at a time
    return steps * max(2, vectors) + last


def _is_contiguous(loops: KernelLoops, node: UOp, axis: UOp) -> bool:
    """Whether each of its loads stays in place along the axis, or moves on by one element."""
    return not any(axis in each.ranges for each in _uneven_steps(loops, node)) and not loops.step(node, axis)


def _uneven_steps(loops: KernelLoops, node: UOp) -> list[UOp]:
    """The divisions and lookups in the addresses of its loads."""
    addresses = [load.src[1].get_idx() for load in loops.loads(node) if len(load.src) > 1]
    return _nodes(UOp.sink(*addresses), Ops.FLOORDIV, Ops.FLOORMOD, Ops.INDEX)


def _has_transcendentals(node: UOp) -> bool:
    """Of a reduction, only in its terms. One that is worked out once for many positions does not count."""
    body = node.src[0] if node.op is Ops.REDUCE else node
    return any(volume(each.ranges) * 8 >= volume(body.ranges) for each in _nodes(body, *_TRANSCENDENTAL))


def _nodes(root: UOp, *ops: Ops) -> list[UOp]:
    return [node for node in root.toposort() if node.op in ops]
