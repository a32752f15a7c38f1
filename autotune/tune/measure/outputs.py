"""When two outputs count as the same."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

_CHUNK = _SAMPLE = 1 << 16
_TOLERANCES = {"bfloat16": 4e-2, "float32": 1e-4, "float64": 1e-4}
_FLOAT8_TOLERANCE = 0.13
_FLOAT16_TOLERANCES = {"read": 1e-4, "rounded": 1.5e-3, "computed": 1e-2}  # one rounding may be 1e-3 off


def tolerance(float_types: Iterable[str], use_of_halves: str = "computed") -> float:
    """The coarsest float type anywhere in a kernel sets its tolerance: opts may reorder sums in it."""
    tolerances = _TOLERANCES | {"float16": _FLOAT16_TOLERANCES[use_of_halves]}
    return max((tolerances.get(name, _FLOAT8_TOLERANCE) for name in float_types), default=0.0)


def error(output: np.ndarray, reference: np.ndarray) -> float:
    """The least t for which |output - reference| <= t * (|reference| + RMS(reference)) everywhere.

    Integers must be equal, and infinities and NaNs must stand in the same places; otherwise it is infinite.
    """
    if np.array_equal(output.view(np.uint8), reference.view(np.uint8)):
        return 0.0
    return max(float(chunk.max()) for chunk in _errors(output, reference))


def count_off(output: np.ndarray, reference: np.ndarray, limit: float) -> int:
    """How many elements have an error above `limit`."""
    return sum(int(np.count_nonzero(chunk > limit)) for chunk in _errors(output, reference))


def _errors(output: np.ndarray, reference: np.ndarray) -> Iterator[np.ndarray]:
    if reference.dtype.kind != "f":
        yield np.where(output == reference, np.float32(0), np.float32(np.inf))
        return
    # Masks such as -1e38 would swamp the mean and excuse any error elsewhere, so they are left out of it.
    sample = np.abs(reference[:: max(1, reference.size // _SAMPLE) | 1].astype(np.float64))
    sample = sample[sample < 1e30]
    scale = max(float(np.sqrt(np.mean(sample**2))) if sample.size else 0.0, 1e-30)
    for start in range(0, reference.size, _CHUNK):
        ours, theirs = output[start : start + _CHUNK], reference[start : start + _CHUNK]
        with np.errstate(all="ignore"):
            errors = np.abs(ours - theirs) / (np.abs(theirs) + scale)
        if not np.isfinite(errors.max()):
            errors[(ours == theirs) | (np.isnan(ours) & np.isnan(theirs))] = 0
            errors[np.isnan(errors)] = np.inf
        yield errors
