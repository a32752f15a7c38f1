"""Write a kernel whose outputs are split into tasks, for any number of threads. docs/recipes.md has the design.

It has one or more phases, and each ends before the next starts. A phase is a function that does a run of its tasks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from autotune.compiler.codegen import pool_slot
from autotune.compiler.recipes.kind import FirstTries
from autotune.compiler.recipes.loops import KernelLoops, Unfit, volume
from autotune.compiler.recipes.vector.code import declared
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.units import Numbered, Units
from autotune.compiler.recipes.vector.values import (
    FLOAT,
    INT,
    LONG,
    VOID,
    Index,
    Pointer,
    Scalar,
    aligned,
    choose,
    divided_up,
    floats,
    least,
    text_of,
)
from autotune.compiler.recipes.vector.writer import CACHE_LINE, SCRATCH, Blocks, Span, Writer, round_up
from autotune.model.numbers import Size

# The least work of a task, in thousands of operations. With 0 the kernel has no tasks.
GRAIN = Size((0, 1, 4, 16, 64), default=0, settled=True)
MOST_SHARED_BYTES = 16 << 20
_FIRST_GRAIN = 16
_WORTH_THREADS = 100_000  # operations
_MOST_TASKS = 1 << 30
_MOST_PIECES = 64
# What a phase is given: the shared scratch, the pieces of each strip, and the bounds of its run of tasks.
_SHARED, _PIECES, _FIRST, _END = floats("shared"), INT.named("pieces"), INT.named("first"), INT.named("end")
# A piece of a strip pays again for what the strip's pieces have in common, which is like 16 more positions.
_PIECES_FOR = """\
static inline __attribute__((always_inline))
int pieces_for(int threads, int strips, int units, int positions, int most) {
  int best = 1;
  long long least = -1;
  for (int pieces = 1; pieces <= LEAST(LEAST(most, units), 2 * threads); pieces++) {
    const long long rounds = (strips * pieces + threads - 1) / threads;
    const long long time = rounds * ((units + pieces - 1) / pieces * (long long)positions + 16);
    if (least < 0 || time < least) best = pieces, least = time;
  }
  return best;
}"""
_RUN = """\
static inline __attribute__((always_inline))
void run(struct pool* pool, phase* work, void* job, int tasks, float* own) {
  if (pool && pool->threads > 1 && tasks > 1) pool->run(pool, work, job, tasks, own);
  else work(job, 0, tasks, own);
}"""


def with_and_without(loops: KernelLoops, numbers: dict[str, int], chance: float, **for_tasks: int) -> FirstTries:
    """A first try with tasks, and without. The less work a kernel has, the likelier it is that threads do not pay."""
    weight = loops.operations() / _WORTH_THREADS if volume(loops.outputs) > 1 else 0
    if weight > 0.2:
        yield numbers | for_tasks | {"grain": _FIRST_GRAIN}, chance * (1 if weight >= 1 else 0.3)
    yield numbers, chance * (1 if weight < 1 else 0.3 / weight)


def writer(loops: KernelLoops, lanes: int, grain: int) -> Writer:
    return TaskWriter(loops, lanes, grain) if grain else Writer(loops, lanes)


@dataclass
class _Phase:
    lines: list[str]
    strips: Index
    pieces: Index  # of each strip


_Bounds = tuple[Index, Index]  # the first, and the end
Places = dict[Pointer[Scalar], Pointer[Scalar]]  # where some arrays lie in shared scratch


class TaskWriter(Writer):
    def __init__(self, loops: KernelLoops, lanes: int, grain: int) -> None:
        super().__init__(loops, lanes)
        self._grain, self._prologue, self._phases = 1000 * grain, self._lines, list[_Phase]()
        self._shared_floats = 0

    def shared(self, length: int) -> Pointer[Scalar]:
        """New scratch that all threads see. One phase writes it, and later ones only read it."""
        start, self._shared_floats = self._shared_floats, self._shared_floats + round_up(length, CACHE_LINE)
        return _SHARED + start

    @contextlib.contextmanager
    def arrays_shared(self, copies: Numbered) -> Iterator[Places]:
        """The arrays that are reserved in here are shared, with a copy for each number. Gives `point_at`'s places."""
        own, self._arrays, at = self._arrays, {}, len(self._lines)
        places: Places = {}
        yield places
        for array, length in self._arrays.items():
            each = round_up(length, CACHE_LINE)
            places[array] = self.shared(copies.most * each) + copies.number * each
        self._arrays, later = own, self._lines[at:]
        del self._lines[at:]
        for array, place in places.items():
            self.point_at(array, place)
        self._lines += later

    def point_at(self, array: Pointer[Scalar], place: Pointer[Scalar]) -> None:
        """For the rest of this scope, the array is in shared scratch."""
        self.let(aligned(place), array.text)

    @contextlib.contextmanager
    def output_blocks(self, blocks: Blocks, smallest: int) -> Iterator[list[Span]]:
        loops = self.loops
        in_a_grain = self._grain * volume(loops.outputs) // max(1, loops.operations())
        repeats_sums = any(axis not in total.ranges for total in loops.sums for axis in blocks.axes)
        units = Units(self, blocks, max(smallest, min(in_a_grain, blocks.limit)), blocks.unit, not repeats_sums)
        with self.phase(loops.operations(), units):
            yield units.spans

    @contextlib.contextmanager
    def phase(self, operations: int, major: Numbered, minor: Numbered | None = None) -> Iterator[None]:
        """Loop over a run of tasks. A strip is a few `major` units, with all of the `minor` ones.

        Where there are too few strips for the threads that it finds, the kernel cuts each strip into pieces.
        """
        in_a_strip = max(1, min(major.most, self._grain * major.most // max(1, operations)))
        most_pieces = min(_MOST_PIECES, minor.most, operations // major.most // self._grain) if minor else 1
        if major.most * max(1, most_pieces) > _MOST_TASKS:
            raise Unfit("it has too many tasks")
        strips, self._lines = divided_up(major.count, in_a_strip), []
        pieces: Index = 1
        with contextlib.ExitStack() as scopes:
            majors: _Bounds = _FIRST, _END
            minors: _Bounds = 0, minor.count if minor else 0
            if minor and most_pieces > 1:
                self.helpers["pieces_for"] = _PIECES_FOR
                pieces = INT.call("pieces_for", INT.named("threads"), strips, minor.count, minor.positions, most_pieces)
                majors, minors = scopes.enter_context(self._rectangles(minor))
            elif in_a_strip > 1:
                majors = _FIRST * in_a_strip, least(_END * in_a_strip, major.count)
            scopes.enter_context(major.loop(*majors))
            if minor:
                scopes.enter_context(minor.loop(*minors))
            yield
        self._phases.append(_Phase(self._lines, strips, pieces))

    @contextlib.contextmanager
    def _rectangles(self, minor: Numbered) -> Iterator[tuple[_Bounds, _Bounds]]:
        """The next tasks of a run are whole strips, or else pieces of one. Gives their major and minor bounds."""
        taken = self.variable(INT, "taken")
        with self.loop("task", _END, taken, _FIRST) as task:
            strip, piece = self.let(task // _PIECES, "major"), self.let(task % _PIECES, "piece")
            whole = self.let(choose(INT, piece, 0, (_END - task) // _PIECES), "whole")
            self.set(taken, choose(INT, whole, whole * _PIECES, least(_END - task, _PIECES - piece)))
            units = LONG.cast(minor.count)
            first = self.let(INT.cast(units * piece // _PIECES), "minor")
            end = self.let(INT.cast(units * least(piece + taken, _PIECES) // _PIECES), "minor_end")
            yield (strip, strip + choose(INT, whole, whole, 1)), (first, end)

    def source(self, kind: str) -> VectorSource:
        if (needed := 4 * self._shared_floats) > MOST_SHARED_BYTES:
            raise Unfit(f"its threads share {needed} bytes of scratch, and the limit is {MOST_SHARED_BYTES}")
        return super().source(kind)

    @property
    def _scratch_floats(self) -> int:
        """What is shared, and then the launching thread's own."""
        return self._shared_floats + self._places[-1]

    def _functions(self, name: str) -> list[str]:
        """tinygrad starts a binary at its first function, which is the one that is not static."""
        if 4 * self._places[-1] > pool_slot.OWN_SCRATCH_BYTES:
            raise Unfit("its blocks take more scratch than a thread has")
        given = [*self._buffers, *self.variables]
        fields, own = [*given, _SHARED, _PIECES], floats("own")
        scratch = SCRATCH if self._scratch_floats else FLOAT.pointer.cast(0)
        text = [pool_slot.INTERFACE, pool_slot.SLOT, _RUN, f"struct job {{ {'; '.join(map(declared, fields))}; }};"]
        text += [f"static phase {', '.join(f'phase{at}' for at in range(len(self._phases)))};"]
        text += [self._head(name), *self._prologue]
        text += ["  struct pool* pool = slot.pool;", "  const int threads = pool ? pool->threads : 1;"]
        text += [f"  struct job job = {{{', '.join(map(str, given))}, {scratch}, 1}};"]
        for at, phase in enumerate(self._phases):
            tasks = text_of(phase.strips * INT.named("job.pieces"))
            text += [f"  job.pieces = {text_of(phase.pieces)};"]
            text += [f"  run(pool, phase{at}, &job, {tasks}, {text_of(scratch + self._shared_floats)});"]
        text += ["}"]
        arguments = [*(each.type.named(f"job->{each}") for each in fields), _FIRST, _END]
        arguments += [own + start for start in self._places[:-1]]
        for at, phase in enumerate(self._phases):
            text += [self._inner_head(f"loops{at}", [*fields, _FIRST, _END]), *self._prologue, *phase.lines, "}"]
            head = f"static void phase{at}(const void* given, int first, int end, float* own)"
            text += [f"{self._attribute} __attribute__((noinline)) {head} {{", "  const struct job* job = given;"]
            text += [f"  {own} = {aligned(own)};", f"  {VOID.call(f'loops{at}', *arguments)};", "}"]
        return text
