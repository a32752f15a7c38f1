"""How near a kernel's time is to the least that its device's peaks allow. Reports and the search both ask here."""

from __future__ import annotations

from typing import NamedTuple

from autotune.types import Peaks, Rates, Record, Work

ARITHMETIC, MEMORY, CACHE = "arithmetic", "memory", "cache"
_AT_LIMIT = 0.95
_LIMIT_IS_WRONG = 1.1  # a kernel that beats its limit by this much shows that the limit does not hold for it


class Limit(NamedTuple):
    seconds: float  # the least that the kernel can take
    name: str  # what binds


def limit(work: Work, peaks: Peaks, threads: int) -> Limit:
    """For a kernel that may use this many cores."""
    on_one, on_all = _limit(work, peaks.one_core), _limit(work, peaks.all_cores)
    if threads >= peaks.cores:
        return on_all
    return max(on_one._replace(seconds=on_one.seconds / max(threads, 1)), on_all)


def is_at_limit(record: Record, peaks: Peaks) -> bool:
    """Whether no candidate could be much faster, even on all the cores. In any doubt, it says no.

    A cache's limit never counts, since a kernel may find its data in a faster one than was measured.
    """
    if (work := record.work) is None or record.tuned_s <= 0:
        return False
    seconds, name = limit(work, peaks, peaks.cores)
    holds = {ARITHMETIC: work.exact_flops, MEMORY: work.exact_bytes}.get(name, False)
    return holds and _AT_LIMIT <= seconds / record.tuned_s <= _LIMIT_IS_WRONG


def _limit(work: Work, rates: Rates) -> Limit:
    from_memory = max(work.cold_bytes, work.bytes - max((size for size, _ in rates.caches), default=0))
    limits = [Limit(_seconds(work.flops, rates.flops), ARITHMETIC), Limit(_seconds(from_memory, rates.memory), MEMORY)]
    if rates.caches:
        rate = next((rate for size, rate in rates.caches if work.bytes <= size), rates.caches[-1][1])
        limits.append(Limit(_seconds(work.bytes - from_memory, rate), CACHE))
    return max(limits)


def _seconds(amount: float, rate: float) -> float:
    return amount / rate if rate > 0 else 0.0  # a busy machine may have let a measurement do nothing
