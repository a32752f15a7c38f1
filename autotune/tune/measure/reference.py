"""Compare what a program wrote with what its kernel's AST gives, at a sample of the outputs."""

from __future__ import annotations

import functools
import math
import zlib
from typing import NamedTuple

import numpy as np

from autotune.compiler.kernel.formula import Formula
from autotune.compiler.kernel.operands import ReducedLoad
from autotune.compiler.kernel.value_arrays import Read
from autotune.tune.measure import extremes, inputs, samples
from autotune.tune.measure.cases import Case, Fill, Size
from autotune.tune.measure.contents import bits
from autotune.tune.measure.loaded import LoadedKernel

_FEWEST_SAMPLES, _FEW_SAMPLES, _MOST_SAMPLES = 2, 12, 8192
_OVERRUN = 4  # times its operations, that a case may take to get those few
_PERIODIC_FACTOR, _PROBE_SHARE = 3, 4  # more samples on repeating inputs, and fewer for choosing cases
_TOLERANCE, _TF32_TOLERANCE = 1e-5, 1e-2  # beyond the bound on an output's error
_HUGE = 1e30  # as a mask is
_ENOUGH_WITNESSES = 6


class Difference(NamedTuple):
    reason: str
    detail: str
    outputs: tuple[np.ndarray, np.ndarray] | None = None  # the addresses and numbers of those that are off


class Reference:
    """For a kernel whose `operands.store` is known."""

    def __init__(self, kernel: LoadedKernel, operations: int) -> None:
        """Each case gets as many samples as numpy can work out in about this many operations."""
        self._kernel, self._operations = kernel, operations
        [self._slot] = (slot for slot in kernel.buffers.slots if slot.written)
        self._formulas: dict[Size, Formula] = {}
        self._seen: set[str] = set()

    def formula(self, size: Size = "usual") -> Formula:
        if size not in self._formulas:
            buffers = self._kernel.buffers
            assert buffers.operands.store is not None
            self._formulas[size] = Formula(buffers.operands.store, self._kernel.values(size), buffers.keeps_subnormals)
        return self._formulas[size]

    def sample_count(self, size: Size = "usual") -> int:
        operations = self.formula(size).operations
        least = min(max(_OVERRUN * self._operations // operations, _FEWEST_SAMPLES), _FEW_SAMPLES)
        return min(max(self._operations // operations, least), _MOST_SAMPLES)

    @property
    def is_slow(self) -> bool:
        """Whether even the fewest samples take more operations than a case should."""
        return min(self.formula().count, _FEWEST_SAMPLES) * self.formula().operations > _OVERRUN * self._operations

    @property
    def has_varied(self) -> bool:
        """Whether the right outputs so far were not all one value. If they were, no comparison has meant much."""
        return len(self._seen) > 1

    def difference(self, case: Case) -> Difference | None:
        """The buffers must hold what a run on this case left. The output's buffer is left in any state."""
        formula, raw = self.formula(case.size), self._kernel.raw(self._slot)
        difference = self._in_values(case, raw[formula.places]) if formula.count else None
        return (
            difference if self._is_rest_intact(case, raw) else Difference("it writes outside its output", f"on {case}")
        )

    def probe(self, case: Case) -> list[np.ndarray]:
        """The right values of a few outputs, which are the same ones for every case."""
        return [np.ascontiguousarray(self.formula().values(self._reader(case), self._probes))]

    def shows_a_dropped_term(self, load: ReducedLoad, case: Case) -> bool:
        """Whether this case would refuse a program that leaves any one term out of the load's reduction."""
        wrong = self.formula().values_less_a_term(self._reader(case), self._probes, load.reduction)
        return len(self._off(case, self._probes, wrong)) >= min(_ENOUGH_WITNESSES, math.ceil(len(self._probes) / 2))

    @functools.cached_property
    def _probes(self) -> np.ndarray:
        count = max(min(_FEW_SAMPLES, self.sample_count()), self.sample_count() // _PROBE_SHARE)
        return samples.by_place(self.formula().shape, count, np.random.default_rng(0))

    def _in_values(self, case: Case, found: np.ndarray) -> Difference | None:
        formula, outputs = self.formula(case.size), self._sample(case, found)
        ours = inputs.as_numbers(found[outputs], self._slot.dtype)
        if not len(off := self._off(case, outputs, ours)):
            return None
        places, wrong = formula.places, outputs[off]
        addresses = wrong + places.start if isinstance(places, slice) else places[wrong]
        right = formula.values(self._reader(case), wrong[:1])[0]
        detail = f"element {addresses[0]} is {ours[off[0]]:.7g}, not {right:.7g}"
        if bits(found)[wrong[0]] == inputs.unwritten_bits(found.itemsize):
            return Difference("it leaves an output unwritten", f"element {addresses[0]}, on {case}")
        return Difference(f"its output differs on {case.inputs}", detail + case.at_size, (addresses, ours[off]))

    def _sample(self, case: Case, found: np.ndarray) -> np.ndarray:
        shape, count = self.formula(case.size).shape, self.sample_count(case.size)
        if len(found) <= count:
            return np.arange(len(found))
        rng, few = np.random.default_rng(zlib.crc32(repr(case).encode())), -(-count // 4)
        chosen = [
            samples.unwritten(found, few, rng),
            self.formula(case.size).scattered_to(self._reader(case), few, rng),
        ]
        if case.period:
            chosen.append(samples.unrepeated(found, shape, case.period, _PERIODIC_FACTOR * count))
        else:
            chosen.append(samples.outliers(found))
        if case.fill in (Fill.INFINITE, Fill.HUGE):
            chosen.append(samples.not_finite(found, self._slot.dtype, few, rng))
        return np.unique(np.concatenate([*chosen, samples.by_place(shape, few if case.period else count, rng)]))

    def _off(self, case: Case, outputs: np.ndarray, ours: np.ndarray) -> np.ndarray:
        """Which of these outputs are wrong. Most are so close that they need no bound on their error."""
        formula, read = self.formula(case.size), self._reader(case)
        if case.fill is Fill.ALL_BITS:
            return np.flatnonzero(~_is_close(ours, formula.rounded_values(read, outputs), 0))
        if case.fill is Fill.NAN:
            right = formula.values(read, outputs, self._kernel.buffers.default_keeps_nans())
            return np.flatnonzero(np.isnan(right) & ~np.isnan(ours))
        right = formula.values(read, outputs)
        self._seen.update(map(str, np.unique(right)[[0, -1]]))
        slack = self._slack(case, right)
        if not len(far := np.flatnonzero(~_is_close(ours, right, slack))):
            return far
        right, error = formula.bounded_values(read, outputs[far])
        return far[~_is_close(ours[far], right, slack[far] + error)]

    def _slack(self, case: Case, right: np.ndarray) -> np.ndarray:
        """For what a recipe may do beyond reordering, and for the last rounding."""
        if right.dtype.kind != "f":
            return np.zeros(len(right))
        sizes = np.where(np.isfinite(right), np.abs(right), 0)
        ordinary = np.sort(sizes[(sizes > 0) & (sizes < _HUGE)])
        typical = min(1.0, ordinary[len(ordinary) // 2]) if len(ordinary) else 0.0
        tolerance = extremes.TOLERANCE if case.fill is Fill.TINY else _TOLERANCE
        if dict(self._kernel.buffers.instance.flags).get("ALLOW_TF32"):
            tolerance, typical = _TF32_TOLERANCE, float(np.sqrt(np.mean(ordinary**2))) if len(ordinary) else 0.0
        return tolerance * (sizes + typical) + sizes * inputs.HALF_ULPS.get(self._slot.dtype, 0)

    def _is_rest_intact(self, case: Case, raw: np.ndarray) -> bool:
        places, before = self.formula(case.size).places, self._kernel.source(self._slot, case)
        if not isinstance(places, slice) or 2 * (places.stop - places.start) < len(raw):
            raw[places] = (whole := before.whole())[places]
            return np.array_equal(bits(raw), bits(whole))
        rest = np.r_[: places.start, places.stop : len(raw)]
        return bool(_is_close(inputs.as_numbers(raw[rest], self._slot.dtype), before.numbers(rest), 0).all())

    def _reader(self, case: Case) -> Read:
        slots = {slot.index: slot for slot in self._kernel.buffers.slots}
        source = functools.cache(lambda index: self._kernel.source(slots[index], case))
        return lambda index, addresses: source(index).numbers(addresses)


def _is_close(ours: np.ndarray, right: np.ndarray, limit: np.ndarray | float) -> np.ndarray:
    with np.errstate(all="ignore"):
        is_near = (np.abs(ours.astype(np.float64) - right) <= limit) & (np.asarray(limit) > 0)
        return (ours == right) | is_near | np.isinf(limit) | ((ours != ours) & (right != right))
