"""How a kernel reads buffers of packed numbers, such as a quantised model's weights."""

from __future__ import annotations

import math
from typing import NamedTuple

from tinygrad.dtype import DType, dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

_TAKE_BITS_APART = Ops.AND, Ops.SHR, Ops.CDIV, Ops.BITCAST


class FloatField(NamedTuple):
    """Bytes that a kernel reads as a float. They come again every `period` bytes."""

    first: int
    period: int
    dtype: DType


class PackedBuffer(NamedTuple):
    floats: tuple[FloatField, ...]
    has_codes: bool  # whether it holds packed integers too. Its floats are then their scales


def first_of_joined(node: UOp) -> UOp | None:
    """tinygrad reads a wide number from a byte buffer by shifting and adding bytes. Returns the first one's load."""
    if node.op is not Ops.ADD or node.dtype not in dtypes.uints:
        return None
    loads = {}
    for part in (parts := list(node.split_uop(Ops.ADD))):
        is_shifted = part.op is Ops.SHL and part.src[1].op is Ops.CONST
        widened, shift = (part.src[0], part.src[1].arg) if is_shifted else (part, 0)
        if widened.op is not Ops.CAST or not _is_load(load := widened.src[0]) or load.dtype != dtypes.uint8:
            return None
        loads[shift] = load
    if sorted(loads) != list(range(0, node.dtype.bitsize, 8)) or len(parts) != len(loads):
        return None
    starts = {
        (load.src[0], load.src[1].get_valid(), frozenset(terms), constant - shift // 8)
        for shift, load in loads.items()
        for terms, constant in [address_terms(load)]
    }
    return loads[0] if len(starts) == 1 else None


def is_round_trip(node: UOp) -> bool:
    """From float32 to float16 and back. tinygrad's code leaves that rounding out, and so does ours."""
    is_casts = node.op is Ops.CAST and node.src[0].op is Ops.CAST
    return is_casts and node.src[0].dtype == dtypes.float16 and node.dtype == node.src[0].src[0].dtype == dtypes.float32


def address_terms(load: UOp) -> tuple[list[UOp], int]:
    """What is added up to give a load's address: the terms that vary, and a constant."""
    terms = list(load.src[1].get_idx().split_uop(Ops.ADD))
    return [each for each in terms if each.op is not Ops.CONST], sum(each.arg for each in terms if each.op is Ops.CONST)


def packed_buffers(ast: UOp) -> dict[int, PackedBuffer]:
    """By slot: the buffers of integers whose bits the kernel takes apart, or reads as floats."""
    fields: dict[int, set[FloatField]] = {}
    with_codes = set()
    for node in ast.toposort():
        if (load := _first_of_a_float(node)) is not None:
            terms, constant = address_terms(load)
            period = math.gcd(*(each.const_factor() for each in terms)) or load.src[0].max_numel()
            field = FloatField(constant % period * load.dtype.itemsize, period * load.dtype.itemsize, node.dtype)
            fields.setdefault(load.src[0].arg.slot, set()).add(field)
        elif node.op in _TAKE_BITS_APART:
            source = node.src[0]
            while source.op is Ops.CAST:
                source = source.src[0]
            is_division = node.op is Ops.CDIV and source.dtype.itemsize > 1
            if _is_load(source) and dtypes.is_int(source.dtype) and not is_division:
                with_codes.add(source.src[0].arg.slot)
    return {
        slot: PackedBuffer(tuple(sorted(fields.get(slot, ()), key=str)), slot in with_codes)
        for slot in {*fields, *with_codes}
    }


def _first_of_a_float(node: UOp) -> UOp | None:
    """The load of the first of the integers whose bits this node reads as a float."""
    if node.op is not Ops.BITCAST or not dtypes.is_float(node.dtype):
        return None
    return node.src[0] if _is_load(node.src[0]) and dtypes.is_int(node.src[0].dtype) else first_of_joined(node.src[0])


def _is_load(node: UOp) -> bool:
    return node.op is Ops.INDEX and len(node.src) == 2 and node.src[0].op is Ops.PARAM
