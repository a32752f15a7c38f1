"""How near a kernel's time is to the least that its device's peaks allow. Reports and the search both ask here."""

from __future__ import annotations

from typing import NamedTuple

from autotune.model.kernel import Work
from autotune.model.target import Peaks

ARITHMETIC, MEMORY, CACHE = "arithmetic", "memory", "cache"
_AT_LIMIT, _PEAK_IS_TOO_LOW = 0.95, 1.03
_BEYOND_FLOAT32 = 1.1  # as int8 sums and tensor cores may be, whose own peaks are not known


class Limit(NamedTuple):
    share: float  # the least time that it allows, over the kernel's time
    name: str


def binding(work: Work, seconds: float, peaks: Peaks) -> Limit | None:
    """The nearest of the limits that hold for a kernel that takes this long."""
    limits = _limits(work, seconds, peaks)
    held = (each for each in limits if each.share and (each.name != ARITHMETIC or each.share <= _BEYOND_FLOAT32))
    return max(held, default=None)


def is_at_limit(work: Work, seconds: float, peaks: Peaks, was_searched: bool) -> bool:
    """Whether no candidate could be much faster. In any doubt, it says no.

    A cache's limit never counts, since a kernel may find its data in a faster one than was measured. Memory's
    rate depends a little on the order of the reads, so it counts only once the kernel has had a real search.
    """
    is_sure = {ARITHMETIC: work.exact_flops, MEMORY: work.exact_bytes and was_searched}
    limit = binding(work, seconds, peaks)
    return limit is not None and is_sure.get(limit.name, False) and _AT_LIMIT <= limit.share <= _PEAK_IS_TOO_LOW


def _limits(work: Work, seconds: float, peaks: Peaks) -> list[Limit]:
    from_memory = max(work.cold_bytes, work.bytes - max((size for size, _ in peaks.caches), default=0))
    asked = [(ARITHMETIC, work.flops, peaks.flops), (MEMORY, from_memory, peaks.memory)]
    if peaks.caches:
        rate = next((rate for size, rate in peaks.caches if work.bytes <= size), peaks.caches[-1][1])
        asked.append((CACHE, work.bytes - from_memory, rate))
    return [Limit(amount / rate / seconds, name) for name, amount, rate in asked if rate > 0 and seconds > 0]
