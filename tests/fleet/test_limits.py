"""A real worker on a real kernel. The device's peaks and the kernel's time are made up."""

from dataclasses import replace

import pytest

from autotune.fleet import status
from autotune.fleet.submissions import Submissions
from autotune.model.kernel import Work
from autotune.model.submission import Search, Terms
from autotune.model.target import Peaks
from autotune.producer import enqueue
from autotune.worker import Worker
from tests.records import StoredSum

WORK = Work(flops=1e6, bytes=1.0, exact_flops=True)


@pytest.fixture
def tune(store, measurer, monkeypatch):
    """Tunes a kernel whose stored time is that of a device with `share` of these peaks' arithmetic."""
    kernel, measured = StoredSum(store, measurer), []
    kernel.default = replace(kernel.default, work=WORK)
    kernel.searched({}, promise={})
    seconds, target = kernel.default.default_s, measurer.device.target
    at_limit = Peaks(WORK.flops / seconds, 1e9, cores=measurer.cores)

    def tuned(stored=at_limit, fresh=at_limit, timed=1.0, work=WORK, **terms):
        if stored:
            store.put_peaks(target, stored)
        monkeypatch.setattr(measurer, "peaks", lambda: measured.append(fresh) or fresh)
        monkeypatch.setattr(measurer, "work", lambda _: work)
        monkeypatch.setattr(measurer, "time_together", lambda _, programs: {programs[0].code: timed * seconds})
        submission = enqueue(store, kernel.workload, None, Terms(Search(opts_only=True), 0.001, **terms))
        Worker(store, measurer).serve(burst=True, only=submission)
        return status.report(store, Submissions(store), submission).targets[0].kernels[0]

    tuned.at_limit, tuned.measured = at_limit, measured
    return tuned


def test_a_kernel_at_its_limit_is_left_alone_until_the_user_insists(tune):
    alone = tune()
    assert (alone.trials, alone.state, alone.left_alone) == (0, "default", True)
    assert (alone.of_limit, alone.limit) == (pytest.approx(1), "arithmetic")
    assert tune(insists=True).trials > 0


@pytest.mark.parametrize(
    "doubt",
    [
        lambda peaks: {"fresh": replace(peaks, flops=2 * peaks.flops)},
        lambda peaks: {"fresh": replace(peaks, quiet=False)},
        lambda peaks: {"fresh": None},
        lambda peaks: {"timed": 1.5},
        lambda peaks: {"work": replace(WORK, exact_flops=False)},
        lambda peaks: {"stored": replace(peaks, cores=peaks.cores + 1), "fresh": replace(peaks, flops=2 * peaks.flops)},
    ],
    ids=["peaks too low", "busy machine", "no peaks", "slower here", "other work here", "peaks of other cores"],
)
def test_in_any_doubt_it_is_searched(tune, doubt):
    searched = tune(**doubt(tune.at_limit))
    assert (searched.trials > 0, searched.left_alone) == (True, False)


def test_a_target_s_peaks_are_measured_once(tune):
    high = replace(tune.at_limit, flops=1e18)
    tune(stored=None, fresh=high)
    tune(stored=None, fresh=high, insists=True)
    assert tune.measured == [high]


def test_a_cpu_s_limits_are_those_of_all_the_cores_that_its_kernels_use(measurer, monkeypatch):
    monkeypatch.setattr("autotune.tune.measure.measurer.usable_cores", lambda: 4)
    for threads, cores in ((1, 1), (4, 4), (16, 4)):
        monkeypatch.setattr(measurer, "device", replace(measurer.device, threads=threads))
        assert measurer.cores == cores
