"""Number the pieces of some output axes, so that any run of them can be a thread's work."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from autotune.compiler.recipes.loops import volume
from autotune.compiler.recipes.vector.values import INT, UNSIGNED, Index, Int, divided_up, is_multiple, least
from autotune.compiler.recipes.vector.writer import Blocks, Span, Writer, block_sizes, count, flattened, most, round_up

_ENOUGH = 256  # units, to keep 64 threads evenly busy
_FOR_A_DOUBLING = 0.03  # the share of padding that is put up with, rather than double a unit


class Numbered:
    """Things that are done one at a time. Each has `positions` outputs."""

    def __init__(self, code: Writer, count: Index, most: int, positions: int) -> None:
        self.code, self.count, self.most, self.positions = code, count, most, positions
        self.number = INT.named(code.fresh_name())  # of the one in hand

    @contextlib.contextmanager
    def loop(self, first: Index, end: Index) -> Iterator[None]:
        with self.code.loop(self.number.text, end, start=first):
            yield


class Units(Numbered):
    """Inner axes are whole, one is cut in steps, and outer ones go one at a time.

    Neighbouring units that fall to one thread are put together again, into a block within the limit. So on one thread
    the loops are nearly those of a kernel that has no tasks. With no `smallest`, each block is one unit.
    """

    def __init__(
        self, code: Writer, blocks: Blocks, smallest: int = 0, align: int = 1, goes_inward: bool = False
    ) -> None:
        """A unit has about `smallest` positions, and wastes little when it is rounded up to `align`."""
        axes = [*blocks.apart, *blocks.axes]
        pieces = [1] * len(blocks.apart) + block_sizes(blocks.axes, blocks.limit, blocks.unit)
        at = next((at for at, piece in enumerate(pieces) if piece > 1), len(axes) - 1)
        while goes_inward and volume(axes[: at + 1]) < _ENOUGH and volume(axes[at + 1 :]) >= 4 * smallest > 0:
            at += 1
        self._wholes, self._at, self._step, self._together = [code.whole(axis) for axis in axes], at, 1, 1
        if not axes:
            super().__init__(code, 1, 1, 1)
            self.spans: list[Span] = []
            self._along: Index = 1
            return
        cut, inner = self._wholes[at], volume(axes[at + 1 :])
        self._step = _step(pieces[at], inner, smallest, align) if smallest else pieces[at]
        self._together = -(-pieces[at] // self._step) if pieces[at] == cut.most else pieces[at] // self._step
        self._along, outer = divided_up(cut.count, self._step), self._wholes[:at]
        most_units = most(outer) * -(-cut.most // self._step)
        super().__init__(code, count(outer) * self._along, most_units, self._step * inner)
        self.spans = [*(self._span(each, 1, 1) for each in outer), self._span(cut, self._step, self._together)]
        self.spans += self._wholes[at + 1 :]

    @contextlib.contextmanager
    def loop(self, first: Index, end: Index) -> Iterator[None]:
        code, step, along = self.code, self._step, self._along
        taken = code.variable(INT, f"{self.number}_taken", 1) if self._together > 1 else 1
        with code.loop(self.number.text, end, taken, first) as number:
            if isinstance(taken, Int):
                code.set(taken, least(least(end - number, along - number % along), self._together))
            for at, (whole, span) in enumerate(zip(self._wholes, self.spans)):
                if isinstance(span.first, Int):
                    unit, inner = UNSIGNED.cast(number), count(self._wholes[at + 1 : self._at]) * along
                    code.define(span.first, unit // inner % whole.count if at < self._at else unit % along * step)
                    if isinstance(span.count, Int):
                        is_even = is_multiple(whole.count, step)
                        code.define(
                            span.count, taken * step if is_even else least(taken * step, whole.count - span.first)
                        )
            yield

    def _span(self, whole: Span, step: int, together: int) -> Span:
        is_fixed = together == 1 and (step == 1 or is_multiple(whole.count, step))
        return whole if step >= whole.most else self.code.piece(whole, min(step * together, whole.most), is_fixed)


def _step(piece: int, inner: int, smallest: int, align: int) -> int:
    shortest = min(piece, -(-smallest // inner))

    def cost(step: int) -> float:
        return round_up(step * inner, align) / (step * inner) + _FOR_A_DOUBLING * math.log2(step / shortest)

    return min(range(shortest, min(piece, shortest + align) + 1), key=cost)


def first_position(code: Writer, spans: Sequence[Span]) -> Index:
    """Where a block starts among all the positions of its axes."""
    return flattened([code.whole(span.axis) for span in spans], [span.first for span in spans])
