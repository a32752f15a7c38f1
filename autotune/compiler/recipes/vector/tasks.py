"""Write a kernel whose outputs are split into tasks, for any number of threads. docs/recipes.md has the design.

It has one or more phases, and each ends before the next starts. A phase is a function that does a run of its tasks.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from autotune.compiler.codegen import pool_slot
from autotune.compiler.recipes.kind import FirstTries
from autotune.compiler.recipes.loops import KernelLoops, Unfit, volume
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.units import Numbered, Units
from autotune.compiler.recipes.vector.writer import Blocks, Span, Writer, round_up
from autotune.model.numbers import Size

# The least work of a task, in thousands of operations. With 0 the kernel has no tasks.
GRAIN = Size((0, 1, 4, 16, 64), default=0, settled=True)
MOST_SHARED_BYTES = 16 << 20
_FIRST_GRAIN = 16
_WORTH_THREADS = 100_000  # operations
_CACHE_LINE = 16  # floats
_MOST_TASKS = 1 << 30
_MOST_PIECES = 64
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
    strips: str  # these two are C expressions
    pieces: str


class TaskWriter(Writer):
    def __init__(self, loops: KernelLoops, lanes: int, grain: int) -> None:
        super().__init__(loops, lanes)
        self._grain, self._prologue, self._phases = 1000 * grain, self._lines, list[_Phase]()
        self._shared_floats = 0

    def shared(self, floats: int) -> str:
        """The address of new scratch that all threads see. One phase writes it, and later ones only read it."""
        start, self._shared_floats = self._shared_floats, self._shared_floats + round_up(floats, _CACHE_LINE)
        return f"shared + {start}"

    @contextlib.contextmanager
    def arrays_shared(self, copies: Numbered) -> Iterator[dict[str, str]]:
        """The arrays that are asked for in here are shared, with a copy for each number. Gives `point_at`'s places."""
        own, self._arrays, at = self._arrays, {}, len(self._lines)
        places: dict[str, str] = {}
        yield places
        for name, floats in self._arrays.items():
            each = round_up(floats, _CACHE_LINE)
            places[name] = f"{self.shared(copies.most * each)} + {copies.number} * {each}"
        self._arrays, later = own, self._lines[at:]
        del self._lines[at:]
        for name, place in places.items():
            self.point_at(name, place)
        self._lines += later

    def point_at(self, array: str, place: str) -> None:
        """For the rest of this scope, the array is in shared scratch."""
        self.line(f"float* {array} = __builtin_assume_aligned({place}, 64);")

    @contextlib.contextmanager
    def output_blocks(self, blocks: Blocks, least: int) -> Iterator[list[Span]]:
        loops = self.loops
        in_a_grain = self._grain * volume(loops.outputs) // max(1, loops.operations())
        repeats_sums = any(axis not in total.ranges for total in loops.sums for axis in blocks.axes)
        units = Units(self, blocks, max(least, min(in_a_grain, blocks.limit)), blocks.unit, not repeats_sums)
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
        strips, pieces = f"({major.count} + {in_a_strip - 1}) / {in_a_strip}", "1"
        self._lines = []
        with contextlib.ExitStack() as scopes:
            bounds = "first", "end", "0", minor.count if minor else ""
            if minor and most_pieces > 1:
                self.helpers["pieces_for"] = _PIECES_FOR
                pieces = f"pieces_for(threads, {strips}, {minor.count}, {minor.positions}, {most_pieces})"
                scopes.enter_context(self.scope("for (int task = first, taken; task < end; task += taken)"))
                bounds = self._rectangle(minor)
            elif in_a_strip > 1:
                bounds = f"first * {in_a_strip}", f"LEAST(end * {in_a_strip}, {major.count})", *bounds[2:]
            scopes.enter_context(major.loop(*bounds[:2]))
            if minor:
                scopes.enter_context(minor.loop(*bounds[2:]))
            yield
        self._phases.append(_Phase(self._lines, strips, pieces))

    def _rectangle(self, minor: Numbered) -> tuple[str, str, str, str]:
        """The next tasks of a run are whole strips, or else pieces of one. Returns their major and minor bounds."""
        self.line("const int major = task / pieces, piece = task % pieces, whole = piece ? 0 : (end - task) / pieces;")
        self.line("taken = whole ? whole * pieces : LEAST(end - task, pieces - piece);")
        self.line(f"const int minor = (long long){minor.count} * piece / pieces;")
        self.line(f"const int minor_end = (long long){minor.count} * LEAST(piece + taken, pieces) / pieces;")
        return "major", "(major + (whole ? whole : 1))", "minor", "minor_end"

    def source(self, kind: str) -> VectorSource:
        if (needed := 4 * self._shared_floats) > MOST_SHARED_BYTES:
            raise Unfit(f"its threads share {needed} bytes of scratch, and the limit is {MOST_SHARED_BYTES}")
        return replace(super().source(kind), scratch=self._scratch_floats)

    @property
    def _own_places(self) -> list[int]:
        """Where each array starts in a thread's scratch, and then where they end."""
        return [0, *itertools.accumulate(round_up(floats, _CACHE_LINE) for floats in self._arrays.values())]

    @property
    def _scratch_floats(self) -> int:
        """What is shared, and then the launching thread's own."""
        return self._shared_floats + self._own_places[-1]

    def _functions(self, attribute: str, name: str, parameters: Sequence[str]) -> list[str]:
        """tinygrad starts a binary at its first function, which is the one that is not static."""
        if 4 * self._own_places[-1] > pool_slot.OWN_SCRATCH_BYTES:
            raise Unfit("its blocks take more scratch than a thread has")
        buffers = len(self.loops.buffers)
        outer = [*parameters[:buffers], *["float* scratch"] * bool(self._scratch_floats), *parameters[buffers:]]
        fields = [*parameters, "float* restrict shared", "int pieces"]
        names = [each.split()[-1] for each in fields]
        scratch = "scratch" if self._scratch_floats else "(float*)0"
        own = f"{scratch} + {self._shared_floats}" if self._shared_floats else scratch
        text = [pool_slot.INTERFACE, pool_slot.SLOT, _RUN]
        members = (each.replace(" restrict", "").removeprefix("const ") for each in fields)
        text += [f"struct job {{ {'; '.join(members)}; }};"]
        text += [f"static phase {', '.join(f'phase{at}' for at in range(len(self._phases)))};"]
        text += [f"{attribute} void {name}({', '.join(outer)}) {{", *self._prologue]
        text += ["  struct pool* pool = slot.pool;", "  const int threads = pool ? pool->threads : 1;"]
        text += [f"  struct job job = {{{', '.join(names[:-2])}, {scratch}, 1}};"]
        for at, phase in enumerate(self._phases):
            text += [f"  job.pieces = {phase.pieces};"]
            text += [f"  run(pool, phase{at}, &job, {phase.strips} * job.pieces, {own});"]
        text += ["}"]
        # Each array is a `restrict` parameter of an inner function, so that clang knows that none overlap.
        inner = [*fields, "int first", "int end", *(f"float* restrict {array}" for array in self._arrays)]
        arguments = [*(f"job->{each}" for each in names), "first", "end"]
        arguments += [f"own + {start}" for start in self._own_places[:-1]]
        for at, phase in enumerate(self._phases):
            text += [f"static inline __attribute__((always_inline)) void loops{at}({', '.join(inner)}) {{"]
            text += [*self._prologue, *phase.lines, "}"]
            head = f"phase{at}(const void* given, int first, int end, float* own)"
            text += [f"{attribute} __attribute__((noinline)) static void {head} {{", "  const struct job* job = given;"]
            text += ["  own = __builtin_assume_aligned(own, 64);", f"  loops{at}({', '.join(arguments)});", "}"]
        return text
