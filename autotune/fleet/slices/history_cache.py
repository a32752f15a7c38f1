"""A worker's view of what the fleet has learned: kernels' histories, and its target's own ranker and policy."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

from autotune.cost import rankers
from autotune.cost.history import RELATIVES, History
from autotune.cost.scored_space import ScoredSpace, cached_scored_space
from autotune.errors import FormatError
from autotune.rl import policy
from autotune.space import transfer
from autotune.space.features import Features
from autotune.store import Store
from autotune.structure import KernelStructure
from autotune.types import Pair, Progress, Target

_CONSIDERED = 256
_FARTHEST = 6.0
_OTHER_TARGET = 0.3  # added to the distance, so that this target's trials come before another's
log = logging.getLogger("autotune")


class HistoryCache:
    def __init__(self, store: Store, hardware: Target) -> None:
        self._store, self._hardware = store, hardware
        self._structures: dict[Pair, KernelStructure | None] = {}
        self._outline = functools.lru_cache(maxsize=2 * _CONSIDERED)(Features)
        self._learned = {"ranker": (b"", b""), "policy": (b"", b"")}  # each one's id and data

    def refresh(self) -> None:
        """Take up a ranker or a policy that was stored for this target since the last call."""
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
        """A kernel's trials. None if its default has not been timed, or its trials have expired."""
        structure, trials = self._store.structure(pair), self._store.trials(pair)
        if structure is None or not trials or progress is None or progress.default is None:
            return None
        return History(self.scored(structure), (), progress.default.default_s).with_trials(trials)

    def relatives(self, pair: Pair, own: ScoredSpace, beside: Mapping[Pair, History]) -> dict[Pair, History]:
        """The kernels most like this one, nearest first: of those that were searched, and those in `beside`."""
        searched, known = self._store.recently_searched(self._hardware.device, _CONSIDERED), self._structures
        new = [other for other in searched if not known.get(other)]
        known.update(zip(new, self._store.structures(new)))
        self._structures = {other: known[other] for other in searched}
        outlines = {other: self._outline(structure) for other, structure in self._structures.items() if structure}
        outlines |= {other: history.scored.features for other, history in beside.items()}
        distances = {
            other: transfer.distance(own.features, outline) + _OTHER_TARGET * (other.target != pair.target)
            for other, outline in outlines.items()
            if other != pair
        }
        nearest = [each for each in sorted(distances, key=distances.__getitem__) if distances[each] < _FARTHEST]
        nearest = nearest[:RELATIVES]
        return {
            other: replace(history, same_target=other.target == pair.target)
            for other, progress in zip(nearest, self._store.progress(nearest))
            if (history := beside.get(other) or self.history(other, progress))
        }
