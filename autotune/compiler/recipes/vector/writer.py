"""Write one C kernel: loops over blocks of its axes, scratch arrays, and calls of tinygrad's expressions."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, working_type
from autotune.compiler.recipes.vector import activations, bfloat16, expressions
from autotune.compiler.recipes.vector.code import INLINE, Code, signature
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.values import (
    FLOAT,
    INT,
    LONG,
    UNSIGNED,
    VOID,
    Index,
    Int,
    Pointer,
    Scalar,
    Type,
    Value,
    aligned,
    floats,
    is_multiple,
    least,
    text_of,
)

CACHE_LINE = 16  # floats
MOST_SCRATCH_BYTES = 1 << 20
SCRATCH = floats("scratch")  # the kernel's parameter, in which its arrays lie
_WIDTH_PROBE = """
#if defined(__AVX512F__)
char width[] = "lanes 16 registers 32.";
#elif defined(__AVX__)
char width[] = "lanes 8 registers 16.";
#elif defined(__x86_64__)
char width[] = "lanes 4 registers 16.";
#else
char width[] = "lanes 4 registers 32.";
#endif
"""


@dataclass(frozen=True)
class Span:
    """The part of an axis that is in hand."""

    axis: UOp
    first: Index
    count: Index
    most: int  # the largest that the count can be


@dataclass(frozen=True)
class Blocks:
    """Some axes, to be cut as `block_sizes` does. The axes that are `apart` lie outside those, and go one at a time."""

    axes: Sequence[UOp]
    limit: int
    unit: int = 1
    apart: Sequence[UOp] = ()


def is_clang(renderer: Renderer) -> bool:
    return type(renderer) is ClangRenderer


@functools.lru_cache(maxsize=8)
def vector_unit(renderer: Renderer) -> tuple[int, int]:
    """The lanes of the target's widest vector, and how many registers hold one. The compiler is asked."""
    lanes, _, registers = renderer.compiler.compile(_WIDTH_PROBE).partition(b"lanes ")[2].partition(b".")[0].split()
    return int(lanes), int(registers)


def round_up(amount: int, unit: int) -> int:
    return -(-amount // unit) * unit


def block_sizes(axes: Sequence[UOp], limit: int, unit: int = 1) -> list[int]:
    """How much of each axis a block of at most `limit` positions takes.

    Inner axes are whole, one is cut into even pieces, and outer ones go one at a time. The cut is the one that wastes
    least when a block is rounded up to `unit`.
    """
    sizes: list[int] = []
    for axis in reversed(axes):
        inner, whole = math.prod(sizes), size(axis)
        room = max(1, limit // inner) if sizes == [size(each) for each in axes[len(axes) - len(sizes) :]] else 1

        def cost(piece: int, inner: int = inner, whole: int = whole) -> tuple[int, int]:
            full, rest = divmod(whole, piece)
            padded = full * round_up(piece * inner, unit) + round_up(rest * inner, unit)
            return padded + unit // 4 * (full + bool(rest)), full + bool(rest)

        sizes.insert(0, whole if whole <= room else min(range(-(-room // 2), room + 1), key=cost))
    return sizes


def c_type(node: UOp) -> Type[Scalar]:
    return FLOAT if working_type(node) == dtypes.float32 else INT


def most(spans: Sequence[Span]) -> int:
    return math.prod(span.most for span in spans)


def count(spans: Sequence[Span]) -> Index:
    """How many positions a block has."""
    return count(spans[:-1]) * spans[-1].count if spans else 1


def flattened(spans: Sequence[Span], offsets: Sequence[Index]) -> Index:
    """A position's number within a block, from its offset along each span."""
    return sum(offset * count(spans[at + 1 :]) for at, offset in enumerate(offsets))


class Writer(Code):
    def __init__(self, loops: KernelLoops, lanes: int) -> None:
        super().__init__(lanes)
        self.loops, self.most_scratch_bytes = loops, MOST_SCRATCH_BYTES
        if bfloat16.is_in(loops.ast):
            self.helpers["bfloat16"] = bfloat16.AS_INTEGERS
        self.addresses: dict[UOp, Pointer[Scalar]] = {}  # of each sum's value at the present position
        self._held: Mapping[UOp, Pointer[Scalar]] = {}
        self._arrays: dict[Pointer[Scalar], int] = {}
        self._added: list[UOp] = []  # axes that are not the kernel's own
        self._sizes = {axis: self._size(axis) for axis in loops.axes}

    def name(self, node: UOp) -> str:
        if node in self._added:
            return f"i{len(self.loops.axes) + self._added.index(node)}"
        return expressions.name_of(self.loops, node)

    def add_axis(self, axis: UOp) -> None:
        """One that tinygrad's opts have made, to loop over like the kernel's own."""
        if axis not in self._sizes:
            self._added.append(axis)
            self._sizes[axis] = self._size(axis)

    def index(self, axis: UOp) -> Int:
        """The present position along it."""
        return INT.named(self.name(axis))

    def buffer(self, node: UOp) -> Pointer[Scalar]:
        renderer = self.loops.renderer
        assert isinstance(renderer, ClangRenderer)
        return Type(renderer.render_dtype(node.dtype), Scalar).pointer.named(self.name(node))

    @property
    def variables(self) -> list[Int]:
        return [LONG.named(self.name(each)) for each in self.loops.variables]

    def reserve(self, array: Pointer[Scalar], length: int) -> Pointer[Scalar]:
        """Give an array of floats a place in scratch. Those that have one name share their memory."""
        self._arrays[array] = max(self._arrays.get(array, 0), length)
        return array

    def values_of(self, total: UOp) -> Pointer[Scalar]:
        """The array for a block of this sum's values."""
        return floats(self.name(total))

    def call(
        self, name: str, store: UOp, result: Pointer[Any] | None = None, instead: Mapping[UOp, Value | int] = {}
    ) -> None:
        """Evaluate a store at the present position, but with the axes in `instead` at other values."""
        function = expressions.function(self.loops, name, store, tuple(self._held))
        if activations.EXP2 in function.source:
            self.helpers[activations.EXP2] = activations.EXP2_SOURCE
        self.helpers[name] = function.source
        given = {self.name(node): text_of(value) for node, value in {**self.addresses, **instead}.items()}
        given |= {f"held{at}": address.text for at, address in enumerate(self._held.values())}
        given |= {} if result is None else {expressions.RESULT: result.text}
        self.line(f"{name}({', '.join(given.get(each, each) for each in function.parameters)});")

    @contextlib.contextmanager
    def holding(self, addresses: Mapping[UOp, Pointer[Scalar]]) -> Iterator[None]:
        """In here, expressions read these values from a float or a long, and do not work them out."""
        outer, self._held = self._held, addresses
        yield
        self._held = outer

    def evaluate(self, name: str, node: UOp, place: Scalar) -> None:
        """Put the value that an expression has at the present position in a place."""
        dtype = {FLOAT: dtypes.float32, INT: dtypes.int32, LONG: dtypes.int64}[place.type]
        self.call(name, expressions.result(dtype).store(node.cast(dtype)), place.address)

    @contextlib.contextmanager
    def rare_function(self, name: str, parameters: Sequence[Value]) -> Iterator[Scalar]:
        """The lines in here become a function that returns a float, and takes no registers from the kernel's loops.

        It takes the kernel's buffers, and then these variables. Gives the call of it.
        """
        head, parameters = f"__attribute__((noinline)) {self._attribute} static float", [*self._buffers, *parameters]
        with self.function(head, name, parameters, self._buffers):
            yield FLOAT.call(name, *parameters)

    @contextlib.contextmanager
    def apart(self, name: str, variables: Sequence[Value]) -> Iterator[None]:
        """The lines in here run in a function that is not inlined, and that sees only these variables."""
        with self.function(f"__attribute__((noinline)) {self._attribute} static void", name, variables):
            yield
        self.do(name, *variables)

    def whole(self, axis: UOp) -> Span:
        return Span(axis, 0, self._sizes[axis], size(axis))

    def piece(self, whole: Span, longest: int, is_fixed: bool) -> Span:
        """A part of an axis, for the loop over such parts to define the variables of."""
        name = self.name(whole.axis)
        return Span(
            whole.axis, INT.named(f"{name}_first"), longest if is_fixed else INT.named(f"{name}_count"), longest
        )

    @contextlib.contextmanager
    def blocks(self, blocks: Blocks) -> Iterator[list[Span]]:
        """Loop over the blocks that `block_sizes` chooses. The last piece of an axis may be short."""
        with contextlib.ExitStack() as scopes:
            spans = []
            for axis, length in zip(blocks.axes, block_sizes(blocks.axes, blocks.limit, blocks.unit)):
                span = whole = self.whole(axis)
                if length < whole.most:
                    span = self.piece(whole, length, length == 1 or is_multiple(whole.count, length))
                    first = scopes.enter_context(self.loop(text_of(span.first), whole.count, length))
                    if isinstance(span.count, Int):
                        self.define(span.count, least(length, whole.count - first))
                spans.append(span)
            yield spans

    @contextlib.contextmanager
    def output_blocks(self, blocks: Blocks, smallest: int) -> Iterator[list[Span]]:
        """Loop over all of the outputs. Where they are split into tasks, each has `smallest` or more."""
        with self.blocks(blocks) as spans:
            yield spans

    @contextlib.contextmanager
    def each(self, spans: Sequence[Span], vectorise: bool = False, at_once: int = 1) -> Iterator[None]:
        """Loop over a block's positions. With `vectorise`, the innermost loop takes `at_once` vectors at a time."""
        looping = [span for span in spans if span.count != 1]
        with contextlib.ExitStack() as scopes:
            if fixed := [span for span in spans if span.count == 1]:
                scopes.enter_context(self.scope())
            for span in fixed:
                self.define(self.index(span.axis), span.first)
            for span in looping:
                if vectorise and span is looping[-1]:
                    scopes.enter_context(self._in_vectors(span, at_once))
                else:
                    scopes.enter_context(self.loop(self.name(span.axis), span.first + span.count, start=span.first))
            yield

    @contextlib.contextmanager
    def _in_vectors(self, span: Span, at_once: int) -> Iterator[None]:
        """Whole steps, then the same lines for what is left. One loop would mask every step, which is slow on AVX2."""
        name, step = self.name(span.axis), self.lanes * max(1, min(at_once, span.most // self.lanes))
        with self.aside() as body:
            yield
        whole = span.count // step * step if span.most >= step else 0
        if whole != 0:
            self.ask_for_vectors(step, step, step // self.lanes)
            with self.loop(name, span.first + whole, start=span.first):
                self._lines += ["  " * self._depth + line for line in body]
        if not is_multiple(span.count, step):
            rest = span.count - whole
            self.ask_for_vectors(rest, rest if isinstance(rest, int) else min(step, span.most))
            with self.loop(name, span.first + span.count, start=span.first + whole):
                self._lines += ["  " * self._depth + line for line in body]

    def pieces(self, name: str, span: Span, step: int) -> Iterator[tuple[Int, Index]]:
        """Loop over a span's whole steps, then take what is left. Yields each body's start and length."""
        start = INT.named(name)
        if span.most >= step:
            with self.loop_while(start, start + step <= span.count, step, start=0):
                yield start, step
        if not is_multiple(span.count, step):
            with self.scope():
                self.define(start, span.count // step * step)
                yield start, span.count % step if isinstance(span.count, int) else span.count - start

    def position(self, spans: Sequence[Span]) -> Index:
        """The present position's number within a block."""
        return flattened(spans, [0 if span.count == 1 else self.index(span.axis) - span.first for span in spans])

    @contextlib.contextmanager
    def at(self, spans: Sequence[Span], position: Index) -> Iterator[None]:
        """Go to a block's position by its number. Past the end it stays at the last, so no load leaves a buffer."""
        with self.scope():
            number = self.let(UNSIGNED.cast(least(position, count(spans) - 1)), "position")
            for at, span in enumerate(spans):
                offset = number // count(spans[at + 1 :])
                offset = offset if count(spans[:at]) == 1 else offset % span.count
                self.define(self.index(span.axis), span.first + INT.cast(offset))
            yield

    def source(self, kind: str) -> VectorSource:
        loops = self.loops
        if (needed := 4 * sum(self._arrays.values())) > self.most_scratch_bytes:
            raise Unfit(f"its blocks take {needed} bytes of scratch, and the limit is {self.most_scratch_bytes}")
        name = "_".join([kind, *(str(size(axis)) for axis in loops.axes), "kernel"])
        source = [
            '#pragma clang diagnostic ignored "-Wpass-failed"',  # a loop that stays scalar is no news to the user
            *self.helpers.values(),
            *self._functions(name),
        ]
        slots, output = tuple(each.arg.slot for each in loops.buffers), loops.store.src[0].buf_uop
        read = tuple(
            each.arg.slot for each in loops.buffers if each is not output or each in loops.store.src[1].toposort()
        )
        text, variables = "\n".join(source) + "\n", tuple(each.arg.name for each in loops.variables)
        written = (output.arg.slot,)
        return VectorSource(name, text, slots, written, read, variables, loops.operations(), self._scratch_floats)

    @property
    def _attribute(self) -> str:
        return f"__attribute__((min_vector_width({32 * self.lanes})))"

    @property
    def _buffers(self) -> list[Pointer[Scalar]]:
        return list(map(self.buffer, self.loops.buffers))

    @property
    def _places(self) -> list[int]:
        """Where each array starts in a thread's scratch, and then where they end."""
        return [0, *itertools.accumulate(round_up(length, CACHE_LINE) for length in self._arrays.values())]

    @property
    def _scratch_floats(self) -> int:
        return self._places[-1]

    def _head(self, name: str) -> str:
        """The kernel takes its buffers, then its scratch if it has any, and then its variables."""
        parameters = [*self._buffers, *[SCRATCH] * bool(self._scratch_floats), *self.variables]
        return f"{self._attribute} void {signature(name, parameters, self._buffers)} {{"

    def _inner_head(self, name: str, parameters: Sequence[Value]) -> str:
        """The arrays follow, as `restrict` parameters, so that clang knows that none overlap."""
        parameters = [*parameters, *self._arrays]
        pointers = [each for each in parameters if isinstance(each, Pointer)]
        return f"{INLINE} void {signature(name, parameters, pointers)} {{"

    def _functions(self, name: str) -> list[str]:
        if not self._arrays:
            return [self._head(name), *self._lines, "}"]
        own = [*self._buffers, *self.variables]
        call = VOID.call("loops", *own, *(SCRATCH + start for start in self._places[:-1]))
        inner = [self._inner_head("loops", own), *self._lines, "}"]
        return [*inner, self._head(name), f"  {SCRATCH} = {aligned(SCRATCH)};", f"  {call};", "}"]

    def _size(self, axis: UOp) -> Index:
        if axis.src[0].vmin == axis.src[0].vmax:
            return size(axis)
        length = self.variable(INT, f"{self.name(axis)}_size")
        self.evaluate(f"find_{length}", axis.src[0], length)
        return length
