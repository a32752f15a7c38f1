"""Carry a running result along an axis: `cumsum`, `cumprod`, `cummax`, `logcumsumexp`."""

from __future__ import annotations

from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import sparse_reductions
from autotune.compiler.kernel.sparse_reductions import Scan, Shift
from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, size, volume
from autotune.compiler.recipes.sparse import cells
from autotune.compiler.recipes.vector import tasks
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.values import FLOAT, INT, Int, least
from autotune.compiler.recipes.vector.writer import Blocks, Span, Writer, is_clang, vector_unit
from autotune.model.numbers import Size

# A running result waits for its last step, so several `rows` go side by side.
NUMBERS = {"rows": Size((1, 2, 4, 8, 16), default=1), "grain": tasks.GRAIN}
_LEAST_LENGTH = 16
_MOST_POWER = 40.0  # of two, for a sum and for the factor that rescales it
_TASK = 8192  # outputs, at least


def pays(total: UOp) -> bool:
    found = sparse_reductions.scan(total)
    return found is not None and min(size(found.axis), size(total.src[1])) >= _LEAST_LENGTH


def first_tries(loops: KernelLoops) -> FirstTries:
    if any(map(pays, loops.reductions)):
        axis = _scans(loops)[0].axis
        elements = volume(loops.outputs) if volume(loops.outputs) > size(axis) else 0
        yield from cells.with_and_without_tasks({"rows": 4}, elements, 4.0)


def build(loops: KernelLoops, rows: int, grain: int) -> VectorSource:
    scans, code = _scans(loops), tasks.writer(loops, vector_unit(loops.renderer)[0], grain)
    axis = scans[0].axis
    others = [each for each in loops.outputs if each is not axis]
    others.sort(key=lambda each: size(each) >= rows and not loops.step(scans[0].term, each))
    lines = max(rows, _TASK // size(axis))
    with code.output_blocks(Blocks(others, 4 * lines, rows), lines) as spans, code.each(spans[:-1]):
        if not spans:
            _run(code, scans, None)
        for start, length in code.pieces("start", spans[-1], rows) if spans else ():
            _run(code, scans, Span(spans[-1].axis, spans[-1].first + start, length, rows))
    return code.source("scan")


def _scans(loops: KernelLoops) -> list[Scan]:
    return cells.along_one_axis(loops.reductions, sparse_reductions.scan, "scans")


def _run(code: Writer, scans: list[Scan], rows: Span | None) -> None:
    """Along the whole axis, for a few rows."""
    spans, axis = [rows] if rows else [], scans[0].axis
    states = [_State(code, f"scan{at}", each, spans) for at, each in enumerate(scans)]
    with code.each(spans), code.scope():
        code.define(code.index(axis), 0)
        for state in states:
            state.begin()
    with code.each([code.whole(axis)]), code.each(spans):
        for state in states:
            state.advance()
        cells.finish(code, {state.scan.total: state.result for state in states})


class _State:
    """What a scan carries for each row."""

    def __init__(self, code: Writer, name: str, scan: Scan, rows: list[Span]) -> None:
        self._code, self._name, self.scan, self._terms = code, name, scan, code.whole(scan.total.src[1])
        length, row = rows[0].most if rows else 1, code.position(rows)
        self.result = code.local_array(cells.c_type(scan.total), f"{name}_result", length) + row
        self._taken = code.local_array(INT, f"{name}_taken", length)[row]  # how many terms the result has
        self._shift = code.local_array(FLOAT, f"{name}_shift", length)[row]  # that of those terms

    def begin(self) -> None:
        code, scan = self._code, self.scan
        cells.start(code, self._name, scan.total, self.result)
        code.set(self._taken, 0)
        code.set(self._shift, 0.0)
        if scan.end is None:
            self._add(scan.first, self._terms.count - 1)

    def advance(self) -> None:
        code, scan = self._code, self.scan
        if scan.end is None:
            return self._add(self._terms.count - 1, self._terms.count)
        if scan.shift:
            self._rescale(scan.shift)
        end = least(cells.position(code, f"{self._name}_end", scan.end), self._terms.count)
        with code.loop_while(self._taken, self._taken < end, 1):
            code.define(code.index(self._terms.axis), self._taken)
            cells.add(code, self._name, scan.total, scan.term, self.result)

    def _rescale(self, shift: Shift) -> None:
        """Bring the sum so far to a new shift. Where terms may have overflowed or vanished, take them all again."""
        code, result = self._code, self.result[0]
        now = cells.value(code, f"{self._name}_read_shift", shift.value)
        with code.when(now.differs_from(self._shift)):
            power = code.let((now - self._shift) * shift.scale)
            is_small = FLOAT.call("__builtin_fabsf", power) < _MOST_POWER
            with code.when(is_small & (result > 2.0**-_MOST_POWER) & (result < 2.0**_MOST_POWER)):
                code.set(result, result * cells.exp2(code, power))
            with code.otherwise():
                code.set(self._taken, 0)
                code.set(result, 0.0)
            code.set(self._shift, now)

    def _add(self, first: Int | int, end: Int | int) -> None:
        with self._code.loop(self._code.name(self._terms.axis), end, start=first):
            cells.add(self._code, self._name, self.scan.total, self.scan.term, self.result)


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
