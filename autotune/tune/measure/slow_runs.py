"""Time a program that may take seconds, such as a default, without waiting for it."""

from __future__ import annotations

import functools
from typing import NamedTuple

from autotune.model.program import KernelInstance, Program
from autotune.tune.measure.cases import USUAL, Case
from autotune.tune.measure.race import FAR_BEHIND, Timer, unless_far_behind
from autotune.tune.measure.sandbox import DEFAULT_RUN_LIMIT_S, Sandbox

SLOW_S = 0.12  # a program that takes longer is estimated from a part of its work
_GLIMPSE_S, _LONGEST_GLIMPSE_S = 0.04, 1.0
_LEAST_GLIMPSE_S = 0.02  # the timer that ends one is coarse
_LEAST_SHARE = 1e-4  # of the outputs. Fewer say too little about the rest
_WORTH_SKIPPING_S = 5e-3


class Timing(NamedTuple):
    seconds: float
    is_estimate: bool = False


class SlowRuns:
    def __init__(self, sandbox: Sandbox, instance: KernelInstance) -> None:
        self._sandbox, self._instance = sandbox, instance

    def can_cut_short(self, program: Program) -> bool:
        """Nothing can stop a kernel on a GPU."""
        return self._sandbox.open().target.device == "CPU" and not program.has_tasks

    def estimate(self, program: Program) -> Timing:
        """Its time, or for a slow one, the time of its first outputs scaled up to all of them."""
        most_s = _GLIMPSE_S
        while not (seen := self._sandbox.glimpse(self._instance, program, most_s)).is_whole:
            if seen.share >= _LEAST_SHARE and (seconds := seen.seconds / seen.share) > SLOW_S:
                return Timing(seconds, True)
            if most_s >= _LONGEST_GLIMPSE_S:
                return Timing(most_s, True)  # it has few outputs, and this is the least that it takes
            most_s *= 5
        return Timing(seen.seconds)

    def at_least(self, program: Program, enough_s: float, case: Case = USUAL) -> Timing:
        """Its time, unless that is more than enough. It is then stopped, and the result is a bound from below."""
        if not self.can_cut_short(program):
            return Timing(min(self._timer(program, case)() for _ in range(2)))  # one run may be a hiccup
        seen = self._sandbox.glimpse(self._instance, program, max(enough_s, _LEAST_GLIMPSE_S), case)
        return Timing(seen.seconds, not seen.is_whole)

    def rival(self, default: Program, default_s: float, challenger: Timer) -> tuple[Timer, bool]:
        """The default's timer for a race, and whether `default_s` stands in for its runs.

        That needs proof, since an estimate may be wrong: the default must still be running when it has had several
        times the challenger's time.
        """
        timer = self._timer(default, USUAL)
        if default_s < _WORTH_SKIPPING_S:
            return timer, False
        ours_s = challenger()
        seconds, was_cut_short = self.at_least(default, FAR_BEHIND * ours_s)
        if was_cut_short:
            return lambda: max(default_s, seconds), True
        return unless_far_behind(timer, seconds, lambda: ours_s), False

    def _timer(self, program: Program, case: Case) -> Timer:
        return functools.partial(self._sandbox.time, self._instance, program, DEFAULT_RUN_LIMIT_S, case)
