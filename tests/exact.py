"""What a kernel means: its AST evaluated by numpy in 64 bits, with none of tinygrad's code generator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tinygrad import codegen
from tinygrad.dtype import AddrSpace, Invalid, dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp, graph_rewrite

from autotune.compiler.device.launch import dtype_name
from autotune.compiler.kernel import codec
from autotune.tune.measure import inputs
from autotune.tune.measure.cases import Case
from autotune.tune.measure.loaded import LoadedKernel, Outputs

_FUNCTIONS: dict[Ops, Callable[..., Any]] = {
    Ops.ADD: np.add, Ops.MUL: np.multiply, Ops.MAX: np.maximum, Ops.FLOORDIV: np.floor_divide, Ops.FLOORMOD: np.mod,
    Ops.CMPLT: np.less, Ops.CMPNE: np.not_equal, Ops.CMPEQ: np.equal, Ops.AND: np.bitwise_and, Ops.OR: np.bitwise_or,
    Ops.XOR: np.bitwise_xor, Ops.WHERE: np.where, Ops.EXP2: np.exp2, Ops.LOG2: np.log2, Ops.SQRT: np.sqrt,
    Ops.RECIPROCAL: np.reciprocal, Ops.CAST: np.asarray,
}  # fmt: skip


def outputs(kernel: LoadedKernel, case: Case) -> Outputs:
    slots = kernel.buffers.slots
    buffers = {slot.index: kernel.contents(slot, case) for slot in slots}
    with np.errstate(all="ignore"):
        run(codec.decode(kernel.buffers.instance.kernel, "CPU"), buffers, kernel.values(case.size))
    return [inputs.as_numbers(buffers[slot.index], slot.dtype) for slot in slots if slot.written]


def run(ast: UOp, buffers: Mapping[int, np.ndarray], variables: Mapping[str, int]) -> None:
    """Writes into `buffers`. Each loop is one dimension of every array."""
    nodes = graph_rewrite(ast, codegen.pm_mops, bottom_up=True).toposort()
    loops = [node for node in nodes if node.op is Ops.RANGE]
    known: dict[UOp, Any] = {}
    for node in nodes:
        sources: list[Any] = [known.get(source) for source in node.src]
        if node.op is Ops.CONST:
            known[node] = -1 if node.arg is Invalid else _as_its_type(node, node.arg)
        elif node.op is Ops.PARAM:
            is_variable = node.arg.addrspace is AddrSpace.ALU
            known[node] = variables[node.arg.name] if is_variable else buffers[node.arg.slot]
        elif node.op is Ops.RANGE:
            known[node] = np.arange(known[node.src[0]]).reshape([-1 if loop is node else 1 for loop in loops])
        elif node.op is Ops.INDEX:
            known[node] = _as_its_type(node, known[node.src[0]].take(sources[1], mode="clip"))
        elif node.op is Ops.REDUCE:
            terms = np.broadcast_arrays(*sources)[0]
            axes = tuple(loops.index(loop) for loop in node.src[1:])
            known[node] = _as_its_type(node, _FUNCTIONS[node.arg[0]].reduce(terms, axes, keepdims=True))  # type: ignore[attr-defined]
        elif node.op is Ops.STORE:
            buffer, index = (known[source] for source in node.src[0].src)
            index, value = np.broadcast_arrays(index, sources[1])
            buffer[index[index >= 0]] = value[index >= 0]
        elif node.op not in (Ops.END, Ops.SINK, Ops.STACK):
            with np.errstate(all="ignore"):
                known[node] = _as_its_type(node, _FUNCTIONS[node.op](*sources))


def _as_its_type(node: UOp, value: Any) -> np.ndarray:
    """Rounded or wrapped as the node's type does it, and widened again."""
    with np.errstate(all="ignore"):
        narrow = np.asarray(value) if node.dtype in dtypes.weaks else np.asarray(value).astype(dtype_name(node.dtype))
    return narrow if node.dtype == dtypes.bool else narrow.astype(float if dtypes.is_float(node.dtype) else int)
