"""Add each term to the one output that its index names: an embedding's gradient, `scatter_reduce`, a histogram.

A block of outputs reads all of the indices, and takes the terms that fall inside it, in their order. So no two threads
add to one output, and the result does not depend on how the outputs are cut.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import sparse_reductions
from autotune.compiler.kernel.sparse_reductions import Scatter
from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, size, volume
from autotune.compiler.recipes.sparse import cells
from autotune.compiler.recipes.vector import tasks
from autotune.compiler.recipes.vector.code import LANES
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.values import INT, UNSIGNED_LONG, Int, Pointer, Scalar, least
from autotune.compiler.recipes.vector.writer import Blocks, Span, Writer, count, is_clang, most, vector_unit
from autotune.model.numbers import Size

_BLOCKS = 4096, 16384, 65536, 196608  # outputs
NUMBERS = {"lanes": Size(LANES, default=4), "block": Size(_BLOCKS, default=4096), "grain": tasks.GRAIN}
_LEAST_TARGETS, _LEAST_TERMS = 32, 8  # with fewer, the dense reduction may be as fast
_OUTPUTS_AN_INDEX = 16  # in a block, so that reading the indices again for each block takes little of the time
_RUN = 256  # indices that are sifted at a time


def pays(total: UOp) -> bool:
    found = sparse_reductions.scatter(total)
    return found is not None and size(found.axis) >= _LEAST_TARGETS and volume(total.src[1:]) >= _LEAST_TERMS


def first_tries(loops: KernelLoops) -> FirstTries:
    if any(map(pays, loops.reductions)):
        scatters = _scatters(loops)
        fitting = [block for block in _BLOCKS if block <= _most_outputs(scatters)]
        wanted = _OUTPUTS_AN_INDEX * volume(scatters[0].total.src[1:])
        if _moves_along_rows(loops, scatters):
            wanted = volume(_from_the_axis(loops, scatters))
        numbers = {
            "lanes": vector_unit(loops.renderer)[0],
            "block": next((b for b in fitting if b >= wanted), fitting[-1]),
        }
        elements = volume(loops.outputs) + volume(scatters[0].total.src[0].ranges) // size(scatters[0].axis)
        yield from cells.with_and_without_tasks(numbers, elements, 4.0)


def build(loops: KernelLoops, lanes: int, block: int, grain: int) -> VectorSource:
    scatters, code = _scatters(loops), tasks.writer(loops, lanes, grain)
    axis, order, block = scatters[0].axis, list(loops.outputs), min(block, _most_outputs(scatters))
    line = volume(_from_the_axis(loops, scatters))
    smallest = min(line, max(_BLOCKS[0], _OUTPUTS_AN_INDEX // 4 * volume(scatters[0].total.src[1:])))
    if _moves_along_rows(loops, scatters):  # cut those axes first, since their pieces have indices of their own
        order.sort(key=lambda each: each is axis)
        smallest = size(axis) * min(16, line // size(axis))
    with code.output_blocks(Blocks(order, block), min(block, smallest)) as spans:
        spans = sorted(spans, key=lambda span: loops.outputs.index(span.axis))
        places = {each.total: _add_up(code, f"scatter{at}", each, spans) for at, each in enumerate(scatters)}
        with code.each(spans, vectorise=True):
            cells.finish(code, places)
    return code.source("scatter")


def _scatters(loops: KernelLoops) -> list[Scatter]:
    return cells.along_one_axis(loops.reductions, sparse_reductions.scatter, "scatters")


def _most_outputs(scatters: Sequence[Scatter]) -> int:
    """Of a block, for its results to fit a thread's scratch."""
    return max(_BLOCKS[0], 4 * _BLOCKS[-1] // sum(cells.held_as(each.total).itemsize for each in scatters))


def _from_the_axis(loops: KernelLoops, scatters: Sequence[Scatter]) -> list[UOp]:
    return loops.outputs[loops.outputs.index(scatters[0].axis) :]


def _moves_along_rows(loops: KernelLoops, scatters: Sequence[Scatter]) -> bool:
    """Whether neighbouring outputs have different indices. Otherwise an index sends a whole row."""
    return any(axis in each.target.ranges for each in scatters for axis in _from_the_axis(loops, scatters))


def _add_up(code: Writer, name: str, scatter: Scatter, block: Sequence[Span]) -> Pointer[Scalar]:
    """Work out one reduction for a block. Gives the address of its result at the present position."""
    total, spans = scatter.total, [span for span in block if span.axis in scatter.total.ranges]
    results = cells.array_of(code, f"{name}_results", total, most(spans))
    with code.loop("at", count(spans)) as at:
        cells.start(code, name, total, results + at)
    along = next(span for span in spans if span.axis is scatter.axis)
    outer, inner = spans[: spans.index(along)], spans[spans.index(along) + 1 :]
    indexed = [span for span in inner if span.axis in scatter.target.ranges]
    row = [span for span in inner if span not in indexed]
    terms = list(map(code.whole, code.loops.reduced_axes(total)))
    is_cut = along.count != code.whole(along.axis).count
    if is_cut:
        hits = _sifted(code, name, scatter, along, [*outer, *indexed, *terms])
    else:
        hits = _tested(code, name, scatter, along, [*outer, *terms, *indexed])
    with hits, code.each(row, vectorise=True):
        cells.add(code, name, total, scatter.term, results + code.position(spans))
    return results + code.position(spans)


@contextlib.contextmanager
def _tested(code: Writer, name: str, scatter: Scatter, along: Span, spans: Sequence[Span]) -> Iterator[None]:
    """Loop over the terms whose target is in range, and stand at it."""
    with code.each(spans), code.scope():
        target = cells.position(code, f"{name}_target", scatter.target)
        with code.when(_is_inside(target, along)):
            code.define(code.index(along.axis), target)
            yield


@contextlib.contextmanager
def _sifted(code: Writer, name: str, scatter: Scatter, along: Span, spans: Sequence[Span]) -> Iterator[None]:
    """The same for a piece of the axis. A branch would be mispredicted, so the hits of a run are listed first."""
    *outer, terms = spans
    with code.each(outer), code.loop("run", terms.count, _RUN) as run:
        hits, listed = code.local_array(INT, "hits", _RUN), code.variable(INT, "listed", 0)
        with code.loop(code.name(terms.axis), least(run + _RUN, terms.count), start=run) as term:
            code.set(hits[listed], term)
            code.add(listed, _is_inside(cells.position(code, f"{name}_target", scatter.target), along))
        with code.loop("hit", listed) as hit:
            code.define(code.index(terms.axis), hits[hit])
            code.define(code.index(along.axis), cells.position(code, f"{name}_target", scatter.target))
            yield


def _is_inside(target: Int, along: Span) -> Int:
    return UNSIGNED_LONG.cast(target) - along.first < along.count


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
