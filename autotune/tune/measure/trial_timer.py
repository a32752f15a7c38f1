"""Time a trial beside its leader, in as few runs as tell them apart."""

from __future__ import annotations

import math
import statistics
import time

from autotune.model.program import KernelInstance, Program
from autotune.tune.measure.race import FAR_BEHIND
from autotune.tune.measure.sandbox import DEFAULT_RUN_LIMIT_S, Sandbox
from autotune.tune.measure.slow_runs import SLOW_S, SlowRuns, Timing

_FRESH_S = 2.0  # how long a reference's time may stand in for timing it again
_SHORT_S, _LONG_S, _TIMING_S, _MOST_ROUNDS = 1e-3, 0.02, 0.12, 5
_FEELS_COLD_S = 5e-3  # a shorter kernel's first two runs after a pause take up to twice as long
_CLEARLY_APART, _WORTH_A_WAIT_S = 1.5, 0.4  # closer programs are timed side by side, unless they take longer
_AGREEMENT = 0.02  # rounds whose ratios are this close need no more


class TrialTimer:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._recent: tuple[KernelInstance, str, float, float] | None = None  # a leader's binary and time, and when

    def default_timing(self, instance: KernelInstance, default: Program, may_be_slow: bool) -> Timing:
        """This time only ranks kernels, and promotion looks at the default again. So a long one needs no second run."""
        slow_runs = SlowRuns(self._sandbox, instance)
        if may_be_slow and slow_runs.can_cut_short(default):
            timing = slow_runs.estimate(default)
        else:
            timing = Timing(self._sandbox.time(instance, default, DEFAULT_RUN_LIMIT_S))
        if timing.seconds < _LONG_S:
            timing = Timing(self._sandbox.time(instance, default, DEFAULT_RUN_LIMIT_S))
        self._recent = instance, default.code, timing.seconds, time.monotonic()
        return timing

    def alone(
        self, instance: KernelInstance, program: Program, leader: Program, leader_s: float, limit_s: float
    ) -> Timing | None:
        """The candidate's time, if it or the leader is too slow to be run beside the other."""
        slow_runs, is_leader_slow = SlowRuns(self._sandbox, instance), leader.recipe is None and leader_s > SLOW_S
        if not slow_runs.can_cut_short(program):
            timing = Timing(self._sandbox.time(instance, program, limit_s)) if is_leader_slow else None
        elif is_leader_slow and program.recipe is None:
            timing = slow_runs.estimate(program)
        else:
            timing = slow_runs.at_least(program, max(SLOW_S, FAR_BEHIND * leader_s))
        if timing is None or not (timing.is_estimate or is_leader_slow):
            return None
        is_close = 1 / _CLEARLY_APART < timing.seconds / leader_s < _CLEARLY_APART
        return None if is_close and leader_s < _WORTH_A_WAIT_S else timing

    def ratio(
        self, instance: KernelInstance, program: Program, leader: Program, leader_s: float, limit_s: float
    ) -> float:
        """The candidate's time over the leader's. It stops after fewer rounds when the two are far apart."""
        # A first run has cold caches, which only a long kernel can ignore.
        first = self._sandbox.time(instance, program, limit_s) if leader_s > _SHORT_S else None
        if first and self._recent and self._recent[:2] == (instance, leader.code):
            seconds, when = self._recent[2:]
            if time.monotonic() - when < _FRESH_S and first > 2 * seconds:
                return first / seconds
        ours, theirs = [first] if first and first > _LONG_S else [], list[float]()
        for rounds in range(1, _MOST_ROUNDS + 1):
            # The leader runs first, so cold caches would make a new leader of each of its equals.
            warm_up = [leader] * (2 if rounds == 1 else 1) if leader_s < _FEELS_COLD_S else []
            timed = [leader, program] if len(ours) < rounds else [leader]
            times = self._sandbox.times(instance, [*warm_up, *timed], limit_s)[len(warm_up) :]
            theirs, ours = theirs + times[:1], ours + times[1:]
            gaps = [math.log(a / b) for a, b in zip(ours, theirs)]
            gap, agree = statistics.median(gaps), max(gaps) - min(gaps) < _AGREEMENT
            if abs(gap) > 0.8 / rounds**2 or (rounds > 1 and (agree or sum(ours) + sum(theirs) > _TIMING_S)):
                break
        faster, times = (program, ours) if gap < 0 else (leader, theirs)
        self._recent = instance, faster.code, statistics.median(times), time.monotonic()
        return math.exp(gap)
