"""Decide from interleaved timings whether a challenger is faster by more than the noise."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Timer = Callable[[], float]

MARGIN = math.log(1.02)  # the least win worth a new record
ROUTS = {3: math.log(1.5), 4: math.log(1.28)}  # by round: winning every round so far by this much ends the race
FAR_BEHIND, _SLOW_S = 3.0, 5e-3  # no drift of a machine's speed is that large
USUAL_ROUNDS, MOST_ROUNDS = 12, 64
SPARE_S = 0.8  # a close race goes past the usual rounds while its kernels have run for less than this
# Both tests are one-sided at 0.1%, by the number of rounds. They are this strict because the race looks several times.
_CRITICAL_T = {5: 7.17, 8: 4.79, 12: 4.02, 16: 3.73}
_MOST_LOSSES = {12: 0, 16: 1, 24: 4, 32: 6, 48: 12, 64: 19}  # a sign test, for timings with spikes


@dataclass(frozen=True)
class RaceResult:
    won: bool
    ratios: tuple[float, ...]  # the challenger's time over each rival's
    seconds: tuple[float, ...]  # each rival's median time
    spread: float
    default_stood_in: bool = False  # whether the default's earlier time took the place of its runs


def race(challenger: Timer, rivals: Sequence[Timer]) -> RaceResult:
    """The challenger wins only if it beats every rival. A rival that is beaten is timed no further."""
    gaps: list[list[float]] = [[] for _ in rivals]
    times: list[list[float]] = [[] for _ in rivals]
    standing = list(range(len(rivals)))
    for round_number in range(MOST_ROUNDS):
        # Whoever runs second finds warmer caches and clocks, so the order alternates.
        ours = challenger() if round_number % 2 else None
        for rival in standing:
            times[rival].append(rivals[rival]())
        ours = ours or challenger()
        for rival in standing:
            gaps[rival].append(math.log(times[rival][-1] / ours))
        standing = [rival for rival in standing if not _beaten(gaps[rival])]
        if not standing or any(_hopeless(gaps[rival]) for rival in standing):
            break
        if round_number + 1 >= USUAL_ROUNDS and sum(map(sum, times)) + ours * round_number > SPARE_S:
            break
    return RaceResult(
        won=not standing,
        ratios=tuple(math.exp(-statistics.median(gap)) for gap in gaps),
        seconds=tuple(map(statistics.median, times)),
        spread=statistics.stdev(gaps[0]),
    )


def unless_far_behind(rival: Timer, earlier_s: float, challenger: Timer) -> Timer:
    """A slow rival that is several times behind is not run again. Its earlier time stands for it."""
    if earlier_s < _SLOW_S or earlier_s < FAR_BEHIND * challenger():
        return rival
    return lambda: earlier_s


def _beaten(gaps: list[float]) -> bool:
    rounds = len(gaps)
    if rounds in ROUTS:
        return min(gaps) > ROUTS[rounds]
    if statistics.median(gaps) < MARGIN:
        return False
    if sum(gap <= MARGIN / 4 for gap in gaps) <= _MOST_LOSSES.get(rounds, -1):
        return True
    return rounds in _CRITICAL_T and statistics.fmean(gaps) * rounds**0.5 > _CRITICAL_T[rounds] * statistics.stdev(gaps)


def _hopeless(gaps: list[float]) -> bool:
    return len(gaps) >= 5 and statistics.median(gaps) < (MARGIN / 2 if len(gaps) >= 10 else -MARGIN)
