"""Kernels to and from canonical msgpack: `[format, nodes]`, each node `[op, dtype, sources, arg]`, sources first.

A group is `[GROUP_FORMAT, fusion, members]`, each member `[kernel, slots]`. Its AST is made again from those.

The decoder builds only what is listed here. No op that carries source text is allowed, and a variable's name
must be an identifier, because tinygrad pastes it into C and into Python.
"""

from __future__ import annotations

import functools
import keyword
import re
import struct
from dataclasses import replace
from typing import Any

import msgpack
from tinygrad.dtype import AddrSpace, ConstFloat, DType, Invalid, InvalidType, dtypes
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import AxisType, KernelInfo, ParamArg, UOp

from autotune.compiler.kernel import groups
from autotune.errors import FormatError, one_line
from autotune.model.kernel import GROUP_FORMAT, Kernel

FORMAT = 1
MAX_BYTES, MAX_NODES, MAX_DEPTH, MAX_NESTING = 1 << 20, 20_000, 1_000, 4

_DTYPES = {dtype.name: dtype for dtype in (*dtypes.all, *dtypes.weaks, dtypes.void)}
_ANY = range(MAX_NODES)
_NONE = type(None)
# For each op: how many sources it takes, and the type of its arg.
_OPS: dict[Ops, tuple[range, type | tuple[type, ...]]] = {
    **dict.fromkeys(GroupOp.Unary, (range(1, 2), _NONE)),
    **dict.fromkeys(GroupOp.Binary, (range(2, 3), _NONE)),
    **dict.fromkeys(GroupOp.Ternary, (range(3, 4), _NONE)),
    **dict.fromkeys((Ops.CAST, Ops.BITCAST), (range(1, 2), DType)),
    **dict.fromkeys((Ops.INDEX, Ops.LOAD, Ops.END, Ops.AFTER), (_ANY[1:], _NONE)),
    **dict.fromkeys((Ops.STACK, Ops.GROUP, Ops.NOOP), (_ANY, _NONE)),
    **dict.fromkeys(GroupOp.Movement, (range(1, 4), (_NONE, tuple))),
    Ops.CONST: (range(1), (int, float, InvalidType)),
    Ops.PARAM: (range(2), ParamArg),
    Ops.RANGE: (_ANY[1:], tuple),
    Ops.REDUCE: (_ANY[1:], tuple),
    Ops.STORE: (range(2, 4), _NONE),
    Ops.SINK: (_ANY[1:], KernelInfo),
}
_ENUMS: dict[str, Any] = {"op": Ops, "axis": AxisType, "space": AddrSpace}


def is_tunable(ast: UOp) -> bool:
    """False for custom and hand-optimised kernels, and for tinygrad's own helpers: those are left alone."""
    if ast.op is not Ops.SINK or ast.tag is not None or not isinstance(ast.arg, KernelInfo):
        return False
    if groups.is_group(ast):
        return True
    return replace(ast.arg, beam=0) == KernelInfo() and any(
        node.op is Ops.PARAM and node.arg.device is not None for node in ast.toposort()
    )


def encode(ast: UOp) -> Kernel:
    """The kernel with its device name and `beam` blanked. Raises FormatError for one that `decode` would refuse."""
    if groups.is_group(ast):
        _check_bytes(data := msgpack.packb([GROUP_FORMAT, ast.arg.name, ast.arg.members]))
        return Kernel(data)
    order = {node: index for index, node in enumerate(ast.toposort())}
    _check_size([[order[source] for source in node.src] for node in order])
    nodes = []
    for node in order:
        if node.tag is not None or node.dtype.name not in _DTYPES:
            raise FormatError(f"its {node.op.name} node is tagged or has an unknown type")
        _check_node(node.op, node.dtype, len(node.src), node.arg)
        nodes.append([node.op.name, node.dtype.name, [order[source] for source in node.src], _pack_arg(node.arg)])
    data = msgpack.packb([FORMAT, nodes])
    _check_bytes(data)
    return Kernel(data)


def decode(kernel: Kernel, device: str) -> UOp:
    """The AST, placed on `device`. Raises FormatError, and nothing else, for bytes that are not a kernel."""
    _check_bytes(kernel.data)
    try:
        version, *fields = msgpack.unpackb(kernel.data)
        if version not in (FORMAT, GROUP_FORMAT):
            raise FormatError(f"it has format {version!r} and this autotune reads {FORMAT} and {GROUP_FORMAT!r}")
        ast = _decode_nodes(device, *fields) if version == FORMAT else _decode_group(device, *fields)
    except (ValueError, TypeError, LookupError, struct.error, msgpack.UnpackException) as error:
        raise FormatError(f"it is malformed ({type(error).__name__}: {one_line(error)})") from None
    if ast.op is not Ops.SINK or encode(ast) != kernel:
        raise FormatError("it is not one kernel in canonical form")
    return ast


@functools.lru_cache(maxsize=256)
def members_of(group: UOp) -> list[UOp]:
    """Their ASTs, in the order in which they run."""
    device = groups.buffers_of(group)[0].arg.device
    return [decode(Kernel(member.data), device) for member in group.arg.members]


def _decode_nodes(device: str, nodes: Any) -> UOp:
    _check_size([sources for _, _, sources, _ in nodes])
    built: list[UOp] = []
    for op_name, dtype_name, sources, packed in nodes:
        op, dtype, arg = Ops[op_name], _DTYPES[dtype_name], _unpack_arg(packed, device, MAX_NESTING)
        _check_node(op, dtype, len(sources), arg)
        built.append(UOp(op, dtype, tuple(built[index] for index in sources), arg))
    return built[-1]


def _decode_group(device: str, fusion: Any, packed: Any) -> UOp:
    members = [groups.Member(data, tuple(slots)) for data, slots in packed]
    if not (re.fullmatch(r"[a-z_]{1,32}", fusion) and 1 < len(members) <= groups.MOST_MEMBERS):
        raise FormatError("it is a group with a bad name or number of members")
    if any(msgpack.unpackb(data)[0] != FORMAT or {*map(type, slots)} != {int} for data, slots in members):
        raise FormatError("one of its members is malformed")
    asts = [decode(Kernel(member.data), device) for member in members]
    try:
        return groups.joined(fusion, members, asts)
    except (AssertionError, ArithmeticError, AttributeError, RuntimeError) as error:  # tinygrad's, at odd indices
        raise FormatError(f"its members do not join ({type(error).__name__}: {one_line(error)})") from None


def _check_bytes(data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise FormatError(f"it takes {len(data)} bytes, past the limit of {MAX_BYTES}")


def _check_size(sources_by_node: list[list[int]]) -> None:
    if len(sources_by_node) > MAX_NODES:
        raise FormatError(f"it has {len(sources_by_node)} nodes, past the limit of {MAX_NODES}")
    depths: list[int] = []
    for sources in sources_by_node:
        depths.append(1 + max((depths[index] for index in sources), default=0))
        if depths[-1] > MAX_DEPTH:
            raise FormatError(f"it is deeper than the limit of {MAX_DEPTH} nodes")


def _check_node(op: Ops, dtype: DType, sources: int, arg: Any) -> None:
    if op not in _OPS:
        raise FormatError(f"it holds a {op.name} node, which is not allowed")
    counts, arg_type = _OPS[op]
    fits = sources in counts and isinstance(arg, arg_type)
    if fits and op is Ops.CONST and arg is not Invalid:
        # tinygrad interns nodes by equality, and 1 == 1.0 == True: a mistyped constant would replace a real one.
        fits = isinstance(arg, float) == dtypes.is_float(dtype) and isinstance(arg, bool) == (dtype == dtypes.bool)
    elif fits and op is Ops.RANGE:
        fits = len(arg) > 1 and isinstance(arg[-1], AxisType) and all(type(part) is int for part in arg[:-1])
    elif fits and op is Ops.REDUCE:
        fits = len(arg) == 2 and isinstance(arg[0], Ops) and arg[0] in GroupOp.Reduce and type(arg[1]) is int
    elif fits and op is Ops.PARAM:
        fits = arg.dtype == dtype and _is_valid_param(arg)
    if not fits:
        raise FormatError(f"its {op.name} node is malformed")


def _is_valid_param(param: ParamArg) -> bool:
    name, bounds = param.name, param.vmin_vmax
    if name is not None and not (re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII) and not keyword.iskeyword(name)):
        return False
    if bounds is not None and not (len(bounds) == 2 and all(isinstance(bound, int | float) for bound in bounds)):
        return False
    return (
        type(param.slot) is int
        and type(param.volatile) is bool
        and isinstance(param.addrspace, AddrSpace | None)
        and all(value is None or type(value) is int for value in (param.multiple_of, param.axis))
    )


def _pack_arg(arg: Any) -> Any:
    for tag, enum in _ENUMS.items():
        if isinstance(arg, enum):
            return [tag, arg.name]
    if arg is None or isinstance(arg, bool):
        return arg
    if isinstance(arg, int):
        return arg if -(1 << 63) <= arg < 1 << 64 else ["wide", _wide_bytes(arg)]
    if isinstance(arg, float):
        return ["const" if isinstance(arg, ConstFloat) else "float", struct.pack("<d", arg)]
    if arg is Invalid:
        return ["invalid"]
    if isinstance(arg, DType):
        return ["dtype", arg.name]
    if isinstance(arg, tuple):
        return ["tuple", *map(_pack_arg, arg)]
    if isinstance(arg, KernelInfo):
        return ["kernel"]
    if isinstance(arg, ParamArg):
        fields = (arg.slot, arg.dtype, arg.vmin_vmax, arg.multiple_of, arg.addrspace, arg.axis, arg.volatile)
        return ["param", arg.name, arg.device is not None, *map(_pack_arg, fields)]
    raise FormatError(f"it holds a {type(arg).__name__}, which is not allowed")


def _wide_bytes(value: int) -> bytes:
    if value.bit_length() > 255:
        raise FormatError("it holds an integer of more than 255 bits")
    return value.to_bytes(32, "little", signed=True)


def _unpack_arg(packed: Any, device: str, nesting: int) -> Any:
    if nesting == 0:
        raise FormatError(f"an argument is nested deeper than the limit of {MAX_NESTING}")
    match packed:
        case None | int():
            return packed
        case ["wide", bytes(raw)] if len(raw) == 32:
            return int.from_bytes(raw, "little", signed=True)
        case ["const" | "float" as tag, bytes(raw)]:
            (value,) = struct.unpack("<d", raw)
            return ConstFloat(value) if tag == "const" else value
        case ["invalid"]:
            return Invalid
        case ["dtype", str(name)]:
            return _DTYPES[name]
        case ["op" | "axis" | "space" as tag, str(name)]:
            return _ENUMS[tag][name]
        case ["tuple", *parts]:
            return tuple(_unpack_arg(part, device, nesting - 1) for part in parts)
        case ["kernel"]:
            return KernelInfo()
        case ["param", None | str() as name, bool(placed), *parts]:
            slot, dtype, bounds, multiple, space, axis, volatile = (_unpack_arg(p, device, nesting - 1) for p in parts)
            return ParamArg(slot, dtype, bounds, multiple, name, space, axis, device if placed else None, volatile)
    raise FormatError("it holds an argument of an unknown kind")
