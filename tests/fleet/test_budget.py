"""A real worker in this process: it starts from the guess, and is cut short when its budget has ended."""

from dataclasses import replace

import pytest
from tinygrad import Tensor

from autotune.cli import report_text
from autotune.db import keys
from autotune.fleet import budget, status
from autotune.fleet.submissions import Submissions
from autotune.model.candidate import DEFAULT, Candidate
from autotune.model.program import KernelInstance
from autotune.model.record import Pair, Verdict
from autotune.model.submission import Search, Terms
from autotune.model.trial import Outcome, Trial
from autotune.producer import enqueue
from autotune.tune.cost.history import History
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.measure.deadline import OutOfTime
from autotune.tune.search import guided
from autotune.tune.search.batches import batch
from autotune.tune.search.problem import Problem
from autotune.worker import Worker
from tests.records import in_process
from tests.support import gated, instance_of, matmul, workload_of


class Product:
    """A kernel that is large enough to have a guess."""

    def __init__(self, store, measurer):
        self.store, self.measurer, self.workload = store, measurer, workload_of(matmul(96, 256, 128))
        self.pair = Pair.of(self.workload.entries[0], measurer.device.target)
        self.guess = measurer.guess(KernelInstance(self.workload.kernels[0]))
        assert self.guess

    def tune(self, **search):
        submission = enqueue(self.store, self.workload, None, Terms(Search(**search), 0.001))
        Worker(self.store, self.measurer).serve(burst=True, only=submission)
        return status.report(self.store, Submissions(self.store), submission)

    @property
    def tried(self):
        return [trial.candidate for trial in self.store.trials(self.pair)[1:]]

    @property
    def record(self):
        return self.store.records([self.pair])[0][0]


@pytest.fixture
def product(store, measurer, candidates_win):
    return Product(store, measurer)


def test_the_least_budget_buys_a_race_of_the_guess(product):
    product.tune()
    assert (product.tried, product.record.best) == ([product.guess], product.guess)


def test_opts_that_were_found_without_the_guess_must_race_it_in_the_next_full_search(product, measurer, monkeypatch):
    assert "have not raced" in report_text.notes(product.tune(opts_only=True).targets[0])[0]
    assert product.guess not in product.tried
    held, races, judge = product.record.best, [], measurer.judge
    monkeypatch.setattr(measurer, "judge", lambda *args: races.append(args[1:3]) or judge(*args))
    assert report_text.notes(product.tune().targets[0]) == []
    assert races[0] == (product.guess, held)


def test_a_guess_that_the_check_refuses_is_reported(product, measurer, monkeypatch):
    monkeypatch.setattr(measurer, "verify", lambda _, guess, __: Trial.of(guess, Outcome.WRONG, detail="it differs"))
    [kernel] = product.tune().targets[0].kernels
    assert (kernel.state, kernel.refused, kernel.refused_why) == ("unsearched", 1, "it differs")


def test_a_race_that_is_cut_short_leaves_no_verdict_and_no_blame_and_is_run_next_time(product, measurer, monkeypatch):
    def out_of_time(*_):
        for ledger in product.store.redis.keys(keys.ledger("*")):
            product.store.redis.hincrbyfloat(ledger, f"{measurer.device.target.key}:spent", 1e6)
        raise OutOfTime

    with monkeypatch.context() as late:
        late.setattr(measurer, "judge", out_of_time)
        for _ in range(3):  # a run that is begun twice and never ends would be taken to kill workers
            report = product.tune()
            assert (report.state, product.record.verdict) == ("done", Verdict.UNSEARCHED)
            assert report.targets[0].kernels[0].guess_untried
    product.tune()
    assert product.record.best == product.guess


def test_a_slice_is_cut_short_at_the_end_of_the_budget_and_its_time_is_charged(product, measurer, monkeypatch):
    endless = instance_of((Tensor.empty(1 << 20, 1) * Tensor.empty(1 << 16)).sin().sum(1))
    program = measurer.program(endless, DEFAULT)
    monkeypatch.setattr(budget, "cut_off_s", lambda _: 1.0)
    monkeypatch.setattr(measurer, "baseline", lambda _: measurer.sandbox.time(endless, program, 3600))
    report = product.tune()
    [kernel] = report.targets[0].kernels
    assert (report.state, kernel.state, kernel.default_s, kernel.reason) == ("done", "unsearched", None, "")
    assert report.targets[0].spent_s >= 1


def test_a_rewrite_s_search_goes_on_from_its_guess_and_never_waits_for_its_parts_defaults(measurer):
    instance = instance_of(gated())
    structure, default, _ = measurer.baseline(instance)
    seed = next(each for each in measurer.seeds(instance) if each.recipe.kind == "split")
    guess = replace(seed.recipe, parts=tuple(Candidate.of(seeds[0].recipe) for _, seeds in seed.parts))
    trials = [default, Trial.of(Candidate.of(guess), Outcome.TIMED, 0.01, "guess", shares=(0.5, 0.5))]
    history = History(ScoredSpace(structure), (), 4.0).with_trials(trials)
    [next_try] = batch(guided.propose, Problem(history, Search(), seeds=[seed]), 1)
    assert next_try.candidate.kind == "split" and next_try.candidate.recipe not in (guess, seed.recipe)


def test_a_kernel_that_the_budget_does_not_reach_is_unsearched_until_a_later_one_does(store, measurer, monkeypatch):
    monkeypatch.setattr(budget, "LEAST_TIMED", 1)
    workload = workload_of(matmul(), Tensor.empty(8, 9).sum(1))
    for untimed in (1, 0):
        submission = enqueue(store, workload, None, Terms(Search(), 0.001))
        Worker(store, measurer).serve(burst=True, only=submission)
        assert sorted(record.is_untimed for record in store.all_records()) == [0, untimed]
        assert in_process("show").stdout.count("not timed") == untimed
        assert in_process("ls").stdout.count("unsearched") >= untimed
