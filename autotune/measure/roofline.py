"""How near a kernel's time is to the least that its device's peaks allow. Reports and the search both ask here."""

from __future__ import annotations

from typing import NamedTuple

from autotune.types import Peaks, Work

ARITHMETIC, MEMORY, CACHE = "arithmetic", "memory", "cache"
_AT_LIMIT = 0.95
_BEATEN = 1.1  # a limit that a kernel beats by this much does not hold for it, as float32's does not for int8 sums


class Limit(NamedTuple):
    share: float  # the least time that it allows, over the kernel's time
    name: str


def binding(work: Work, seconds: float, peaks: Peaks) -> Limit | None:
    """The nearest of the limits that hold for a kernel that takes this long."""
    return max((each for each in _limits(work, seconds, peaks) if 0 < each.share <= _BEATEN), default=None)


def is_at_limit(work: Work, seconds: float, peaks: Peaks) -> bool:
    """Whether no candidate could be much faster. In any doubt, it says no.

    A cache's limit never counts, since a kernel may find its data in a faster one than was measured.
    """
    is_sure = {ARITHMETIC: work.exact_flops, MEMORY: work.exact_bytes}
    limit = binding(work, seconds, peaks)
    return limit is not None and is_sure.get(limit.name, False) and limit.share >= _AT_LIMIT


def _limits(work: Work, seconds: float, peaks: Peaks) -> list[Limit]:
    from_memory = max(work.cold_bytes, work.bytes - max((size for size, _ in peaks.caches), default=0))
    asked = [(ARITHMETIC, work.flops, peaks.flops), (MEMORY, from_memory, peaks.memory)]
    if peaks.caches:
        rate = next((rate for size, rate in peaks.caches if work.bytes <= size), peaks.caches[-1][1])
        asked.append((CACHE, work.bytes - from_memory, rate))
    return [Limit(amount / rate / seconds, name) for name, amount, rate in asked if rate > 0 and seconds > 0]
