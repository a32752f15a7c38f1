"""Choose inputs on which a kernel's comparisons hang on the last bit. On random inputs, no two floats are equal."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.kernel import compared, value_arrays
from autotune.compiler.kernel.value_arrays import Evaluator, Position

_SECANT_STEPS = 8


def make_equal(comparison: UOp, buffers: Mapping[int, np.ndarray], variables: Mapping[str, int], seed: int) -> int:
    """Change the numbers that one side loads, so that it comes out as the other side does. Returns how many.

    The kernel itself rounds in its own way, so it finds only some of them equal. The rest miss by a bit or two.
    """
    if (chosen := _free_load(comparison)) is None:
        return 0
    (load, side, other), evaluator = chosen, Evaluator(value_arrays.reading(buffers), variables)
    position = evaluator.positions(comparison, np.random.default_rng(seed))
    addresses, firsts = np.unique(evaluator.at(load.src[1], position), return_index=True)
    numbers = buffers[compared.slot(load)]
    is_read = (addresses >= 0) & (addresses < len(numbers))
    position = {axis: each[firsts[is_read]] for axis, each in position.items()}
    if not is_read.any():
        return 0
    solved = _solve(evaluator, load, side, evaluator.at(other, position), position)
    is_usable = np.abs(solved) < 1e4  # no NaN, and nothing that a later sum could overflow on
    numbers[addresses[is_read][is_usable]] = solved[is_usable]
    return int(is_usable.sum())


def has_nan_terms(maxima: list[UOp], buffers: Mapping[int, np.ndarray], variables: Mapping[str, int]) -> bool:
    """Whether a sample of their terms has a NaN. Such a maximum depends on the order of its terms."""
    evaluator, terms = Evaluator(value_arrays.reading(buffers), variables), (each.src[0] for each in maxima)
    return any(
        np.isnan(evaluator.at(term, evaluator.positions(term, np.random.default_rng(0)))).any()
        for term in filter(value_arrays.can_evaluate, terms)
    )


def _free_load(comparison: UOp) -> tuple[UOp, UOp, UOp] | None:
    """A load that only one side depends on, that side, and the other. The simpler side is tried first."""
    if not value_arrays.can_evaluate(comparison):
        return None
    simpler, other = sorted(comparison.src, key=lambda side: len(side.toposort(lambda n: n.op is not Ops.INDEX)))
    for side, fixed in ((simpler, other), (other, simpler)):
        taken = set(map(compared.slot, compared.loads(fixed)))
        taken |= set(map(compared.slot, compared.loads(*(n for n in side.toposort() if n.op is Ops.REDUCE))))
        free = [
            each for each in compared.loads(side) if dtypes.is_float(each.dtype) and compared.slot(each) not in taken
        ]
        if free:
            return max(free, key=lambda each: each.buf_uop.max_numel()), side, fixed
    return None


def _solve(evaluator: Evaluator, load: UOp, side: UOp, wanted: np.ndarray, position: Position) -> np.ndarray:
    """What the load must give for the side to be as wanted, by the secant method."""
    wanted = wanted.astype(np.float64)
    if side is load:
        return wanted

    def miss(numbers: np.ndarray) -> np.ndarray:
        return evaluator.at(side, position, {load: numbers}) - wanted

    with np.errstate(all="ignore"):
        before, now = np.abs(wanted) + 1, wanted
        missed = miss(before)
        for _ in range(_SECANT_STEPS):
            misses = miss(now)
            step = np.nan_to_num(misses * (now - before) / (misses - missed), posinf=0, neginf=0)
            before, missed, now = now, misses, now - step
    return now
