"""A worker's view of what the fleet has measured: one kernel's history, and those of the kernels most like it."""

from __future__ import annotations

import functools

from autotune.learn.model import History, Landscape
from autotune.search import transfer
from autotune.store import Store
from autotune.types import Anatomy, Pair, Progress

_CONSIDERED, _RELATIVES = 256, 6
_FARTHEST = 6.0
_OTHER_TARGET = 0.3  # added to the distance, so that of two twins the one on this target comes first


class Library:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._anatomies: dict[Pair, Anatomy | None] = {}
        # A landscape remembers every plan that it has scored, so only a few are kept.
        self.landscape = functools.lru_cache(maxsize=32)(Landscape)
        self._outline = functools.lru_cache(maxsize=2 * _CONSIDERED)(Landscape)

    def history(self, pair: Pair, progress: Progress | None, same_target: bool = True) -> History | None:
        """None if its default has not been timed, or its trials have expired."""
        anatomy, trials = self._store.anatomy(pair), self._store.trials(pair)
        if anatomy is None or not trials or progress is None or progress.default is None:
            return None
        return History(self.landscape(anatomy), trials, progress.default.default_s, same_target)

    def relatives(self, pair: Pair, device: str, own: Landscape) -> list[History]:
        searched, known = self._store.recently_searched(device, _CONSIDERED), self._anatomies
        new = [other for other in searched if not known.get(other)]
        known.update(zip(new, self._store.anatomies(new)))
        self._anatomies, distances = {other: known[other] for other in searched}, {}
        for other, anatomy in self._anatomies.items():
            if other != pair and anatomy:
                distance = transfer.distance(own, self._outline(anatomy))
                distances[other] = distance + _OTHER_TARGET * (other.target != pair.target)
        nearest = [each for each in sorted(distances, key=distances.__getitem__) if distances[each] < _FARTHEST]
        nearest = nearest[:_RELATIVES]
        histories = (
            self.history(other, progress, other.target == pair.target)
            for other, progress in zip(nearest, self._store.progress(nearest))
        )
        return [history for history in histories if history]
