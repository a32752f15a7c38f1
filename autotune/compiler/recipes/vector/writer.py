"""Write one C kernel: loops over blocks of its axes, scratch arrays, and calls of tinygrad's expressions."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.uop.ops import UOp

from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, working_type
from autotune.compiler.recipes.vector import expressions
from autotune.compiler.recipes.vector.source import VectorSource

LANES = 4, 8, 16  # float32s in a vector of NEON, AVX2 and AVX-512
MOST_SCRATCH_BYTES = 1 << 20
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
    """The part of an axis that is in hand. `first` and `count` are C expressions."""

    axis: UOp
    first: str
    count: str
    most: int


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


def c_type(node: UOp) -> str:
    return "float" if working_type(node) == dtypes.float32 else "int"


def typed(array: str, node: UOp) -> str:
    """A scratch array that holds a node's values. Each is declared as floats."""
    return array if c_type(node) == "float" else f"((int*){array})"


def most(spans: Sequence[Span]) -> int:
    return math.prod(span.most for span in spans)


def count(spans: Sequence[Span]) -> str:
    """How many positions a block has, in C."""
    counts = [span.count for span in spans if span.count != "1"]
    return str(math.prod(map(int, counts))) if all(map(str.isdigit, counts)) else f"({' * '.join(counts)})"


class Writer:
    def __init__(self, loops: KernelLoops, lanes: int) -> None:
        self.loops, self.lanes = loops, lanes
        self.addresses: dict[UOp, str] = {}  # of each sum's value at the present position
        self.helpers: dict[str, str] = {}  # the functions that the kernel calls, by name
        self._arrays: dict[str, int] = {}
        self._lines: list[str] = []
        self._depth, self._numbers = 1, itertools.count()
        self._sizes = {axis: self._size(axis) for axis in loops.axes}

    def name(self, node: UOp) -> str:
        return expressions.name_of(self.loops, node)

    def fresh_name(self) -> str:
        return f"value{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def scope(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextlib.contextmanager
    def rare_function(self, name: str, parameters: Sequence[str]) -> Iterator[str]:
        """The lines in here become a function that returns a float, and takes no registers from the kernel's loops.

        It takes the kernel's buffers, and then these parameters. Gives the call of it, with variables of those names.
        """
        outer, self._lines, self._depth = (self._lines, self._depth), [], 1
        parameters = [*self._buffer_parameters(), *parameters]
        yield f"{name}({', '.join(each.split()[-1] for each in parameters)})"
        head = f"__attribute__((noinline)) {self._attribute} static float {name}({', '.join(parameters)}) {{"
        self.helpers[name] = "\n".join([head, *self._lines, "}"])
        self._lines, self._depth = outer

    def array(self, name: str, floats: int) -> str:
        """A scratch array. Those that are asked for under one name share their memory."""
        self._arrays[name] = max(self._arrays.get(name, 0), floats)
        return name

    def call(self, name: str, store: UOp, result: str = "", instead: Mapping[UOp, str] = {}) -> None:
        """Evaluate a store at the present position, but with the axes in `instead` at other values."""
        function = expressions.function(self.loops, name, store)
        self.helpers[name] = function.source
        given = {self.name(node): text for node, text in {**self.addresses, **instead}.items()}
        given[expressions.RESULT] = result
        self.line(f"{name}({', '.join(given.get(each, each) for each in function.parameters)});")

    def whole(self, axis: UOp) -> Span:
        return Span(axis, "0", self._sizes[axis], size(axis))

    @contextlib.contextmanager
    def blocks(self, axes: Sequence[UOp], limit: int, unit: int = 1) -> Iterator[list[Span]]:
        """Loop over the blocks that `block_sizes` chooses. The last piece of an axis may be short."""
        with contextlib.ExitStack() as scopes:
            spans = []
            for axis, piece in zip(axes, block_sizes(axes, limit, unit)):
                span, first, length = self.whole(axis), f"{self.name(axis)}_first", f"{self.name(axis)}_count"
                if piece < span.most:
                    scopes.enter_context(
                        self.scope(f"for (int {first} = 0; {first} < {span.count}; {first} += {piece})")
                    )
                    if piece == 1 or (span.count.isdigit() and span.most % piece == 0):
                        length = str(piece)
                    else:
                        self.line(f"const int {length} = LEAST({piece}, {span.count} - {first});")
                    span = Span(axis, first, length, piece)
                spans.append(span)
            yield spans

    @contextlib.contextmanager
    def output_blocks(self, blocks: Blocks, least: int) -> Iterator[list[Span]]:
        """Loop over all of the outputs. Where they are split into tasks, each has `least` or more."""
        with self.blocks(blocks.axes, blocks.limit, blocks.unit) as spans:
            yield spans

    @contextlib.contextmanager
    def each(self, spans: Sequence[Span], vectorise: bool = False) -> Iterator[None]:
        """Loop over a block's positions. With `vectorise`, clang makes vector code of the innermost loop."""
        looping = [span for span in spans if span.count != "1"]
        with contextlib.ExitStack() as scopes:
            if fixed := [span for span in spans if span.count == "1"]:
                scopes.enter_context(self.scope())
                self.line(f"const int {', '.join(f'{self.name(span.axis)} = {span.first}' for span in fixed)};")
            for span in looping:
                if vectorise and span is looping[-1]:
                    self.ask_for_vectors(span.count, span.most)
                name, end = self.name(span.axis), f"{span.first} + {span.count}".removeprefix("0 + ")
                scopes.enter_context(self.scope(f"for (int {name} = {span.first}; {name} < {end}; {name}++)"))
            yield

    def pieces(self, start: str, span: Span, step: int) -> Iterator[str]:
        """Loop over a span's whole steps, then take what is left. The caller writes a body for each length."""
        if span.most >= step:
            with self.scope(f"for (int {start} = 0; {start} + {step} <= {span.count}; {start} += {step})"):
                yield str(step)
        if not span.count.isdigit() or span.most % step:
            with self.scope():
                self.line(f"const int {start} = {span.count} / {step} * {step};")
                yield str(span.most % step) if span.count.isdigit() else f"{span.count} - {start}"

    def ask_for_vectors(self, length: str, longest: int, at_once: int = 1) -> None:
        """For the loop that follows. Its last vector is masked, on units that have masks."""
        lanes = min(self.lanes, 1 << (longest - 1).bit_length())
        if lanes >= LANES[0]:
            together = f"interleave_count({min(at_once, 1 << ((longest - 1) // lanes).bit_length())})"
            is_ragged = not length.isdigit() or int(length) % lanes
            masked = " vectorize_predicate(enable)" if is_ragged and self.lanes > LANES[0] else ""
            self.line(f"#pragma clang loop vectorize_width({lanes}) {together} unroll(disable){masked}")

    def position(self, spans: Sequence[Span]) -> str:
        """The present position's number within a block, in C."""
        terms = []
        for at, span in enumerate(spans):
            offset = self.name(span.axis) if span.first == "0" else f"({self.name(span.axis)} - {span.first})"
            terms += [] if span.count == "1" else [f"{offset} * {count(spans[at + 1 :])}".removesuffix(" * 1")]
        return f"({' + '.join(terms) or 0})"

    @contextlib.contextmanager
    def at(self, spans: Sequence[Span], position: str) -> Iterator[None]:
        """Go to a block's position by its number. Past the end it stays at the last, so no load leaves a buffer."""
        with self.scope():
            self.line(f"const unsigned position = LEAST({position}, {count(spans)} - 1);")
            for at, span in enumerate(spans):
                offset = f"position / {count(spans[at + 1 :])}".removesuffix(" / 1")
                offset += f" % {span.count}" if count(spans[:at]) != "1" else ""
                self.line(f"const int {self.name(span.axis)} = {span.first} + (int)({offset});")
            yield

    def source(self, kind: str) -> VectorSource:
        loops = self.loops
        if (needed := 4 * sum(self._arrays.values())) > MOST_SCRATCH_BYTES:
            raise Unfit(f"its blocks take {needed} bytes of scratch, and the limit is {MOST_SCRATCH_BYTES}")
        name = "_".join([kind, *(str(size(axis)) for axis in loops.axes), "kernel"])
        parameters = self._buffer_parameters()
        parameters += [f"const long long {self.name(each)}" for each in loops.variables]
        source = [
            '#pragma clang diagnostic ignored "-Wpass-failed"',  # a loop that stays scalar is no news to the user
            "#define LEAST(a, b) ((a) < (b) ? (a) : (b))",
            f"typedef float vector __attribute__((ext_vector_type({self.lanes})));",
            *self.helpers.values(),
            *self._functions(self._attribute, name, parameters),
        ]
        slots, output = tuple(each.arg.slot for each in loops.buffers), loops.store.src[0].buf_uop
        read = tuple(
            each.arg.slot for each in loops.buffers if each is not output or each in loops.store.src[1].toposort()
        )
        text, variables = "\n".join(source) + "\n", tuple(each.arg.name for each in loops.variables)
        return VectorSource(name, text, slots, (output.arg.slot,), read, variables, loops.operations())

    @property
    def _attribute(self) -> str:
        return f"__attribute__((min_vector_width({32 * self.lanes})))"

    def _buffer_parameters(self) -> list[str]:
        renderer = self.loops.renderer
        assert isinstance(renderer, ClangRenderer)
        return [f"{renderer.render_dtype(each.dtype)}* restrict {self.name(each)}" for each in self.loops.buffers]

    def _functions(self, attribute: str, name: str, parameters: Sequence[str]) -> list[str]:
        arrays = (f"  float {array}[{floats}] __attribute__((aligned(64)));" for array, floats in self._arrays.items())
        return [f"{attribute} void {name}({', '.join(parameters)}) {{", *arrays, *self._lines, "}"]

    def _size(self, axis: UOp) -> str:
        if axis.src[0].vmin == axis.src[0].vmax:
            return str(size(axis))
        name, result = f"{self.name(axis)}_size", expressions.result(dtypes.int32)
        self.line(f"int {name};")
        self.call(f"find_{name}", result.store(axis.src[0].cast(result.dtype)), f"&{name}")
        return name
