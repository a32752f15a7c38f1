"""A worker checks and races a record again once its generator gives other code."""

import pytest

from autotune.compiler import version
from autotune.maintenance.verify import State, check_on
from autotune.model.candidate import Candidate, Recipe
from autotune.model.record import CHECK_VERSION, Verdict
from autotune.model.trial import Outcome, Trial
from autotune.tune.measure.race import RaceResult
from tests.records import ILLEGAL, RIGHT, StoredSum

ROWS = Candidate.of(Recipe.of("rows", lanes=8))


@pytest.fixture
def kernel(store, measurer):
    found = StoredSum(store, measurer)
    found.searched({RIGHT: 0.5}, holder=RIGHT)
    return found


@pytest.fixture
def hold(kernel, measurer):
    """Stores a record whose recipe was raced as other code."""

    def write(opts=RIGHT):
        code = measurer.program(kernel.instance, Candidate(RIGHT)).code
        times = {"tuned_s": kernel.default.default_s / 4, "opts_s": kernel.default.default_s / 2}
        return kernel.hold(opts, code=code, recipe=ROWS.recipe, recipe_code="0" * 16, check=CHECK_VERSION - 1, **times)

    return write


@pytest.fixture
def races(measurer, monkeypatch):
    """Makes each race of a stored record end with `ratio`, and lists who ran."""

    class Races(list):
        ratio = 0.1

    def race(instance, candidate, holder, default_s, defends=False):
        ran.extend([(candidate, holder)] * defends)
        return RaceResult(defends and ran.ratio < 1, (ran.ratio,), (default_s,), 0.0)

    ran = Races()
    monkeypatch.setattr(measurer, "race", race)
    return ran


def test_only_the_code_that_changed_is_raced_and_only_once(kernel, measurer, hold, races):
    hold()
    assert (kernel.tune().trials, kernel.tune().trials, races) == (0, 0, [(ROWS, Candidate(RIGHT))])
    record, program = kernel.record, measurer.served(kernel.instance, ROWS)
    assert record.candidates[0] == (ROWS, pytest.approx(record.default_s / 10), program.code, program.binary)
    assert (record.check, record.generators) == (CHECK_VERSION, version.generators())


def test_a_recipe_that_now_loses_leaves_its_opts_and_the_search_goes_on(kernel, hold, races):
    hold()
    races.ratio = 1.5
    assert kernel.tune().trials > 0
    assert kernel.record.winners == (Candidate(RIGHT),)


def test_opts_that_now_lose_leave_the_default(kernel, races):
    kernel.hold(RIGHT, code="0" * 16, check=CHECK_VERSION)
    races.ratio = 1.5
    kernel.tune()
    assert (kernel.record.verdict is Verdict.TUNED, kernel.trials[RIGHT].ratio) == (False, 1.5)


def test_store_verify_leaves_the_race_to_a_worker(kernel, measurer, hold, races):
    assert [each.state for each in check_on(measurer, kernel.store, [hold()])] == [State.PASSED]
    kernel.tune()
    assert races == [(ROWS, Candidate(RIGHT))]


def test_a_recipe_outlives_its_opts(kernel, measurer, hold):
    [finding] = check_on(measurer, kernel.store, [hold(ILLEGAL)])
    assert (finding.state, kernel.record.winners) == (State.WITHDRAWN, (ROWS, kernel.default.best))


def test_opts_outlive_their_recipe(kernel, measurer, hold, races, monkeypatch):
    verify, wrong = measurer.verify, Trial.of(ROWS, Outcome.WRONG, detail="made up")
    monkeypatch.setattr(measurer, "verify", lambda *args: wrong if args[1] == ROWS else verify(*args))
    before = hold()
    kernel.tune()
    assert kernel.store.withdrawals()[0].record == before
    assert (kernel.record.winners, kernel.record.check) == ((Candidate(RIGHT),), CHECK_VERSION)
