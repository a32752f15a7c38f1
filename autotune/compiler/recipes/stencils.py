"""Read a reduction as a window that slides over an image: a convolution, a transposed convolution or a pooling."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tinygrad import codegen
from tinygrad.dtype import Invalid, dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp, graph_rewrite

from autotune.compiler.recipes import masks
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume

_FIRST_AXIS = 2000  # beyond any kernel's own
_MOST_SPREAD = 4096
_ONE = None  # in a linear form, what the constant multiplies
_Linear = Counter[UOp | None]


@dataclass(frozen=True)
class Window:
    """Along one axis, a tap reads place `stride * output + dilation * tap`.

    A transposed convolution has zeros between its pixels: pixel `i` is at place `spread * i + offset`.
    """

    output: UOp
    tap: UOp
    stride: int
    dilation: int
    spread: int = 1
    offset: int = 0

    @functools.cached_property
    def pixel(self) -> UOp:
        """An axis over all the pixels that are read, those of the padding among them."""
        length = self.output.src[0].const_like(self.pixels(size(self.output)))
        return self.output.replace(src=(length,), arg=(_FIRST_AXIS, *self.output.arg))

    def pixels(self, outputs: int) -> int:
        """How many lie under the first `outputs` outputs."""
        return (self.stride * (outputs - 1) + self.dilation * (size(self.tap) - 1) - self.offset) // self.spread + 1


@dataclass(frozen=True)
class Stencil:
    loops: KernelLoops  # the kernel's, with the windows' axes of pixels too
    total: UOp
    image: UOp  # in terms of pixels, and of the axes that no window has
    weights: UOp | None
    windows: tuple[Window, ...]  # the outermost first
    # Whether a weight that is not finite would give another result than the kernel's own terms give.
    needs_finite_weights: bool

    def window_of(self, axis: UOp | None) -> Window | None:
        return next((each for each in self.windows if axis in (each.output, each.tap)), None)

    def spread(self, axis: UOp | None) -> int:
        return window.spread if (window := self.window_of(axis)) else 1

    @property
    def is_transposed(self) -> bool:
        return any(each.spread > 1 for each in self.windows)

    @property
    def channels(self) -> list[UOp]:
        """The reduced axes that are not taps."""
        return [axis for axis in self.total.src[1:] if not self.window_of(axis)]

    @property
    def filters(self) -> list[UOp]:
        """The output axes along which the image stays the same."""
        return [axis for axis in self.loops.outputs if axis not in self.image.ranges and not self.window_of(axis)]

    @property
    def terms(self) -> float:
        """Of an average output, without the inserted zeros."""
        return volume(self.total.src[1:]) / math.prod(each.spread for each in self.windows)


def stencil_of(loops: KernelLoops) -> Stencil | None:
    """Of a kernel that has no other reduction."""
    return as_a_stencil(loops, loops.reductions[0]) if len(loops.reductions) == 1 else None


@functools.lru_cache(maxsize=64)
def as_a_stencil(loops: KernelLoops, total: UOp) -> Stencil | None:
    """Only where all of the kernel's sizes are fixed."""
    if total not in loops.float_sums or loops.variables or loops.outputs_of(total) != loops.outputs:
        return None
    for image, weights, is_masked in _readings(total):
        everywhere = _without_output_tests(loops, total, image)
        pixels, windows = _in_pixels(loops, total, everywhere, weights)
        if windows:
            extended = copy.copy(loops)
            extended.axes = [*loops.axes, *(each.pixel for each in windows)]
            skips_zeros = is_masked or any(each.spread > 1 for each in windows)
            found = Stencil(extended, total, pixels, weights, tuple(windows), weights is not None and skips_zeros)
            reads_more = everywhere is not image or any(min(each.stride, each.dilation) > 1 for each in windows)
            return None if reads_more and not _stays_in_its_buffers(found) else found
    return None


def pieces_of(value: UOp, pixel: UOp) -> list[tuple[int, int, UOp]]:
    """Cut an axis where a test changes, as at the edge of the padding. Gives each piece's bounds and plainer value."""
    tests = {}
    for node in value.toposort():
        if node.op is Ops.CMPLT and node.src[0].dtype == dtypes.weakint:
            form = _difference(node)
            if _atoms(form) == {pixel}:
                tests[node] = form[pixel], form[_ONE]
    edges = {-(constant // slope) if slope > 0 else constant // -slope + 1 for slope, constant in tests.values()}
    bounds = [0, *sorted(edge for edge in edges if 0 < edge < size(pixel)), size(pixel)]

    def from_(first: int) -> UOp:
        known = {test: UOp.const(slope * first + constant < 0) for test, (slope, constant) in tests.items()}
        return _simplified(value.substitute(known, walk=True)) if known else value

    return [(first, end, from_(first)) for first, end in itertools.pairwise(bounds)]


def _readings(total: UOp) -> Iterator[tuple[UOp, UOp | None, bool]]:
    """Ways to take the term apart into an image and weights, with whether its mask has gone into the image."""
    product, tests = masks.unmasked(total.src[0])
    if product.op is Ops.CAST and product.src[0].dtype in (dtypes.float16, dtypes.bfloat16):
        product = product.src[0]
    if product.op is Ops.MUL and total.arg[0] is Ops.ADD:
        for image, weights in sorted((product.src, product.src[::-1]), key=lambda pair: -volume(pair[0].ranges)):
            yield masks.masked(image, tests), weights, bool(tests)
    yield total.src[0], None, False


def _without_output_tests(loops: KernelLoops, total: UOp, image: UOp) -> UOp:
    """Where the output is padded, the loads are masked there too. But the reduction's value is not used there."""
    users = [node for node in loops.ast.toposort() if total in node.src]
    if len(users) != 1 or users[0].op is not Ops.WHERE or users[0].src[1] is not total:
        return image
    true = dict.fromkeys(users[0].src[0].split_uop(Ops.AND), UOp.const(True))
    if any(node.op is Ops.INDEX for node in users[0].src[0].toposort()):
        return image
    return _simplified(image.substitute(true, walk=True))


def _stays_in_its_buffers(stencil: Stencil) -> bool:
    """The image is worked out at every pixel, whether or not the kernel itself would have read it."""

    def is_safe(value: UOp, pixels: Sequence[UOp], within: dict[UOp, UOp]) -> bool:
        if pixels:
            return all(
                is_safe(piece, pixels[1:], {**within, pixels[0]: UOp.range(end - first, -len(pixels)) + first})
                for first, end, piece in pieces_of(value, pixels[0])
            )
        loads = (node for node in value.toposort() if node.op is Ops.INDEX and within.keys() & node.ranges.keys())
        offsets = [(load.src[1].get_idx().substitute(within, walk=True), load.buf_uop.max_numel()) for load in loads]
        return all(offset.vmin >= 0 and offset.vmax < length for offset, length in offsets)

    return is_safe(stencil.image, [each.pixel for each in stencil.windows], {})


def _in_pixels(loops: KernelLoops, total: UOp, image: UOp, weights: UOp | None) -> tuple[UOp, list[Window]]:
    """Each output and tap that the image has only as their place become one axis. Those that save most go first."""
    outputs = [axis for axis in loops.outputs if weights is None or axis not in weights.ranges]
    windows: list[Window] = []
    for window in sorted(_candidates(image, outputs, total.src[1:]), key=_share_of_pixels):
        if window.output in image.ranges and window.tap in image.ranges:
            with contextlib.suppress(Unfit):
                if total.arg[0] is Ops.ADD:
                    window = _with_spread(window, image)
                image = _simplified(_Placer(window).rewritten(image))
                windows.append(window)
    return image, sorted(windows, key=lambda each: loops.outputs.index(each.output))


def _candidates(image: UOp, outputs: Sequence[UOp], taps: Sequence[UOp]) -> list[Window]:
    found: dict[Window, None] = {}
    for node in image.toposort():
        form = _linear(node) if node.op is Ops.ADD and node.dtype == dtypes.weakint else _Linear()
        for output, tap in itertools.product(outputs, taps):
            if form[output] * form[tap] > 0:
                common = math.gcd(form[output], form[tap])
                found[Window(output, tap, abs(form[output]) // common, abs(form[tap]) // common)] = None
    return [each for each in found if _share_of_pixels(each) < 1 and each.dilation < size(each.output)]


def _share_of_pixels(window: Window) -> float:
    return window.pixels(size(window.output)) / volume([window.output, window.tap])


def _with_spread(window: Window, image: UOp) -> Window:
    """If the image is zero wherever `(place + constant) % spread < 1` is false."""
    for test in image.toposort():
        if test.op is Ops.CMPLT and test.src[0].op is Ops.FLOORMOD and test.src[1] is test.src[1].const_like(1):
            form, divisor = _linear(test.src[0].src[0]), test.src[0].src[1]
            spread = divisor.arg if divisor.op is Ops.CONST else 0
            if not 1 < spread <= _MOST_SPREAD or _atoms(form) != {window.output, window.tap}:
                continue
            is_place = window.stride == form[window.output] == 1 and (form[window.tap] - window.dilation) % spread == 0
            if is_place and math.gcd(spread, window.dilation) == 1 and size(window.output) >= spread:
                elsewhere = _simplified(image.substitute({test: UOp.const(False)}, walk=True))
                if elsewhere.op is Ops.CONST and elsewhere.arg == 0:
                    return replace(window, spread=spread, offset=-form[_ONE] % spread)
    return window


class _Placer:
    """Rewrites a value in terms of a window's pixel. Raises Unfit if it needs the output or the tap by itself."""

    def __init__(self, window: Window) -> None:
        self._window, self._place = window, window.pixel * window.spread + window.offset
        self._done: dict[UOp, UOp] = {}

    def rewritten(self, node: UOp) -> UOp:
        if self._window.output not in node.ranges and self._window.tap not in node.ranges:
            return node
        if node not in self._done:
            self._done[node] = self._rewrite(node)
        return self._done[node]

    def _rewrite(self, node: UOp) -> UOp:
        window = self._window
        if node.op is Ops.CMPLT and node.src[0].dtype == dtypes.weakint:
            form = _difference(node)
            if _atoms(form) <= {window.output, window.tap} and form[window.output] > 0:
                return self._place < self._edge(form)
        if node.dtype != dtypes.weakint or (node in (form := _linear(node)) and node.op is not Ops.RANGE):
            return node.replace(src=tuple(map(self.rewritten, node.src)))
        by_output, by_tap = form.pop(window.output, 0), form.pop(window.tap, 0)
        if by_output * window.dilation != by_tap * window.stride:
            raise Unfit("it is not a function of the place")
        start = self._place * (by_output // window.stride) + form.pop(_ONE, 0)
        return sum((self.rewritten(atom) * factor for atom, factor in form.items() if atom is not None), start)

    def _edge(self, form: _Linear) -> int:
        """The place below which a form is negative. tinygrad shortens `2 * output + tap < 1` to `output + tap < 1`."""
        window, outputs = self._window, size(self._window.output)
        below, above = [-1], [window.stride * outputs + window.dilation * size(window.tap)]
        for tap in range(size(window.tap)):
            first = min(outputs, max(0, -((form[_ONE] + form[window.tap] * tap) // form[window.output])))
            place = window.stride * first + window.dilation * tap
            below += [place - window.stride] * (first > 0)
            above += [place] * (first < outputs)
        if max(below) >= min(above):
            raise Unfit("its mask is not a function of the place")
        return min(above) if 2 * min(above) < above[0] else max(below) + 1  # places that no tap reads count as padding


def _linear(node: UOp, factor: int = 1) -> _Linear:
    """An index as a sum of multiples of axes, and of whatever else cannot be taken apart."""
    if node.op is Ops.CONST and node.arg is not Invalid:
        return _Linear({_ONE: node.arg * factor})
    if node.op is Ops.MUL and node.src[1].op is Ops.CONST:
        return _linear(node.src[0], factor * node.src[1].arg)
    if node.op is not Ops.ADD:
        return _Linear({node: factor})
    form = _linear(node.src[0], factor)
    form.update(_linear(node.src[1], factor))
    return form


def _difference(comparison: UOp) -> _Linear:
    """Negative where the comparison holds."""
    form = _linear(comparison.src[0])
    form.update(_linear(comparison.src[1], -1))
    return form


def _atoms(form: _Linear) -> set[UOp]:
    return {atom for atom, factor in form.items() if atom is not None and factor}


def _simplified(value: UOp) -> UOp:
    return graph_rewrite(value, codegen.sym)
