import itertools
import math
import random

import pytest

from autotune.tune.measure.race import race, unless_far_behind


def timers(seed, *speeds, noise=0.05, spikes=0.05, drift=0.0):
    """Timers that share a machine: each sample has noise, a few are far slower, and the whole machine drifts."""
    speeds = [speed * 1e-3 for speed in speeds]
    rng, clock = random.Random(seed), itertools.count()

    def timer(speed):
        return lambda: (
            speed * math.exp(rng.gauss(0, noise) + drift * next(clock)) * (1.7 if rng.random() < spikes else 1)
        )

    return [timer(speed) for speed in speeds]


def wins(speed, **machine):
    pairs = (timers(seed, speed, 1.0, **machine) for seed in range(1000))
    return sum(race(ours, [theirs]).won for ours, theirs in pairs)


@pytest.mark.parametrize("machine", [{}, {"noise": 0.15}, {"noise": 0.01, "spikes": 0.15}, {"drift": -0.02}])
def test_equally_fast_candidates_are_not_promoted_on_noise(machine):
    assert wins(1.0, **machine) <= 5


def test_a_slower_candidate_never_wins():
    assert wins(1.1, noise=0.1) == 0


def test_a_win_inside_the_margin_is_not_worth_a_record():
    assert wins(0.99, noise=0.001, spikes=0) == 0


@pytest.mark.parametrize(("speed", "noise"), [(0.4, 0.1), (0.85, 0.03), (0.95, 0.01), (0.88, 0.08)])
def test_a_real_win_is_recognised(speed, noise):
    assert wins(speed, noise=noise, spikes=0.02) > 900


def test_the_challenger_must_beat_the_record_as_well_as_the_default():
    ours, default, holder = timers(0, 0.5, 1.0, 0.45, noise=0.01, spikes=0)
    result = race(ours, [default, holder])
    assert not result.won
    assert result.ratios == pytest.approx((0.5, 0.5 / 0.45), rel=0.05)


def test_a_slow_rival_is_run_again_unless_it_is_far_behind():
    runs = []

    def rival():
        runs.append(1)
        return 0.1

    for ours, earlier_s, is_run in ((0.01, 0.09, False), (0.05, 0.09, True), (1e-5, 1e-3, True)):
        runs.clear()
        assert race(lambda ours=ours: ours, [unless_far_behind(rival, earlier_s, lambda ours=ours: ours)]).won
        assert bool(runs) == is_run
