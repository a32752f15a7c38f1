"""Read a kernel's loops, strides and arithmetic from its AST, at the point where tinygrad applies opts."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Mapping

from tinygrad import codegen
from tinygrad.codegen.opt import KernelOptError
from tinygrad.codegen.opt.postrange import Scheduler, apply_opts
from tinygrad.dtype import dtypes
from tinygrad.helpers import USE_TC
from tinygrad.renderer import Renderer
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import AxisType, UOp, exec_alu, graph_rewrite

from autotune.compiler import opts
from autotune.compiler.kernel import codec, groups, padding
from autotune.model.candidate import Opt, Opts
from autotune.model.kernel import Bindings
from autotune.model.structure import Access, Axis, KernelStructure

# The axes of which the default writes several iterations out in one loop body, each with the turns that its loop keeps.
Upcasts = dict[tuple[int, ...], int]
_COSTS = {Ops.EXP2: 25, Ops.LOG2: 25, Ops.SIN: 40, Ops.POW: 50, Ops.THREEFRY: 80, Ops.SQRT: 5, Ops.RECIPROCAL: 5}
_TC_AXIS_CHOICES = 9  # three output axes by three reduce axes, as in a convolution


@functools.lru_cache(maxsize=16)
def simplified(ast: UOp) -> UOp:
    """The AST just before tinygrad applies opts. The rewrites until then merge and split axes."""
    ast = graph_rewrite(ast, codegen.multi_pm)
    ast = graph_rewrite(ast, codegen.pm_mops, bottom_up=True)
    ast = graph_rewrite(ast, codegen.pm_load_collapse)
    ast = graph_rewrite(ast, codegen.pm_split_ranges + codegen.pm_flatten_range, ctx={})
    ast = graph_rewrite(ast, codegen.sym + codegen.pm_flatten_range)
    return graph_rewrite(ast, codegen.pm_flatten_range + codegen.pm_simplify_ranges, ctx={})


def scheduler(ast: UOp, renderer: Renderer) -> Scheduler:
    result = Scheduler(simplified(ast), renderer)
    result.convert_loop_to_global()
    return result


def default_opts(ast: UOp, renderer: Renderer) -> Opts:
    return opts.from_native(apply_opts(simplified(ast), renderer).arg.applied_opts)


def default_upcasts(ast: UOp, renderer: Renderer) -> Upcasts:
    state, left = scheduler(ast, renderer), Upcasts()
    for opt in default_opts(ast, renderer):
        if opt.op in ("UPCAST", "UNROLL") and isinstance(opt.arg, int):
            length = int((axis := opts.axis_of(state, opt)).vmax) + 1
            left[axis.arg[:-1]] = left.get(axis.arg[:-1], length) // (opt.arg or length)
        opts.apply(state, opt)
    return left


def read(ast: UOp, renderer: Renderer, bindings: Bindings) -> KernelStructure:
    bare, values = scheduler(ast, renderer), dict(bindings)
    ranges = bare.rngs
    origins = {axis.arg[:-1]: index for index, axis in enumerate(ranges)}
    axes = _axes(bare, origins, values)
    sizes = {node: axis.size for node, axis in zip(ranges, axes)}
    stored = {node.src[0] for node in bare.ast.toposort() if node.op is Ops.STORE}
    arithmetic = _data_arithmetic(bare.ast)
    inner_ops = sum(map(_in_reduce, arithmetic))
    flops = float(sum(math.prod(sizes.get(axis, 1) for axis in _loops(node)) for node in arithmetic))
    if groups.is_group(ast):  # its AST repeats what several members read
        flops = sum(read(member, renderer, bindings).flops for member in codec.members_of(ast))
    return KernelStructure(
        axes=axes,
        accesses=tuple(_access(index, index in stored, sizes, values) for index in bare.bufs if len(index.src) > 1),
        inner_ops=inner_ops,
        outer_ops=len(arithmetic) - inner_ops,
        flops=flops,
        extra_work=_extra_work([node for node in arithmetic if _in_reduce(node)] or arithmetic, ranges),
        has_local=renderer.has_local,
        no_locals=opts.are_locals_barred(),
        max_threads=opts.longest_outer_loop(renderer),
        tensor_cores=_tensor_cores(bare, origins, values),
        shared_elements=renderer.shared_max // bare.reduceop.dtype.itemsize if bare.reduceop is not None else 0,
        unpaddable=tuple(at for at, axis in enumerate(ranges) if padding.counts_padding(bare.ast, axis)),
        is_group=groups.is_group(ast),
    )


def _axes(state: Scheduler, origins: Mapping[tuple, int], values: Mapping[str, int]) -> tuple[Axis, ...]:
    axes = []
    for node in state.rngs:
        size = node.src[0].simplify()
        symbolic = size.op is not Ops.CONST
        origin = origins.get(node.arg[:-1], -1)
        axes.append(Axis(max(1, evaluate(size, {}, values)), node.arg[-1].name, origin, size.const_factor(), symbolic))
    return tuple(axes)


def _tensor_cores(
    bare: Scheduler, origins: Mapping[tuple, int], values: Mapping[str, int]
) -> tuple[tuple[Opt, tuple[Axis, ...]], ...]:
    """For each choice of axes: the core that fits as it is, then the larger one that padding allows, if any."""
    found: dict[tuple[int, tuple[Axis, ...]], Opt] = {}
    for choice in range(_TC_AXIS_CHOICES if USE_TC and bare.ren.tensor_cores else 0):
        for level in (0, 2):
            opt, state = Opt("TC", choice, (-1, level, USE_TC.value)), bare.copy()
            with contextlib.suppress(KernelOptError):
                opts.apply(state, opt)
                if not (level and padding.fault(bare, (opt,))):
                    found.setdefault((choice, _axes(state, origins, values)), opt)
    return tuple((opt, axes) for (_, axes), opt in found.items())


def _access(index: UOp, store: bool, sizes: Mapping[UOp, int], values: Mapping[str, int]) -> Access:
    offset, gate = index.src[1].get_idx(), index.src[1].get_valid()
    middle = {axis: (size - 1) // 2 for axis, size in sizes.items()}
    start, used = evaluate(offset, middle, values), offset.backward_slice_with_self
    strides = (
        # An axis that only acts through a division or a gather still moves the access, so it is never 0.
        max(1, abs(evaluate(offset, middle | {axis: middle[axis] + 1}, values) - start)) if axis in used else 0
        for axis in sizes
    )
    masked = tuple(axis in gate.backward_slice_with_self for axis in sizes)
    return Access(tuple(strides), index.dtype.itemsize, store, _in_reduce(index), masked)


def evaluate(expression: UOp, position: Mapping[UOp, int], values: Mapping[str, int]) -> int:
    """An index expression's value at one position. Whatever it loads from memory counts as 1."""
    known: dict[UOp, object] = {}
    for node in expression.toposort():
        if node.op is Ops.CONST:
            known[node] = node.arg
        elif node.op is Ops.RANGE:
            known[node] = position.get(node, 0)
        elif node.op is Ops.PARAM and node.arg.vmin_vmax is not None:
            known[node] = values.get(node.arg.name, node.vmax)
        elif node.op in GroupOp.ALU and node.op is not Ops.THREEFRY and not dtypes.is_float(node.dtype):
            known[node] = exec_alu(node.op, node.dtype, [known[source] for source in node.src], truncate_output=False)
        else:
            known[node] = known[node.src[0]] if node.op is Ops.CAST else 1
    result = known[expression]
    return int(result) if isinstance(result, int) else 0


def _data_arithmetic(ast: UOp) -> list[UOp]:
    """The arithmetic on values, leaving out what only computes an address or a loop bound."""
    nodes = ast.toposort(gate=lambda node: node.op not in (Ops.INDEX, Ops.RANGE))
    return [node for node in nodes if node.op in GroupOp.ALU or node.op is Ops.REDUCE]


def _extra_work(arithmetic: list[UOp], ranges: list[UOp]) -> tuple[tuple[tuple[bool, ...], int], ...]:
    costs: Counter[tuple[bool, ...]] = Counter()
    for node in arithmetic:
        costs[tuple(axis in _loops(node) for axis in ranges)] += _COSTS.get(node.op, 1)
    costs[(True,) * len(ranges)] -= 2
    return tuple(sorted((+costs).items()))


def _loops(node: UOp) -> dict[UOp, None]:
    return (node.src[0] if node.op is Ops.REDUCE else node).ranges


def _in_reduce(node: UOp) -> bool:
    return any(axis.arg[-1] is AxisType.REDUCE for axis in _loops(node))
