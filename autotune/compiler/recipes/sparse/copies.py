"""Kernels that only move elements, and whose time goes to finding them: padding, joining, resizing and transposing.

A loop is cut where a test of the position changes, so that each piece is a plain copy. An index that is worked out in
floats is kept in a table for a block's rows. A transpose goes tile by tile.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import inspection
from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.sparse import cells
from autotune.compiler.recipes.vector import tasks
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.values import INT, Index, choose, least
from autotune.compiler.recipes.vector.writer import CACHE_LINE, Blocks, Span, Writer, is_clang, vector_unit
from autotune.model.numbers import Size

# A transpose's tile has so many `rows` and `columns` of the output. Other kernels have 0 rows.
NUMBERS = {"rows": Size((0, 8, 16, 32), default=0), "columns": Size((4, 8, 16), default=8), "grain": tasks.GRAIN}
_BLOCK = 16384
_LEAST_ROW, _LEAST_ROWS, _MOST_PIECES = 32, 8, 16
_MOVES = Ops.INDEX, Ops.CONST, Ops.WHERE, Ops.CAST


def first_tries(loops: KernelLoops) -> FirstTries:
    if _only_moves(loops) and size(inner := loops.outputs[-1]) >= _LEAST_ROW:
        if _across(loops) is not None:
            yield from cells.with_and_without_tasks({"rows": 16, "columns": 8}, volume(loops.outputs), 1.0)
        elif inner in _cuts(loops) or (_tabled(loops) and volume(loops.outputs[:-1]) >= _LEAST_ROWS):
            yield from cells.with_and_without_tasks({}, volume(loops.outputs), 1.0)


def build(loops: KernelLoops, rows: int, columns: int, grain: int) -> VectorSource:
    if not _only_moves(loops):
        raise Unfit("it does more than move elements")
    code = tasks.writer(loops, vector_unit(loops.renderer)[0], grain)
    if not rows:
        _by_pieces(code)
    elif (across := _across(loops)) is not None:
        _by_tiles(code, across, rows, columns)
    else:
        raise Unfit("it is not a transpose")
    return code.source("copies")


def _only_moves(loops: KernelLoops) -> bool:
    """Other arithmetic might round differently once the tests around it are gone."""
    has_loads = {each for each in loops.store.src[1].toposort() if each.op is Ops.INDEX}
    for node in loops.store.src[1].toposort():
        if has_loads.intersection(node.src):
            has_loads.add(node)
    moves = all(node.op in _MOVES or (node.op is Ops.ADD and _is_padded(node)) for node in has_loads)
    return moves and bool(loops.outputs and has_loads) and not loops.reductions


def _is_padded(total: UOp) -> bool:
    """tinygrad joins tensors by adding parts that it pads with zeros."""
    return all(each.op is Ops.WHERE for each in total.split_uop(Ops.ADD))


def _across(loops: KernelLoops) -> UOp | None:
    """Of a transpose, the axis along which its input lies."""
    for load in loops.loads(loops.store.src[1]):
        is_plain = load.src[1].op is not Ops.WHERE and set(load.ranges) == set(loops.outputs)
        if is_plain and loops.stride(load, loops.outputs[-1]) >= CACHE_LINE:
            along = (axis for axis in loops.outputs if loops.stride(load, axis) == 1 and size(axis) >= CACHE_LINE)
            return next(along, None)
    return None


def _by_tiles(code: Writer, across: UOp, rows: int, columns: int) -> None:
    *outer, inner = code.loops.outputs
    order = sorted(outer, key=lambda axis: axis is across)
    with code.output_blocks(Blocks(order, rows, rows), rows) as spans:
        for start, length in code.pieces("start", code.whole(inner), columns):
            with code.each([*spans, Span(inner, start, length, columns)]):
                code.call("move", code.loops.store)


def _by_pieces(code: Writer) -> None:
    loops, tabled = code.loops, _tabled(code.loops)
    with code.output_blocks(Blocks(loops.outputs, _BLOCK, code.lanes), _BLOCK // 4) as spans:
        row, loads, places = spans[-1], {}, {}
        for at, node in enumerate(tabled):
            cell = cells.cell(at, node)
            places[cell] = cells.array_of(code, f"table{at}", node, row.most) + code.position([row])
            loads[node] = cell.index(0).cast(node.dtype)
            with code.each([row]):
                cells.put(code, f"find_index{at}", node, places[cell])
        store = loops.store.substitute(loads, walk=True)
        for at, bounds in enumerate(_pieces(_cuts(loops))):
            first = {axis: low for axis, (low, _) in bounds.items()}
            known = {test: test.const_like(bool(inspection.evaluate(test, first, {}))) for test in _tests(store, first)}
            with code.each([_within(span, *bounds.get(span.axis, ())) for span in spans], vectorise=not tabled):
                code.call(f"move{at}", store.substitute(known, walk=True), instead=places)


def _tests(store: UOp, axes: Mapping[UOp, int] | Sequence[UOp]) -> list[UOp]:
    """Each that compares one of these axes with a number."""
    tests = (node for node in store.toposort() if node.op is Ops.CMPLT)
    return [test for test in tests if test.src[0] in axes and test.src[1].op is Ops.CONST]


def _cuts(loops: KernelLoops) -> dict[UOp, list[int]]:
    """The ends of each axis's pieces. Inner axes are cut first, as long as the pieces stay few."""
    cuts: dict[UOp, list[int]] = {}
    for axis in reversed(loops.outputs):
        ends = {int(test.src[1].arg) for test in _tests(loops.store, [axis]) if 0 < test.src[1].arg < size(axis)}
        if ends and (len(ends) + 1) * math.prod(len(each) - 1 for each in cuts.values()) <= _MOST_PIECES:
            cuts[axis] = [0, *sorted(ends), size(axis)]
    return cuts


def _pieces(cuts: Mapping[UOp, list[int]]) -> Iterator[dict[UOp, tuple[int, int]]]:
    return (dict(zip(cuts, each)) for each in itertools.product(*map(itertools.pairwise, cuts.values())))


def _within(span: Span, low: int = 0, high: int = 0) -> Span:
    """Its part between these positions, if there are any. The count may be negative."""
    if not high:
        return span
    first: Index = (
        max(span.first, low) if isinstance(span.first, int) else choose(INT, span.first < low, low, span.first)
    )
    return Span(span.axis, first, least(span.first + span.count, high) - first, min(span.most, high - low))


def _tabled(loops: KernelLoops) -> list[UOp]:
    """The largest int32s that are worked out in floats from the position along a row."""

    def is_tabled(node: UOp) -> bool:
        is_index = node.dtype == dtypes.int32 and list(node.ranges) == loops.outputs[-1:]
        return is_index and any(dtypes.is_float(each.dtype) for each in node.toposort())

    above = loops.store.toposort(lambda node: not is_tabled(node))
    return list(dict.fromkeys(source for node in above for source in node.src if source not in above))


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
