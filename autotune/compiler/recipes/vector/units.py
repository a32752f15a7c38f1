"""Number the pieces of some output axes, so that any run of them can be a thread's work."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from autotune.compiler.recipes.loops import size, volume
from autotune.compiler.recipes.vector.writer import Blocks, Span, Writer, block_sizes, count, most, round_up

_ENOUGH = 256  # units, to keep 64 threads evenly busy
_FOR_A_DOUBLING = 0.03  # the share of padding that is put up with, rather than double a unit


class Numbered:
    """Things that are done one at a time. `count` is a C expression, and each has `positions` outputs."""

    def __init__(self, code: Writer, count: str, most: int, positions: int) -> None:
        self.code, self.count, self.most, self.positions = code, count, most, positions
        self.number = code.fresh_name()  # of the one in hand

    @contextlib.contextmanager
    def loop(self, first: str, end: str) -> Iterator[None]:
        with self.code.scope(f"for (int {self.number} = {first}; {self.number} < {end}; {self.number}++)"):
            yield


class Units(Numbered):
    """Inner axes are whole, one is cut in steps, and outer ones go one at a time.

    Neighbouring units that fall to one thread are put together again, into a block within the limit. So on one thread
    the loops are nearly those of a kernel that has no tasks. With no `least`, each block is one unit.
    """

    def __init__(self, code: Writer, blocks: Blocks, least: int = 0, align: int = 1, goes_inward: bool = False) -> None:
        """A unit has about `least` positions, and wastes little when it is rounded up to `align`."""
        axes = [*blocks.apart, *blocks.axes]
        pieces = [1] * len(blocks.apart) + block_sizes(blocks.axes, blocks.limit, blocks.unit)
        at = next((at for at, piece in enumerate(pieces) if piece > 1), len(axes) - 1)
        while goes_inward and volume(axes[: at + 1]) < _ENOUGH and volume(axes[at + 1 :]) >= 4 * least > 0:
            at += 1
        self._wholes, self._at, self._step, self._together = [code.whole(axis) for axis in axes], at, 1, 1
        if not axes:
            super().__init__(code, "1", 1, 1)
            self.spans: list[Span] = []
            return
        cut, inner = self._wholes[at], volume(axes[at + 1 :])
        self._step = _step(pieces[at], inner, least, align) if least else pieces[at]
        self._together = -(-pieces[at] // self._step) if pieces[at] == cut.most else pieces[at] // self._step
        along = -(-cut.most // self._step)
        self._along = str(along) if cut.count.isdigit() else f"(({cut.count} + {self._step - 1}) / {self._step})"
        outer = self._wholes[:at]
        super().__init__(code, f"({count(outer)} * {self._along})", most(outer) * along, self._step * inner)
        self.spans = [*(self._span(each, 1, 1) for each in outer), self._span(cut, self._step, self._together)]
        self.spans += self._wholes[at + 1 :]

    @contextlib.contextmanager
    def loop(self, first: str, end: str) -> Iterator[None]:
        code, number, taken = self.code, self.number, f"{self.number}_taken"
        with code.scope(f"for (int {number} = {first}, {taken} = 1; {number} < {end}; {number} += {taken})"):
            if self._together > 1:
                left = f"LEAST({end} - {number}, {self._along} - {number} % {self._along})"
                code.line(f"{taken} = LEAST({left}, {self._together});")
            for at, (whole, span) in enumerate(zip(self._wholes, self.spans)):
                if span != whole:
                    inner = f"({count(self._wholes[at + 1 : self._at])} * {self._along})"
                    start = f"/ {inner} % {whole.count}" if at < self._at else f"% {self._along} * {self._step}"
                    code.line(f"const int {span.first} = (unsigned){number} {start};")
                    if not span.count.isdigit():
                        rest = f"{whole.count} - {span.first}"
                        is_even = whole.count.isdigit() and whole.most % self._step == 0
                        length = f"{taken} * {self._step}" if is_even else f"LEAST({taken} * {self._step}, {rest})"
                        code.line(f"const int {span.count} = {length};")
            yield

    def _span(self, whole: Span, step: int, together: int) -> Span:
        if step >= whole.most:
            return whole
        name = self.code.name(whole.axis)
        is_fixed = together == 1 and (step == 1 or (whole.count.isdigit() and whole.most % step == 0))
        length = str(step) if is_fixed else f"{name}_count"
        return Span(whole.axis, f"{name}_first", length, min(step * together, size(whole.axis)))


def _step(piece: int, inner: int, least: int, align: int) -> int:
    shortest = min(piece, -(-least // inner))

    def cost(step: int) -> float:
        return round_up(step * inner, align) / (step * inner) + _FOR_A_DOUBLING * math.log2(step / shortest)

    return min(range(shortest, min(piece, shortest + align) + 1), key=cost)


def first_position(code: Writer, spans: Sequence[Span]) -> str:
    """Where a block starts among all the positions of its axes, in C."""
    wholes = [code.whole(span.axis) for span in spans]
    return f"({' + '.join(f'{span.first} * {count(wholes[at + 1 :])}' for at, span in enumerate(spans))})"
