"""Find the sliding window whose gradient a sum is.

tinygrad makes windows by repeating an axis, and cutting the repeats into rows that are a little longer. The gradient is
then a sum over the repeats, with a division in each index, and with most of its terms masked out. Here the mask is
worked out for every repeat and position, and a window is accepted only if it gives exactly the same terms.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.carries import FUNCTIONS
from autotune.compiler.recipes.loops import size

Form = tuple[int, int, int]
_MOST_TABULATED = 1 << 18  # repeats times positions


@dataclass(frozen=True)
class Slide:
    """Along one axis, tap `k` of window `w` lies at position `dilation * k + stride * w - padding`."""

    repeat: UOp  # the sum's axis
    position: UOp  # the output's
    taps: int
    windows: int
    stride: int
    dilation: int
    padding: int
    # What the kernel's indices and tests come to where the mask holds, each as `a * k + b * w + c`.
    forms: Mapping[UOp, Form] = field(default_factory=dict)

    @property
    def turns(self) -> int:
        """The most windows that cover one position."""
        return -(-self.taps // self.stride) if self.dilation == 1 else self.taps

    def at(self, position: Any, turn: Any) -> tuple[Any, Any, Any]:
        """A tap and a window for each turn, and whether they exist and cover this position. It takes nodes or ints."""
        padded = position + self.padding
        if self.dilation == 1:
            tap, window = turn * self.stride + padded % self.stride, padded // self.stride - turn
            return tap, window, (tap < self.taps) & (window >= 0) & (window < self.windows)
        start = padded - turn * self.dilation
        is_inside = (start >= 0) & (start < self.windows * self.stride)
        return turn, start // self.stride, is_inside & (start % self.stride < 1)

    def in_terms_of(self, tap: UOp, window: UOp) -> dict[UOp, UOp]:
        def written(node: UOp, a: int, b: int, c: int) -> UOp:
            start = UOp.const(bool(c) if node.dtype == dtypes.bool else c)
            return sum((axis * factor for axis, factor in ((tap, a), (window, b)) if factor), start)

        return {node: written(node, *form) for node, form in self.forms.items()}


def slides_of(repeats: Sequence[UOp], outputs: Sequence[UOp], tests: Sequence[UOp], term: UOp) -> list[Slide]:
    """`tests` are the parts of the mask around `term`. Those that a slide stands for are among its `forms`.

    An outer axis's indices may hold carries from an inner one's, which are zero where that one's mask holds. So the
    inner axes go first, and leave their constants behind.
    """
    divisions = (node for node in UOp.sink(*tests).toposort() if node.op in (Ops.FLOORDIV, Ops.FLOORMOD))
    if not any(repeat in node.ranges for node in divisions for repeat in repeats):
        return []
    slides: list[Slide] = []
    constants: dict[UOp, int] = {}
    for repeat in sorted(repeats, key=lambda axis: axis.arg[:-1], reverse=True):
        unused = [axis for axis in reversed(outputs) if all(axis is not each.position for each in slides)]
        met = [axis for axis in unused if any(axis in test.ranges and repeat in test.ranges for test in tests)]
        for position in met or unused[:1]:
            if slide := _slide(repeat, position, tests, term, constants):
                slides.insert(0, slide)
                constants |= {node: c for node, (a, b, c) in slide.forms.items() if not (a or b)}
                break
    return slides


def _slide(repeat: UOp, position: UOp, tests: Sequence[UOp], term: UOp, constants: Mapping[UOp, int]) -> Slide | None:
    shape = size(repeat), size(position)
    if any(axis.src[0].op is not Ops.CONST for axis in (repeat, position)) or math.prod(shape) > _MOST_TABULATED:
        return None
    grid = dict(zip((repeat, position), map(list, zip(*itertools.product(*map(range, shape))))))
    tables = _tabulated(UOp.sink(*tests), grid, constants)
    mask = list(map(all, zip(*(tables[test] for test in tests if test in tables))))
    if all(mask) or not any(mask):
        return None
    grid = {axis: list(itertools.compress(values, mask)) for axis, values in grid.items()}
    repeats_a_tap = math.gcd(*grid[repeat]) or 1
    taps, positions = [each // repeats_a_tap for each in grid[repeat]], grid[position]
    firsts = [next(group)[1] for _, group in itertools.groupby(zip(taps, positions), lambda each: each[0])]
    for dilation in sorted({1, *(b - a for a, b in itertools.pairwise(firsts) if b > a)}):
        starts = [at - dilation * tap for at, tap in zip(positions, taps)]
        padding = -min(starts)
        stride = math.gcd(*(start + padding for start in starts)) or 1
        windows = [(start + padding) // stride for start in starts]
        slide = Slide(repeat, position, max(taps) + 1, max(windows) + 1, stride, dilation, padding)
        if _terms_of(slide) == sorted(zip(positions, taps, windows)):
            tables = _tabulated(UOp.sink(term, *tests), grid, constants)
            forms = {node: form for node, values in tables.items() if (form := _form(values, taps, windows))}
            usable = {node: form for node, form in forms.items() if node.dtype != dtypes.bool or not any(form[:2])}
            return replace(slide, forms=usable)
    return None


def _tabulated(root: UOp, grid: Mapping[UOp, list[int]], constants: Mapping[UOp, int]) -> dict[UOp, list[int]]:
    """The value of each node that varies with the grid's axes alone, at each of its points."""
    tables, fixed = dict(grid), dict(constants)
    for node in root.toposort():
        if node.op is Ops.CONST and isinstance(node.arg, int):
            fixed[node] = node.arg
        elif node in fixed or node.op not in FUNCTIONS:
            continue
        elif all(source in fixed for source in node.src):
            fixed[node] = FUNCTIONS[node.op](*(fixed[source] for source in node.src))
        elif all(source in tables or source in fixed for source in node.src):
            operands = (tables[each] if each in tables else itertools.repeat(fixed[each]) for each in node.src)
            tables[node] = list(map(FUNCTIONS[node.op], *operands))
    return tables


def _terms_of(slide: Slide) -> list[tuple[int, int, int]]:
    """Each as a position, a tap and a window."""
    found = ((at, *slide.at(at, turn)) for at in range(size(slide.position)) for turn in range(slide.turns))
    return sorted((at, tap, window) for at, tap, window, exists in found if exists)


def _form(values: Sequence[int], taps: Sequence[int], windows: Sequence[int]) -> Form | None:
    """Whole numbers with which `a * tap + b * window + c` gives every value. The taps are in order."""
    along = next((at for at in range(1, len(taps)) if taps[at] == taps[at - 1]), 0)
    b = (values[along] - values[along - 1]) // (windows[along] - windows[along - 1]) if along else 0
    a = (values[-1] - values[0] - b * (windows[-1] - windows[0])) // (taps[-1] - taps[0] or 1)
    c = values[0] - a * taps[0] - b * windows[0]
    return (a, b, c) if all(a * k + b * w + c == value for k, w, value in zip(taps, windows, values)) else None
