"""What a kernel's buffers are filled with, and when two outputs count as the same."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from autotune.compiler.launch import Slot, float8_values

# A buffer repeats one random block. Its length is prime, so no stride of a wrong index lands on equal values.
_BLOCK = 65521
_CHUNK = 1 << 16
_TOLERANCES = {"float16": 1e-2, "bfloat16": 4e-2, "float32": 1e-4, "float64": 1e-4}
_FLOAT8_TOLERANCE = 0.13


def fill(slot: Slot, pattern: int) -> np.ndarray:
    """Two fills, since many kernels are blind to any one: a ReLU to negatives, a square root to signs.

    Fill 0 is positive, so logs and roots stay finite. Fill 1 is signed and small, so long sums do not saturate.
    Integers are small, to stay inside what they index, and not zero, which as a divisor would kill the process.
    """
    return np.resize(_block(slot.index, slot.dtype, pattern), slot.size)


@functools.lru_cache(maxsize=128)
def _block(seed: int, dtype: str, pattern: int) -> np.ndarray:
    rng = np.random.default_rng([abs(seed), pattern])
    if dtype == "bool":
        return rng.random(_BLOCK) < 0.5
    if "int" in dtype:
        return rng.integers(1, 3 if pattern else 8, _BLOCK).astype(dtype)
    values = rng.uniform(-0.3, 0.3, _BLOCK) if pattern else rng.uniform(0.1, 1, _BLOCK)
    if dtype == "bfloat16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    if dtype.startswith("float8"):
        table = np.nan_to_num(np.array(float8_values(dtype)), nan=np.inf)
        order = np.argsort(table)
        return order[np.searchsorted(table[order], values)].astype(np.uint8)
    return values.astype(dtype)


def empty(slot: Slot) -> np.ndarray:
    return np.empty(slot.size, _block(slot.index, slot.dtype, 0).dtype)


def from_bytes(data: memoryview, dtype: str) -> np.ndarray:
    return as_numbers(np.frombuffer(data, _block(0, dtype, 0).dtype), dtype)


def as_numbers(raw: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    if dtype.startswith("float8"):
        return np.array(float8_values(dtype), np.float32)[raw]
    return raw.astype(np.float32) if dtype == "float16" else raw


def tolerance(float_types: Iterable[str]) -> float:
    """The coarsest float type anywhere in a kernel sets its tolerance: opts may reorder sums in it."""
    return max((_TOLERANCES.get(name, _FLOAT8_TOLERANCE) for name in float_types), default=0.0)


def error(output: np.ndarray, reference: np.ndarray) -> float:
    """The least t for which |output - reference| <= t * (|reference| + RMS(reference)) everywhere.

    Integers must be equal, and infinities and NaNs must stand in the same places; otherwise it is infinite.
    """
    if np.array_equal(output, reference):
        return 0.0
    if reference.dtype.kind != "f":
        return float("inf")
    chunks = [slice(start, start + _CHUNK) for start in range(0, reference.size, _CHUNK)]
    # Masks such as -1e38 would swamp the mean and excuse any error elsewhere, so they are left out of it.
    sample = np.abs(reference[:: max(1, reference.size // _BLOCK) | 1].astype(np.float64))
    sample = sample[sample < 1e30]
    scale = max(float(np.sqrt(np.mean(sample**2))) if sample.size else 0.0, 1e-30)
    worst = 0.0
    with np.errstate(all="ignore"):
        for chunk in chunks:
            ours, theirs = output[chunk], reference[chunk]
            errors = np.abs(ours - theirs) / (np.abs(theirs) + scale)
            if not np.isfinite(largest := errors.max()):
                errors[(ours == theirs) | (np.isnan(ours) & np.isnan(theirs))] = 0
                largest = np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max()
            worst = max(worst, float(largest))
    return worst
