"""Which outputs are worked out from the AST: some by their place, and those that stand out in what a program wrote."""

from __future__ import annotations

import math

import numpy as np

from autotune.tune.measure import inputs
from autotune.tune.measure.contents import bits

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}
_TILE_SIDES = 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256
_PERIODS = 5, 7, 11, 13


def by_place(shape: tuple[int, ...], count: int, rng: np.random.Generator) -> np.ndarray:
    """All of them, if there are no more than `count`. The first and the last are always there."""
    if math.prod(shape) <= count:
        return np.arange(math.prod(shape))
    found = np.ravel_multi_index([_along(size, count, rng) for size in shape], shape)
    found[:2] = (0, math.prod(shape) - 1)[:count]
    return found


def _along(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """At an edge, near the start, in the remainder, at the border of a tile, at that of a task, or anywhere."""
    anywhere, side = rng.integers(0, size, count), rng.integers(0, 2, count)
    near = (2 ** rng.uniform(0, 5, count)).astype(int)
    tile = rng.choice(_TILE_SIDES, count)
    task = -(-size // 2 ** rng.integers(1, 5, count))
    kinds = side * (size - 1), near, size - near, anywhere // tile * tile - side, anywhere // task * task - side
    return np.choose(rng.permutation(count) % 7, (*kinds, anywhere, anywhere)) % size


def outliers(found: np.ndarray) -> np.ndarray:
    """The greatest of each sign, and the least. A NaN is greater than any number."""
    unsigned = bits(found)
    return np.array([unsigned.view(f"i{found.itemsize}").argmax(), unsigned.argmax(), unsigned.argmin()])


def unwritten(found: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return _some(np.flatnonzero(bits(found) == inputs.unwritten_bits(found.itemsize)), count, rng)


def not_finite(found: np.ndarray, dtype: str, count: int, rng: np.random.Generator) -> np.ndarray:
    if (infinity := _INFINITY_BITS.get(dtype)) is None:
        return np.empty(0, int)
    return _some(np.flatnonzero(bits(found) & infinity == infinity), count, rng)


def period_for(shape: tuple[int, ...]) -> int:
    """One that divides no axis, so that neighbouring rows differ."""
    return next((each for each in _PERIODS if all(size % each for size in shape)), _PERIODS[0])


def unrepeated(found: np.ndarray, shape: tuple[int, ...], period: int, count: int) -> np.ndarray:
    """On inputs that repeat with this period: the outputs that equal none of those one period before them.

    Only a few do, in the first corner and along a mask. Every other output is a copy of one of these, so a lone wrong
    one among millions is here. Of too many, it keeps those farthest from an edge, and those with the rarest values.
    """
    flat, longest = bits(found), int(np.argmax(shape))
    is_new = np.ones(shape, bool)
    along, values = np.moveaxis(is_new, longest, 0), np.moveaxis(flat.reshape(shape), longest, 0)
    np.not_equal(values[period:], values[:-period], out=along[period:])
    new = np.flatnonzero(is_new)
    for axis, size in enumerate(shape):
        if axis != longest and size > period:
            stride = math.prod(shape[axis + 1 :])
            new = new[(new // stride % size < period) | (flat[new] != flat[new - period * stride])]
    if len(new) <= count:
        return new
    depth = np.max([np.minimum(at, size - 1 - at) for at, size in zip(np.unravel_index(new, shape), shape)], axis=0)
    _, firsts, repeats = np.unique(flat[new], return_index=True, return_counts=True)
    deepest = np.argpartition(-depth, count // 4)[: count // 4]
    return new[np.concatenate([deepest, firsts[np.argsort(repeats, kind="stable")]])[:count]]


def _some(outputs: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return outputs if len(outputs) <= count else outputs[rng.integers(0, len(outputs), count)]
