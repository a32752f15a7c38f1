"""A real worker in this process, on a real Redis and kernel. Only the races' results are made up."""

import logging

import pytest

from autotune.compiler import version
from autotune.db import keys
from autotune.fleet.slices import recheck
from autotune.model.candidate import Opt, Recipe
from autotune.model.record import CHECK_VERSION, Verdict
from autotune.model.trial import Outcome, Trial
from autotune.tune.measure.measurer import Untunable
from autotune.tune.measure.race import RaceResult
from autotune.tune.search import strategies
from autotune.tune.search.trials import leader, with_ratio
from tests.records import ALSO_RIGHT, RIGHT, StoredSum


@pytest.fixture
def kernel(store, measurer):
    return StoredSum(store, measurer)


def fix_races(monkeypatch, measurer, truth, meanwhile=lambda: None):
    """Returns the list of each race's finalist and holder."""
    races = []

    def judge(instance, finalist, held, default_s):
        opts, holder = finalist.opts, held and held.opts
        races.append((opts, holder))
        meanwhile()
        rivals = (1.0, truth[holder]) if holder else (1.0,)
        ratios = tuple(truth[opts] / rival for rival in rivals)
        return RaceResult(max(ratios) < 0.98, ratios, tuple(default_s * rival for rival in rivals), 0.0)

    monkeypatch.setattr(measurer, "judge", judge)
    return races


@pytest.mark.parametrize("true_ratio", [1.2, 0.95], ids=["it loses", "it barely wins"])
def test_a_lucky_timing_is_corrected_by_its_race_and_hides_no_runner_up(kernel, measurer, monkeypatch, true_ratio):
    kernel.searched({RIGHT: 0.3, ALSO_RIGHT: 0.6})
    fix_races(monkeypatch, measurer, {RIGHT: true_ratio, ALSO_RIGHT: 0.6})
    kernel.tune()
    assert (kernel.record.opts, kernel.record.check) == (ALSO_RIGHT, CHECK_VERSION)
    assert kernel.trials[RIGHT].ratio == pytest.approx(true_ratio)


def test_trials_that_were_timed_beside_a_corrected_one_move_with_it():
    chain = [("default", 1, ""), ("a", 0.8, "default"), ("lucky", 0.4, "a"), ("b", 0.5, "lucky"), ("c", 0.6, "b")]
    trials = [Trial((Opt(name),), Outcome.TIMED, ratio, name, beside=beside) for name, ratio, beside in chain]
    corrected = with_ratio(trials, trials[2], 1.2)
    assert [trial.ratio for trial in corrected] == pytest.approx([1, 0.8, 1.2, 1.5, 1.8])
    assert leader(corrected) == trials[1]


def test_only_a_few_runners_up_are_raced_after_the_budget(kernel, measurer, monkeypatch):
    lucky = {(Opt("UNROLL", 0, size),): size / 20 for size in range(2, 12)}
    kernel.searched(lucky)
    races = fix_races(monkeypatch, measurer, dict.fromkeys(lucky, 1.1))
    assert kernel.tune().state == "done"
    assert (len(races), kernel.record.verdict) == (3, Verdict.DEFAULT)


@pytest.mark.parametrize(("verdict", "holders"), [(Verdict.DEFAULT, [None]), (Verdict.TUNED, [None, ALSO_RIGHT])])
def test_a_winner_is_not_dropped_when_the_record_changes_during_its_race(
    kernel, measurer, monkeypatch, verdict, holders
):
    def import_a_record():
        kernel.hold(ALSO_RIGHT, verdict=verdict, check=CHECK_VERSION)

    kernel.searched({RIGHT: 0.4})
    races = fix_races(monkeypatch, measurer, {RIGHT: 0.4, ALSO_RIGHT: 0.5}, import_a_record)
    kernel.tune()
    assert (kernel.record.opts, [holder for _, holder in races]) == (RIGHT, holders)


def test_an_internal_error_loses_no_trial(kernel, measurer, monkeypatch):
    kernel.searched({RIGHT: 2.0, ALSO_RIGHT: 3.0}, promise={})
    before = kernel.store.trials(kernel.pair)
    with monkeypatch.context() as broken:
        broken.setattr(measurer, "seeds", lambda _: ())  # with a recipe to try, the strategy may never be asked
        broken.setitem(strategies._STRATEGIES, "guided", lambda *_: 1 / 0)
        assert "internal error" in kernel.tune().detail
    assert kernel.tune().trials > 0
    assert kernel.store.trials(kernel.pair)[:3] == before


@pytest.mark.parametrize("method", ["baseline", "trial"])
def test_one_death_of_the_sandbox_on_the_default_is_tried_again(kernel, measurer, monkeypatch, method):
    real, errors = getattr(measurer, method), [Untunable("its default failed: Killed")]

    def die_at_first(*args):
        if errors:
            raise errors.pop()
        return real(*args)

    monkeypatch.setattr(measurer, method, die_at_first)
    report = kernel.tune()
    assert (report.state, report.trials > 0, errors) == ("done", True, [])
    assert not kernel.store.redis.exists(keys.starts(kernel.pair))


@pytest.mark.parametrize(
    ("recipe", "news"),
    [
        (None, "1.25x faster than its last record, with UPCAST(0,2)"),
        (Recipe.of("rows"), "its record keeps rows; the opts that it falls back on are now UPCAST(0,2)"),
    ],
)
def test_the_log_compares_a_new_record_with_the_one_that_it_replaces(
    kernel, measurer, monkeypatch, caplog, recipe, news
):
    kernel.searched({RIGHT: 0.4})
    kernel.hold(ALSO_RIGHT, check=CHECK_VERSION, recipe=recipe, generators=version.generators())
    fix_races(monkeypatch, measurer, {RIGHT: 0.4, ALSO_RIGHT: 0.5})
    monkeypatch.setattr(recheck, "_raced_again", lambda _, holder, __: holder)  # its made-up hashes match no code
    monkeypatch.setattr(measurer, "rematch", lambda *_: RaceResult(True, (0.1,), (1.0,), 0.0))
    with caplog.at_level(logging.INFO, "autotune"):
        kernel.tune()
    assert [line for line in caplog.messages if "UPCAST" in line] == [f"{kernel.kernel.key[:8]} sum 8 / 509: {news}"]
