"""tinygrad's default code for a kernel, with its outer loops dealt out to the threads.

It is for what the other kinds do no better, such as a small window or a plain pass over memory. On one thread it takes
the default's time.
"""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Any

from tinygrad.codegen import do_to_program
from tinygrad.codegen.opt.postrange import Scheduler, apply_opts
from tinygrad.device import Compiler
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, KernelInfo, ParamArg, UOp

from autotune.compiler import opts
from autotune.compiler.codegen import alignment, nans
from autotune.compiler.kernel import inspection
from autotune.compiler.recipes.kind import FirstTries, Kind
from autotune.compiler.recipes.loops import KernelLoops, Unfit, size, volume
from autotune.compiler.recipes.vector import bfloat16, tasks
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.compiler.recipes.vector.units import Numbered
from autotune.compiler.recipes.vector.values import divided_up, is_multiple, least
from autotune.compiler.recipes.vector.writer import Writer, count, is_clang, round_up, vector_unit
from autotune.model.numbers import Size

NUMBERS = {"grain": Size((1, 4, 16, 64), default=16, settled=True)}  # as in tasks.py
_INNER, _COUNT = "inner_loops", "last_count"
_FIRST_VARIABLE_SLOT = 3000  # beyond any kernel's own
_ENOUGH, _MOST_UNITS = 64, 256  # units. The most keep 64 threads evenly busy
_FEW = 8  # only with fewer is the innermost loop cut, whose length matters most to clang
_WHOLE_VECTORS = 64  # a multiple of what clang does in one turn of a loop
_WORTH_THREADS = 200_000  # operations
_TO_STORE = 2  # an output, in operations


def first_tries(loops: KernelLoops) -> FirstTries:
    """Where a sum is long, the default's code is far behind that of the other kinds."""
    if _operations(loops) >= _WORTH_THREADS and can_share_out(loops):
        yield {"grain": 16}, 0.01 if any(volume(total.src[1:]) > 64 for total in loops.reductions) else 0.5


def can_share_out(loops: KernelLoops) -> bool:
    return volume(_loops_around_all(_as_the_default(loops), loops.renderer)) > 1


def build(loops: KernelLoops, grain: int) -> VectorSource:
    code, ast = tasks.TaskWriter(loops, vector_unit(loops.renderer)[0], grain), _as_the_default(loops)
    *outer, cut = axes = _outer_axes(ast, loops.renderer, _operations(loops) // (1000 * grain))
    for axis in axes:
        code.add_axis(axis)
    step = _step(size(cut), -(-volume(axes) // min(_MOST_UNITS, 1 + _operations(loops) // (1000 * grain))))
    wholes, length = [code.whole(axis) for axis in outer], code.whole(cut).count
    pieces = divided_up(length, step)
    units = Numbered(code, count(wholes) * pieces, volume(outer) * -(-size(cut) // step), step)
    code.helpers[_INNER], arguments = _inner_loops(code, ast, axes, step)
    with code.phase(_operations(loops), units), code.at(wholes, units.number // pieces):
        piece = code.let(units.number % pieces, code.name(cut))
        if not is_multiple(length, step):
            code.let(least(step, length - piece * step), _COUNT)
        code.line(f"{_INNER}({', '.join(arguments)});")
    return code.source("threaded")


def _step(length: int, wanted: int) -> int:
    """How much of an axis a unit takes. A divisor leaves the loop a length that clang knows, as the default's has."""
    if wanted >= length:
        return length
    divisors = (each for each in range(wanted, min(length // 2, 4 * wanted) + 1) if length % each == 0)
    even = round_up(wanted, _WHOLE_VECTORS) if wanted > _WHOLE_VECTORS else wanted
    return max(divisors, key=lambda each: math.gcd(each, _WHOLE_VECTORS) if wanted > 8 else -each, default=even)


def _as_the_default(loops: KernelLoops) -> UOp:
    """The kernel with tinygrad's opts applied, but for the one that only wraps a loop around it."""
    chosen = inspection.default_opts(loops.kernel, loops.renderer)
    plain = opts.with_opts(loops.kernel, tuple(opt for opt in chosen if not opts.is_outer_loop(opt)))
    applied = apply_opts(inspection.simplified(plain), loops.renderer)
    return nans.keeping_them(applied) if loops.keeps_nans else applied


def _inner_loops(code: Writer, ast: UOp, axes: list[UOp], step: int) -> tuple[str, list[str]]:
    """A function for one unit, and its arguments: a position along each outer axis, and a piece of the last.

    It is compiled by itself, so that clang treats it as it does the default. Its vectors may lie at any address.
    """
    (*outer, cut), loops = axes, code.loops
    names = {each.arg.slot: code.name(each) for each in loops.buffers}

    def argument(name: str, like: UOp) -> UOp:
        """tinygrad tells arguments apart by their slots."""
        names[slot := _FIRST_VARIABLE_SLOT + len(names)] = name
        return like.replace(arg=replace(like.arg, slot=slot, name=name))

    def number(name: str, low: int, high: int) -> UOp:
        return argument(name, UOp.variable(name, low, high, param=True))

    instead = {each: argument(code.name(each), each) for each in loops.variables}
    instead |= {axis: number(code.name(axis), 0, size(axis) - 1) for axis in outer}
    length = UOp.const(step) if is_multiple(code.whole(cut).count, step) else number(_COUNT, 1, step)
    instead[cut] = number(code.name(cut), 0, (size(cut) - 1) // step) * step + cut.replace(src=(length,))
    store = next(node for node in ast.toposort() if node.op is Ops.STORE).substitute(instead, walk=True)
    renderer: Any = copy.copy(loops.renderer)
    renderer.kernel_typedef, renderer.compiler = "__attribute__((noinline)) static void", Compiler()
    bfloat16.write_constants_as_bits(renderer)
    _, linear, source, *_ = do_to_program(store.end(*store.ranges).sink(arg=KernelInfo(_INNER), tag=1), renderer).src
    taken = [node.arg for node in linear.src if node.op is Ops.PARAM]
    return f"{alignment.ANY_ADDRESS}{_with_bounds(source.arg, taken)}\n#undef aligned", [names[e.slot] for e in taken]


def _with_bounds(source: str, parameters: list[ParamArg]) -> str:
    """clang vectorises interleaved loads only if it can see that their indices do not overflow."""
    head, _, body = source.strip().partition(") {\n")
    declared = head.rpartition("(")[2].split(", ")
    bounds = ((text.split()[-1], each.vmin_vmax) for text, each in zip(declared, parameters, strict=True))
    facts = (f"  __builtin_assume({name} >= {ends[0]} && {name} <= {ends[1]});" for name, ends in bounds if ends)
    return "\n".join([f"{head}) {{", *facts, body])


def _outer_axes(ast: UOp, renderer: Renderer, most_tasks: int) -> list[UOp]:
    """As many as give enough units."""
    if not (axes := _loops_around_all(ast, renderer)):
        raise Unfit("it has no loop around all of its work")
    ends = (end for end in range(1, len(axes)) if volume(axes[:end]) >= min(_ENOUGH, most_tasks))
    is_innermost = len(axes) == len(_output_loops(ast, renderer))
    return axes[: next(ends, len(axes) - (is_innermost and volume(axes[:-1]) >= _FEW))]


def _loops_around_all(ast: UOp, renderer: Renderer) -> list[UOp]:
    """The outermost first. To cut a loop that a reduction lies outside of would repeat that reduction."""
    axes, totals = _output_loops(ast, renderer), (node for node in ast.toposort() if node.op is Ops.REDUCE)
    outermost = (total for total in totals if all(axis.arg[-1] is not AxisType.REDUCE for axis in total.ranges))
    depths = [max((at + 1 for at, axis in enumerate(axes) if axis in total.ranges), default=0) for total in outermost]
    return axes[: min(depths, default=len(axes))]


def _output_loops(ast: UOp, renderer: Renderer) -> list[UOp]:
    return Scheduler(ast, renderer).ranges_of(AxisType.WEAK, AxisType.LOOP)


def _operations(loops: KernelLoops) -> int:
    return loops.operations() + _TO_STORE * volume(loops.outputs)


KIND = Kind("source", is_clang, NUMBERS, first_tries, build)
