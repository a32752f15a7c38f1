"""Nothing waits for a slow default, and a wrong estimate of one lets no slower candidate win."""

import pytest
from tinygrad import Tensor, Variable

from autotune.model.candidate import BARE, DEFAULT
from autotune.model.trial import ESTIMATED
from autotune.tune.measure.slow_runs import SlowRuns
from tests.support import instance_of


@pytest.fixture
def whole_runs(measurer, monkeypatch):
    """The code of each program that has been run to its end for a timing."""
    ran, times = [], measurer.sandbox.times

    def noted(instance, programs, *args):
        ran.extend(each.code for each in programs)
        return times(instance, programs, *args)

    monkeypatch.setattr(measurer.sandbox, "times", noted)
    return ran


def endless():
    """Its default would take minutes, on 8 MB of buffers."""
    return instance_of(waves(Tensor.empty(1 << 20)))


def waves(x):
    return (x[:, None] * Tensor.empty(1 << 14)).sin().sum(1)


def test_a_default_that_would_take_minutes_is_estimated_and_marked(measurer, whole_runs):
    _, trial, seconds = measurer.baseline(endless())
    assert (trial.detail, seconds >= 1, trial.code in whole_runs) == (ESTIMATED, True, False)


def test_a_quick_default_is_no_estimate(measurer):
    assert measurer.baseline(instance_of(Tensor.empty(1100, 1000).sum(1)))[1].detail == ""


def test_a_glimpse_counts_only_the_outputs_that_this_size_writes(measurer):
    instance = instance_of(waves(Tensor.empty(1 << 20)[: Variable("rows", 1, 1 << 20).bind(1 << 16)]))
    seen = measurer.sandbox.glimpse(instance, measurer.program(instance, DEFAULT), 0.2)
    assert not seen.is_whole and 0 < seen.share < 1
    assert (seen.share * (1 << 16)).is_integer()


def test_an_estimate_stands_in_a_race_only_for_a_default_that_is_seen_to_be_far_behind(measurer, whole_runs):
    slow, quick = endless(), instance_of(Tensor.empty(64, 64).sum(1))
    timer, stood_in = SlowRuns(measurer.sandbox, slow).rival(measurer.program(slow, DEFAULT), 500.0, lambda: 0.01)
    assert (timer(), stood_in, whole_runs) == (500.0, True, [])
    result = measurer.race(quick, BARE, None, default_s=500.0)
    assert not result.default_stood_in and result.seconds[0] < 500
