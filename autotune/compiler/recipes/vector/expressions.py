"""Have tinygrad render a kernel's fused expressions, as small C functions for the generated loops to call."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass, replace
from typing import Any

from tinygrad.codegen import do_to_program
from tinygrad.device import Compiler
from tinygrad.dtype import DType, dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import KernelInfo, UOp

from autotune.compiler.kernel import flags
from autotune.compiler.recipes.loops import KernelLoops, size, working_type
from autotune.compiler.recipes.vector import activations, bfloat16
from autotune.compiler.recipes.vector.code import INLINE
from autotune.model.kernel import Flags

RESULT = "result"
_RESULT_SLOT, _FIRST_HELD_SLOT, _FIRST_SUM_SLOT, _FIRST_VARIABLE_SLOT = (
    1000,
    1001,
    2000,
    3000,
)  # beyond any kernel's own


@dataclass(frozen=True)
class Function:
    source: str
    # What it takes: RESULT, `sum0` for the address of that sum's value, or the name of an axis, buffer or variable.
    parameters: tuple[str, ...]


def result(dtype: DType = dtypes.float32) -> UOp:
    """Where a function puts its value."""
    return UOp.param(_RESULT_SLOT, dtype, (1,)).index(0)


def name_of(loops: KernelLoops, node: UOp) -> str:
    """The C name of an axis, a sum, a buffer or a variable. No text of the kernel's is in it."""
    for prefix, nodes in (("i", loops.axes), ("sum", loops.sums), ("variable", loops.variables)):
        if node in nodes:
            return f"{prefix}{nodes.index(node)}"
    return f"data{node.arg.slot}"


def function(loops: KernelLoops, name: str, store: UOp, held: tuple[UOp, ...] = ()) -> Function:
    """One store, with the kernel's open axes as arguments, and its sums read from memory.

    So are the values that are `held`, each a float32 or an int64, from the addresses `held0` and so on.
    """
    return _function(loops, name, store, held, flags.current())


@functools.lru_cache(maxsize=512)
def _function(loops: KernelLoops, name: str, store: UOp, held: tuple[UOp, ...], _flags: Flags) -> Function:
    names = {_RESULT_SLOT: RESULT} | {each.arg.slot: name_of(loops, each) for each in loops.buffers}
    values = {}
    for slot, total in enumerate(loops.sums, _FIRST_SUM_SLOT):
        values[total] = UOp.param(slot, working_type(total), (1,)).index(0).cast(total.dtype)
        names[slot] = name_of(loops, total)
    for at, node in enumerate(held):
        slot, dtype = _FIRST_HELD_SLOT + at, dtypes.float32 if dtypes.is_float(node.dtype) else dtypes.int64
        values[node], names[slot] = UOp.param(slot, dtype, (1,)).index(0).cast(node.dtype), f"held{at}"
    # tinygrad tells arguments apart by their slots, so each variable is given one too.
    for slot, each in enumerate([*loops.variables, *loops.axes], _FIRST_VARIABLE_SLOT):
        names[slot] = name_of(loops, each)
        variable = UOp.variable(names[slot], 0, size(each) - 1, param=True) if each.op is Ops.RANGE else each
        if each.op is not Ops.RANGE or each in store.ranges:
            values[each] = variable.replace(arg=replace(variable.arg, slot=slot, name=names[slot]))
    store = activations.with_fewer_divisions(loops, store.substitute(values, walk=True))
    sink = store.sink(arg=KernelInfo(name), tag=1)  # the tag says: apply no opts
    program = do_to_program(sink, _for_functions(loops.renderer, activations.can_use_own_exp2(store)))
    taken = (node.arg for node in program.src[1].src if node.op is Ops.PARAM)
    return Function(program.src[2].arg.strip(), tuple(names.get(each.slot, f"data{each.slot}") for each in taken))


@functools.lru_cache(maxsize=8)
def _for_functions(renderer: Renderer, has_exp2: bool) -> Renderer:
    """It renders scalar code that clang can vectorise, and compiles nothing."""
    ours: Any = copy.copy(renderer)
    ours.kernel_typedef, ours.buffer_suffix = f"{INLINE} void", ""
    ours.supports_float4, ours.compiler = False, Compiler()
    bfloat16.write_constants_as_bits(ours)
    if has_exp2:
        ours.code_for_op = ours.code_for_op | {Ops.EXP2: lambda x, dtype: f"{activations.EXP2}({x})"}
    return ours
