"""What a kernel's buffers are filled with.

Random values are small multiples of a power of two. A sum of their products is then exact in any order, so a right
kernel cannot land on the other side of a comparison that follows the sum.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from autotune.compiler.device.launch import Slot, dtype_name, float8_values
from autotune.compiler.kernel.packed_bytes import FloatField, PackedBuffer
from autotune.tune.measure.cases import Fill

# A buffer repeats one random block. Its length is prime, so no stride of a wrong index lands on equal values.
_BLOCK, _PERIODS_IN_A_BLOCK = 65521, 8191
_SCALE = 2**-9
_UNWRITTEN_BYTE = 0x7F  # no bool, and a NaN or a huge number in every other type
_WIDE_MAGNITUDES = (0.25, 0.5, 1, 1, 2, 3, 5, 12, 32)
HALF_ULPS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}  # what one rounding may cost, as a share of the number
_RAW_TYPES = {"bfloat16": "uint16", "bool": "uint8"}


def fill(slot: Slot, kind: Fill) -> np.ndarray:
    """A buffer's contents for this fill, as raw bits of its type."""
    return np.resize(block(slot, kind), slot.size)


def block(slot: Slot, kind: Fill, seed: int = 0, thresholds: Sequence[float] = (), period: int = 0) -> np.ndarray:
    """What the buffer repeats. It is shared, and must not be changed."""
    around = tuple(sorted(set(thresholds))) if kind >= Fill.WIDE else ()
    return _block(abs(slot.index), slot.dtype, kind, seed, around, min(slot.size, period or _BLOCK))


@functools.lru_cache(maxsize=8)
def packed_block(slot: Slot, layout: PackedBuffer, kind: Fill, seed: int, period: int) -> np.ndarray:
    """Packed integers use all of their bits, and bytes that become a float hold an ordinary one."""
    length = min(slot.size, (period or _PERIODS_IN_A_BLOCK) * math.lcm(*(field.period for field in layout.floats)))
    rng, kept_as = np.random.default_rng([abs(slot.index), kind, seed]), np.dtype(raw_type(slot.dtype))
    made = np.frombuffer(bytearray(rng.bytes(length * kept_as.itemsize)), np.uint8)
    for field in layout.floats:
        starts = np.arange(field.first, len(made), field.period)
        found = _float_bytes(rng, field, len(starts), kind, layout.has_codes)
        for at in range(found.shape[1]):
            places = made[field.first + at :: field.period]
            places[:] = found[: len(places), at]
    return made.view(kept_as)


def _float_bytes(rng: np.random.Generator, field: FloatField, count: int, kind: Fill, is_scale: bool) -> np.ndarray:
    """A row of bytes for each float. Every bit of the mantissa counts. Scales keep weights near 1, as a model's are."""
    kind = Fill.SIGNED if is_scale and kind in (Fill.WIDE, Fill.NOT_FINITE, Fill.ALL_BITS) else kind
    values = rng.choice(_floats(kind, ()), count) * rng.uniform(1, 2, count) * (_SCALE if is_scale else 1)
    return as_raw(values, dtype_name(field.dtype)).view(np.uint8).reshape(count, -1)


def block_of_indices(slot: Slot, bound: int, kind: Fill, seed: int) -> np.ndarray:
    """All over an axis of this length, with repeats and both of its ends. In the signed fill some lie outside it."""
    rng, length = np.random.default_rng([abs(slot.index), kind, seed]), min(slot.size, _BLOCK)
    indices = rng.integers(0, bound, length)
    special = [0, bound - 1, *indices[:4]]
    if kind is Fill.SIGNED:
        special += [-1, -bound, -bound - 1, bound, bound + 1, (1 << 32) + 1 if "64" in slot.dtype else 1 << 26]
    places = rng.permutation(np.arange(1, length - 1))[: length // 3]
    indices[places] = np.resize(special, len(places))
    return as_raw(indices, slot.dtype)


def block_of_bytes(slot: Slot, seed: int) -> np.ndarray:
    """Integers that span a whole byte, as a quantised layer's do."""
    rng = np.random.default_rng([abs(slot.index), seed])
    return rng.integers(-128, 128, min(slot.size, _BLOCK)).astype(slot.dtype)


@functools.lru_cache(maxsize=32)
def constant_block(dtype: str, value: float) -> np.ndarray:
    return as_raw(np.array([value]), dtype)


def unwritten_block(dtype: str) -> np.ndarray:
    """What to put in an output buffer before a run, so that an element which the kernel skips stands out."""
    return np.full(np.dtype(raw_type(dtype)).itemsize, _UNWRITTEN_BYTE, np.uint8).view(raw_type(dtype))


def unwritten_bits(itemsize: int) -> int:
    return int.from_bytes(bytes([_UNWRITTEN_BYTE]) * itemsize)


def empty(slot: Slot) -> np.ndarray:
    return np.empty(slot.size, raw_type(slot.dtype))


def as_raw(values: np.ndarray, dtype: str) -> np.ndarray:
    """The nearest values of a tinygrad type, in its bits."""
    if dtype == "bool":
        return (values > 0).astype(np.uint8)
    if "int" in dtype:
        limits = np.iinfo(dtype)
        return np.nan_to_num(values).round().clip(max(limits.min, -(2**62)), min(limits.max, 2**62)).astype(dtype)
    with np.errstate(over="ignore"):
        if dtype == "bfloat16":
            return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        if dtype.startswith("float8"):
            table = np.array(float8_values(dtype))
            order = np.argsort(table)[: np.count_nonzero(table < np.inf)]
            return order[np.searchsorted(table[order], values).clip(max=len(order) - 1)].astype(np.uint8)
        return values.astype(dtype)


def as_numbers(raw: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    if dtype.startswith("float8"):
        return np.array(float8_values(dtype), np.float32)[raw]
    return raw.astype(np.float32) if dtype == "float16" else raw


def from_bytes(data: memoryview, dtype: str) -> np.ndarray:
    return as_numbers(np.frombuffer(data, raw_type(dtype)), dtype)


def raw_type(dtype: str) -> str:
    return "uint8" if dtype.startswith("float8") else _RAW_TYPES.get(dtype, dtype)


@functools.lru_cache(maxsize=128)
def _block(index: int, dtype: str, kind: Fill, seed: int, thresholds: tuple[float, ...], size: int) -> np.ndarray:
    rng = np.random.default_rng([index, kind, seed])
    if dtype == "bool":
        return as_raw(rng.integers(0, 2, size), dtype)
    if kind is Fill.ALL_BITS and "float" in dtype:
        return as_raw(rng.standard_normal(size), dtype)
    values = _integers(kind, dtype, thresholds, rng) if "int" in dtype else _floats(kind, thresholds)
    return rng.choice(as_raw(np.array(values, np.float64), dtype), size)


def _floats(kind: Fill, thresholds: Sequence[float]) -> list[float]:
    if kind is Fill.NAN:
        return [np.nan]
    if kind is Fill.SIGNED:
        return [step / 32 for step in range(-10, 11) if step]
    if kind < Fill.WIDE:
        return [step / (16 if kind is Fill.POSITIVE else -16) for step in range(2, 17)]
    values = [0, 0, *(sign * size for size in _WIDE_MAGNITUDES for sign in (1, -1))]
    values += [factor * threshold for threshold in thresholds for factor in (0.5, 1, 1, 1.25, 2, 2)]
    return values + [np.inf, -np.inf, np.nan] * (4 if kind is Fill.NOT_FINITE else 0)


def _integers(kind: Fill, dtype: str, thresholds: Sequence[float], rng: np.random.Generator) -> list[float]:
    if kind is Fill.POSITIVE:
        return list(range(1, 8))  # never zero, so this fill also serves a divisor
    if kind < Fill.WIDE:
        return [-2, -1, 1, 2, 3] if kind is Fill.SIGNED else list(range(-7, 0))
    # A threshold may be a table's length, so values below it reach all over the table.
    values = [value for each in thresholds for value in (each - 1, each, each, each + 1, *(each * rng.random(8)))]
    large = min(np.iinfo(dtype).max, 1 << 26) * rng.uniform(-1, 1, 6)
    return [0, 0, 0, 1, -1, 2, -3, 7, *values, *large]
