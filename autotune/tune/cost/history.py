"""What has been measured of one kernel, in the form that strategies and the cost model read."""

from __future__ import annotations

import functools
import math
import pickle
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.model.trial import Outcome, Trial
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.space import features, transfer
from autotune.tune.space.moves import LoopNest, Variant

RELATIVES = 6  # how many similar kernels a search learns from
_REAL_GAIN = 0.95
# A strategy's process is sent the same trials with every question, and pickling them holds up the worker's thread.
_pickled, _unpickled = functools.lru_cache(maxsize=8192)(pickle.dumps), functools.lru_cache(maxsize=8192)(pickle.loads)


@dataclass(frozen=True)
class History:
    """What has been measured of one kernel."""

    scored: ScoredSpace
    trials: Sequence[Trial]  # of plain opts. Never changed in place, since what follows from them is cached
    default_s: float
    same_target: bool = True
    recipe_trials: Sequence[Trial] = ()
    taught_the_ranker: bool = False  # the target's own ranker was fitted on this kernel's trials

    def __reduce__(self) -> tuple[Any, ...]:
        trials = [_pickled(trial) for trial in (*self.trials, *self.recipe_trials)]
        return _rebuilt, (self.scored, trials, self.default_s, self.same_target, self.taught_the_ranker)

    def with_trials(self, trials: Sequence[Trial]) -> History:
        """These in place of its own. They may be of both sorts."""
        plain = tuple(trial for trial in trials if not trial.recipe)
        return replace(self, trials=plain, recipe_trials=tuple(trial for trial in trials if trial.recipe))

    def latest(self) -> list[Trial]:
        return list({trial.candidate: trial for trial in self.trials}.values())

    @functools.cached_property
    def ratios(self) -> dict[LoopNest, float]:
        """The ratio of every loop nest that was tried; infinite if it failed."""
        tried = ((self.scored.space.nest_of(trial.candidate), trial) for trial in self.latest())
        return {nest: t.ratio if t.outcome is Outcome.TIMED else math.inf for nest, t in tried if nest}

    def nearest(self, others: Iterable[History]) -> list[History]:
        """The few of these whose kernels are most like this one, nearest first."""
        return sorted(others, key=lambda other: transfer.distance(other.scored.features, self.scored.features))[
            :RELATIVES
        ]

    @functools.cached_property
    def timed(self) -> list[tuple[float, Variant]]:
        """The ratio and variant of each timed trial, fastest first."""
        timed = (trial for trial in self.latest() if trial.outcome is Outcome.TIMED)
        pairs = ((trial.ratio, self.scored.space.variant(trial.candidate)) for trial in timed)
        return sorted((ratio, variant) for ratio, variant in pairs if variant is not None)

    @functools.cached_property
    def failed(self) -> list[Variant]:
        variants = (self.scored.space.variant(t.candidate) for t in self.latest() if t.outcome is not Outcome.TIMED)
        return [variant for variant in variants if variant is not None]

    def compile_scale(self) -> float:
        """By what factor its candidates have taken longer to compile than predicted."""
        variants = ((self.scored.space.variant(trial.candidate), trial.compile_s) for trial in self.trials)
        ratios = [
            took / self.scored.compile_seconds(variant) for variant, took in variants if variant is not None and took
        ]
        return statistics.fmean([1.0, *ratios])

    def trials_without_gain(self) -> int:
        """How many trials in a row have failed to beat the best by 5%."""
        best, streak = math.inf, 0
        for trial in self.trials:
            best, streak = (trial.ratio, 0) if trial.ratio < _REAL_GAIN * best else (best, streak + 1)
        return streak

    def log_time(self, ratio: float) -> float:
        """The log of the seconds per operation at this ratio to the default. This is the unit of all predictions."""
        return math.log(ratio * self.default_s / features.work(self.scored.space.structure))


def _rebuilt(
    scored: ScoredSpace, trials: Sequence[bytes], default_s: float, same_target: bool, taught: bool
) -> History:
    empty = History(scored, (), default_s, same_target, taught_the_ranker=taught)
    return empty.with_trials([_unpickled(trial) for trial in trials])
