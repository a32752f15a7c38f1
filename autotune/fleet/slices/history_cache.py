"""A worker's view of what the fleet has learned: kernels' histories, and its target's own ranker and policy."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

from autotune.errors import FormatError
from autotune.model.progress import Progress
from autotune.model.record import Pair
from autotune.model.structure import KernelStructure
from autotune.model.target import Target
from autotune.store import Store
from autotune.tune.cost import rankers
from autotune.tune.cost.history import RELATIVES, History
from autotune.tune.cost.scored_space import ScoredSpace, cached_scored_space
from autotune.tune.search import policy
from autotune.tune.space import transfer
from autotune.tune.space.features import Features

_CONSIDERED = 256
_FARTHEST = 6.0
_OTHER_TARGET = 0.3  # added to the distance, so that this target's trials come before another's
log = logging.getLogger("autotune")
# Slice after slice compares the same kernels.
_distance = functools.lru_cache(maxsize=32 * _CONSIDERED)(transfer.distance)


class HistoryCache:
    def __init__(self, store: Store, hardware: Target) -> None:
        self._store, self._hardware = store, hardware
        self._outlines: dict[Pair, Features] = {}  # of the kernels that were searched last
        self._outlines_are_fresh = False
        # What this slice has read, each with the progress that it was read at.
        self._read: dict[Pair, tuple[Progress | None, History | None]] = {}
        self._learned = {"ranker": (b"", b""), "policy": (b"", b"")}  # each one's id and data

    def refresh(self) -> None:
        """Begin a slice: forget what the last one read, and take up a ranker or a policy that has been stored since."""
        self._read, self._outlines_are_fresh = {}, False
        checks: dict[str, Callable[[bytes], object]] = {"ranker": rankers.load, "policy": policy.load}
        for (kind, check), stored_id in zip(checks.items(), self._store.learned_ids(self._hardware, list(checks))):
            if stored_id != self._learned[kind][0]:
                data = self._store.learned(self._hardware, kind)
                try:
                    if data and check(data):
                        log.info("took up this target's own %s", kind)
                except FormatError as error:
                    log.warning("left this target's own %s unused: %s", kind, error)
                    data = b""
                self._learned[kind] = stored_id, data

    @property
    def policy(self) -> bytes:
        return self._learned["policy"][1]

    def scored(self, structure: KernelStructure) -> ScoredSpace:
        data = self._learned["ranker"][1]
        return cached_scored_space(structure, rankers.load(data) if data else None)

    def history(self, pair: Pair, progress: Progress | None) -> History | None:
        """A kernel's trials. None if its default has not been timed, or its trials have expired.

        Whatever writes trials also makes a new progress. So they are read again only if this is another object.
        """
        if pair not in self._read or self._read[pair][0] is not progress:
            self._read[pair] = progress, self._read_history(pair, progress)
        return self._read[pair][1]

    def relatives(self, pair: Pair, own: ScoredSpace, beside: Mapping[Pair, History]) -> dict[Pair, History]:
        """The kernels most like this one, nearest first: of those that were searched, and those in `beside`."""
        outlines = self._searched() | {other: history.scored.features for other, history in beside.items()}
        distances = {
            other: _distance(own.features, outline) + _OTHER_TARGET * (other.target != pair.target)
            for other, outline in outlines.items()
            if other != pair
        }
        nearest = [each for each in sorted(distances, key=distances.__getitem__) if distances[each] < _FARTHEST]
        nearest = nearest[:RELATIVES]
        unread = [other for other in nearest if other not in beside and other not in self._read]
        for other, progress in zip(unread, self._store.progress(unread)):
            self.history(other, progress)
        return {
            other: replace(history, same_target=other.target == pair.target)
            for other in nearest
            if (history := beside.get(other) or self._read[other][1])
        }

    def _read_history(self, pair: Pair, progress: Progress | None) -> History | None:
        if progress is None or progress.default is None:
            return None
        structure, trials = self._store.structure(pair), self._store.trials(pair)
        if structure is None or not trials:
            return None
        scored = self.scored(structure)
        taught = scored.own_ranker is not None and rankers.short_key(pair.kernel) in scored.own_ranker.kernels
        return History(scored, (), progress.default.default_s, taught_the_ranker=taught).with_trials(trials)

    def _searched(self) -> dict[Pair, Features]:
        """The kernels that the fleet searched last. Their list is read once in a slice."""
        if not self._outlines_are_fresh:
            searched, known = self._store.recently_searched(self._hardware.device, _CONSIDERED), self._outlines
            new = [other for other in searched if other not in known]
            known |= {other: Features(each) for other, each in zip(new, self._store.structures(new)) if each}
            self._outlines = {other: known[other] for other in searched if other in known}
            self._outlines_are_fresh = True
        return self._outlines
