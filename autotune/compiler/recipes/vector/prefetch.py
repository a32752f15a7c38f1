"""Fetch the block of an operand that a product will need next, a few cache lines before each tile.

A block is many short runs of memory, which the CPU's own prefetchers do not foresee. A product with few rows would
spend as long waiting for its weights as multiplying by them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import volume
from autotune.compiler.recipes.vector.addresses import Strided, firsts
from autotune.compiler.recipes.vector.code import INLINE
from autotune.compiler.recipes.vector.units import first_position
from autotune.compiler.recipes.vector.values import INT, LONG, Index, Pointer, Scalar, Type, Value, choose, least
from autotune.compiler.recipes.vector.writer import Span, Writer, count, most
from autotune.compiler.recipes.weights import Weights

_LEAST_BYTES = 128 << 10  # of an operand. A smaller one is likely to be in the cache
LARGEST_BLOCK, _LONGEST_RUN = 32 << 10, 512  # elements. The CPU follows a longer run by itself
_MOST_AT_ONCE = 64  # lines
_CURSOR = Type("struct cursor", Value)
# A run may start anywhere in a cache line. A prefetch never faults, so the addresses are plain integers.
_SOURCE = f"""\
struct cursor {{ unsigned long long run, line; long long pitch; int bytes, runs, at_once; }};
{INLINE} struct cursor cursor_over(const void* start, int runs, int bytes, long long pitch, int calls) {{
  const unsigned long long run = (unsigned long long)start;
  const int lines = bytes > 0 ? runs * ((bytes + ((run | pitch) % 64 ? 126 : 63)) / 64) : 0;
  return (struct cursor){{run, run & -64, pitch, bytes, runs, LEAST((lines + calls - 1) / calls, {_MOST_AT_ONCE})}};
}}
{INLINE} void fetch_some(struct cursor* it) {{
  #pragma nounroll
  for (int left = it->at_once; left > 0 && it->runs > 0; left--) {{
    __builtin_prefetch((const void*)it->line, 0, 2);
    if ((it->line += 64) >= it->run + it->bytes) it->run += it->pitch, it->line = it->run & -64, it->runs--;
  }}
}}"""


@dataclass(frozen=True)
class Cursor:
    code: Writer
    pointer: Pointer[Value]

    def fetch_some(self) -> None:
        self.code.do("fetch_some", self.pointer)


@dataclass(frozen=True)
class Matrix:
    """An operand's largest load, where it is contiguous along a block's outputs or along its terms."""

    code: Writer
    load: Strided
    outputs: Sequence[Span]
    terms: Sequence[Span]
    output_step: int
    term_step: int

    @classmethod
    def of(cls, code: Writer, value: UOp | Weights, outputs: Sequence[Span], terms: Sequence[Span]) -> Matrix | None:
        loads = code.loops.loads(value) if isinstance(value, UOp) else []
        largest = max(loads, key=lambda each: volume(each.ranges), default=None)
        if largest is None or volume(largest.ranges) * largest.dtype.itemsize < _LEAST_BYTES:
            return None
        if not (load := Strided.of(largest)) or not set(load.strides) <= {*code.loops.outputs, *firsts(terms)}:
            return None
        output_step, term_step = load.step(outputs) or 0, load.step(terms) or 0
        return cls(code, load, outputs, terms, output_step, term_step) if min(output_step, term_step) == 1 else None

    @property
    def fits_the_cache(self) -> bool:
        """Whether the next block can wait beside the packed one and the sums."""
        return most(self.outputs) * most(self.terms) <= LARGEST_BLOCK

    @property
    def has_short_runs(self) -> bool:
        return self.term_step > 1 or most(self.terms) <= _LONGEST_RUN

    def next_block(self, tiles: Index) -> Cursor:
        """The next terms of these outputs. After the last terms, the first ones of the next outputs."""
        code, outputs, terms = self.code, count(self.outputs), count(self.terms)
        terms_left, outputs_left = (code.let(self._left_after(spans)) for spans in (self.terms, self.outputs))
        onward = self._start + LONG.cast(terms) * self.term_step
        back = self.load.address(code, firsts(self.outputs) | dict.fromkeys(firsts(self.terms), 0))
        start = choose(onward.type, terms_left, onward, back + LONG.cast(outputs) * self.output_step)
        longest = most(self.terms)
        outputs = choose(INT, terms_left, outputs, least(outputs, outputs_left))
        return self._cursor(start, outputs, choose(INT, terms_left, least(longest, terms_left), longest), tiles)

    def next_rows(self, row: Index, rows: int, tiles: Index) -> Cursor:
        """The same terms of the strip after the one that starts at `row`."""
        start = self._start + LONG.cast(row + rows) * self.output_step
        return self._cursor(start, least(rows, count(self.outputs) - row - rows), count(self.terms), tiles)

    @property
    def _start(self) -> Pointer[Scalar]:
        return self.load.address(self.code, firsts([*self.outputs, *self.terms]))

    def _left_after(self, spans: Sequence[Span]) -> Index:
        everything = count([self.code.whole(span.axis) for span in spans])
        return everything - first_position(self.code, spans) - count(spans)

    def _cursor(self, start: Pointer[Scalar], outputs: Index, terms: Index, tiles: Index) -> Cursor:
        code, size = self.code, self.load.buffer.dtype.itemsize
        runs, length = (outputs, terms) if self.term_step == 1 else (terms, outputs)
        code.helpers["cursor"], pitch = _SOURCE, max(self.output_step, self.term_step) * size
        made = _CURSOR.call("cursor_over", start, runs, length * size, pitch, tiles)
        return Cursor(code, code.let(code.variable(_CURSOR, start=made).address))
