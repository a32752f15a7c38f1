"""Several real kernels searched at once, with no store."""

import itertools

from autotune.model.submission import Search
from autotune.model.trial import Outcome, Trial
from autotune.tune.cost.history import History
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.search.joint import JointSearch
from autotune.tune.search.kernel_search import KernelSearch, Method
from autotune.tune.search.problem import Proposal
from tests.support import instance_of, matmul


def single_moves(problem):
    variants = ((move,) for move in problem.space.moves(()) if move.op == "UPCAST" and move.amount < 5)
    return (problem.in_turn(variant) for variant in variants if problem.is_new(variant))


def search_of(measurer, rows, strategy=single_moves):
    instance = instance_of(matmul(rows, 8, 12))
    structure, default, _ = measurer.baseline(instance)
    method = Method(Search(opts_only=True), strategy)
    return KernelSearch(measurer, instance, History(ScoredSpace(structure), [default], 1.0), method)


def test_every_heavy_kernel_gets_a_trial_early_and_one_at_the_floor_gets_none(measurer):
    first, second, at_the_floor = searches = [search_of(measurer, rows) for rows in (4, 8, 12)]
    at_the_floor.floor_s, order = 1.0, []
    for search, candidate in JointSearch(measurer, searches, least_rate=0).compiled(lambda: len(order) < 4):
        order.append(search)
        search.trials.append(Trial.of(candidate, Outcome.TIMED, 1.0))
    assert set(order) == {first, second}


def test_a_strategy_that_repeats_itself_ends_the_search(measurer):
    def stubborn(problem):
        return itertools.repeat(Proposal((problem.space.moves(())[0],), 1.0))

    search = search_of(measurer, 4, stubborn)
    JointSearch(measurer, [search]).measure_all(lambda: True)
    assert (len(search.trials), search.promise) == (2, 0)
