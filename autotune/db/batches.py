"""Go through a long list in parts, each small enough for one round trip to Redis."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
OnProgress = Callable[[int, int], None]  # how many are done, and of how many
_BATCH = 1000


def ignore(done: int, total: int) -> None:
    """For callers that show no progress."""


def batches(items: Sequence[T], on_progress: OnProgress = ignore) -> Iterator[Sequence[T]]:
    for start in range(0, len(items), _BATCH):
        on_progress(start, len(items))
        yield items[start : start + _BATCH]
