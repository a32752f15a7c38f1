"""The gradient of a pooling, or of a convolution's input, as a sum over only the windows that cover each position."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tinygrad import codegen
from tinygrad.dtype import Invalid, dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, UOp, graph_rewrite

from autotune.compiler.recipes import rounding
from autotune.compiler.recipes.kind import FirstTries
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size
from autotune.compiler.recipes.rewrites import weight_repair
from autotune.compiler.recipes.rewrites.rewriting import Rewrite, rewrite_kind
from autotune.compiler.recipes.sliding import Slide, slides_of
from autotune.model.numbers import switch

# Whether a convolution's product has a part of its own, with an output for each tap.
NUMBERS = {"apart": switch(settled=True)}
_FIRST_AXIS = 1000  # beyond any kernel's own


@dataclass(frozen=True)
class _Gradient:
    total: UOp
    term: UOp  # without the mask
    slides: list[Slide]
    other_axes: list[UOp]  # of the sum
    other_tests: list[UOp]  # of the mask

    @property
    def has_inner_sum(self) -> bool:
        return any(set(node.ranges) & set(self.total.src[1:]) for node in self.term.toposort() if node.op is Ops.REDUCE)


def first_tries(loops: KernelLoops) -> FirstTries:
    if not (gradients := list(_gradients(loops))):
        return
    chance = 1.0
    if any(each.has_inner_sum for each in gradients):
        with contextlib.suppress(Unfit):
            build(loops, apart=1)
            yield {"apart": 1}, chance
            chance = 0.3
    yield {}, chance


def build(loops: KernelLoops, apart: int) -> UOp:
    if not (gradients := list(_gradients(loops))):
        raise Unfit("none of its sums is the gradient of a sliding window")
    rewrite, numbers = Rewrite(loops), itertools.count(_FIRST_AXIS)

    def axis(length: int, kind: AxisType) -> UOp:
        return UOp.range(length, next(numbers), kind) if length > 1 else UOp.const(0)

    weights, unmasked = list[UOp](), dict[UOp, UOp]()  # of the products, and each one's sum with no mask around it
    for each in gradients:
        turns = [axis(slide.turns, AxisType.REDUCE) for slide in each.slides]
        taps, windows, exist = zip(*(slide.at(slide.position, turn) for slide, turn in zip(each.slides, turns)))
        mask = _all([*exist, *(_term_at(each, test, taps, windows) for test in each.other_tests)])
        axes, product = [*each.other_axes, *turns], None
        if apart and each.has_inner_sum:
            own_taps = [axis(slide.taps, AxisType.WEAK) for slide in each.slides]
            own_windows = [axis(slide.windows, AxisType.WEAK) for slide in each.slides]
            load = _set_aside(loops, rewrite, each, own_taps, own_windows)
            pairs = zip([*own_taps, *own_windows], [*taps, *windows])
            term = _masked(load.substitute({own: at for own, at in pairs if own.op is Ops.RANGE}, walk=True), mask)
        elif each.term.op is Ops.REDUCE and each.term.arg == each.total.arg and each.term.dtype == each.total.dtype:
            (product, its_weights), axes = _product(each, taps, windows, mask), [*each.term.src[1:], *axes]
            # Without this mask, an infinite weight would meet the other factor's zero, and give NaN.
            term, weights = mask.where(product, product.const_like(0)), weights + its_weights
        else:
            term = _masked(_term_at(each, each.term, taps, windows), mask)
        axes = [one for one in axes if one.op is Ops.RANGE]
        rewrite.replace(each.total, each.total.replace(src=(term, *axes)) if axes else term)
        if product is not None:
            unmasked[each.total] = each.total.replace(src=(product, *axes))
    if not (weights and weight_repair.suits(loops)):
        return rewrite.finish()
    exact = rewrite.replaced(loops.store)
    for total, quick in unmasked.items():
        rewrite.replace(total, quick)
    return rewrite.finish(lambda: weight_repair.add(loops, rewrite, weights, exact, numbers))


def _gradients(loops: KernelLoops) -> Iterator[_Gradient]:
    for total in (each for each in loops.float_sums if each.arg[0] is Ops.ADD):
        (term, *axes), tests = total.src, list[UOp]()
        while term.op is Ops.WHERE and term.src[2].op is Ops.CONST and term.src[2].arg in (0, Invalid):
            tests, term = [*tests, *term.src[0].split_uop(Ops.AND)], term.src[1]
        slides = slides_of(axes, loops.outputs, tests, term)
        if any(slide.turns < size(slide.repeat) for slide in slides):
            other_axes = [axis for axis in axes if all(axis is not slide.repeat for slide in slides)]
            other_tests = [test for test in tests if all(test not in slide.forms for slide in slides)]
            yield _Gradient(total, rounding.kept_apart(term, axes), slides, other_axes, other_tests)


def _term_at(gradient: _Gradient, term: UOp, taps: Sequence[UOp], windows: Sequence[UOp]) -> UOp:
    """Its loads have lost their masks, so it may be evaluated only for taps and windows that exist."""
    instead: dict[UOp, UOp] = {}
    for slide, tap, window in zip(gradient.slides, taps, windows):
        instead |= slide.in_terms_of(tap, window)
    return term.substitute(instead, walk=True)


def _set_aside(
    loops: KernelLoops, rewrite: Rewrite, gradient: _Gradient, taps: Sequence[UOp], windows: Sequence[UOp]
) -> UOp:
    """This also computes the terms of taps that lie in the padding, so their loads have to be within bounds."""
    term = _simplified(_term_at(gradient, gradient.term, taps, windows))
    if gradient.other_tests or not all(map(_is_within_bounds, _loads(term))):
        raise Unfit("its terms cannot be computed without their mask")
    own = [axis for axis in (*gradient.other_axes, *taps, *windows) if axis in term.ranges]
    return rewrite.set_aside(term, [*loops.outputs_of(term), *own])


def _product(gradient: _Gradient, taps: Sequence[UOp], windows: Sequence[UOp], mask: UOp) -> tuple[UOp, list[UOp]]:
    """The inner sum's term, for one sum over both, and its weights at any tap.

    Weights get no mask by position, so `tiles` sees a product.
    """
    taps_exist = _all([tap < slide.taps for slide, tap in zip(gradient.slides, taps)])
    any_taps = [UOp.range(slide.taps, _FIRST_AXIS - 1 - at) for at, slide in enumerate(gradient.slides)]
    positions, weights, others = {slide.position for slide in gradient.slides}, list[UOp](), list[UOp]()
    at_any_tap = []
    for factor in _factors(gradient.term.src[0]):
        anywhere = _simplified(_term_at(gradient, factor, any_taps, windows))
        is_weight = not positions & set(anywhere.ranges) and all(map(_is_within_bounds, _loads(anywhere)))
        (weights if is_weight else others).append(_term_at(gradient, factor, taps, windows))
        at_any_tap += [anywhere] * is_weight
    rest = functools.reduce(operator.mul, others) if others else weights.pop()
    product = functools.reduce(operator.mul, (_masked(each, taps_exist) for each in weights), _masked(rest, mask))
    return product, at_any_tap


def _simplified(value: UOp) -> UOp:
    return graph_rewrite(value, codegen.sym)


def _factors(node: UOp) -> list[UOp]:
    if node.op is Ops.CAST and dtypes.is_float(node.src[0].dtype) and node.src[0].dtype.itemsize < node.dtype.itemsize:
        return [factor.cast(node.dtype) for factor in _factors(node.src[0])]
    return list(node.split_uop(Ops.MUL))


def _masked(value: UOp, mask: UOp) -> UOp:
    """Zero where the mask is false. Nothing is loaded there."""
    done: dict[UOp, UOp] = {}
    for old in value.toposort():
        done[old] = node = old.replace(src=tuple(done[source] for source in old.src))
        if node.op is Ops.INDEX and len(node.src) > 1:
            offset = (node.src[1].get_valid() & mask).where(node.src[1].get_idx(), UOp.const(Invalid))
            done[old] = node.replace(src=(node.src[0], offset))
    return mask.where(done[value], value.const_like(0))


def _loads(value: UOp) -> list[UOp]:
    return [node for node in value.toposort() if node.op is Ops.INDEX and len(node.src) > 1]


def _is_within_bounds(load: UOp) -> bool:
    offset = load.src[1].get_idx()
    return offset.vmin >= 0 and offset.vmax < load.buf_uop.max_numel()


def _all(tests: Sequence[UOp]) -> UOp:
    return functools.reduce(operator.and_, tests)


KIND = rewrite_kind(NUMBERS, first_tries, build)
