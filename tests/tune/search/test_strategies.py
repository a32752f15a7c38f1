"""The strategies on made-up kernels with a known optimum."""

import math
from dataclasses import replace

import pytest

from autotune.model.candidate import Opt
from autotune.model.structure import Access, Axis, KernelStructure
from autotune.model.submission import STRATEGIES, Search
from autotune.model.trial import Outcome, Trial
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.search import guided, mcts, probes, proposers, rl, strategies
from autotune.tune.search.problem import Problem
from autotune.tune.search.trials import leader
from autotune.tune.space import transfer, variants
from autotune.tune.space.moves import Move
from tests.made_up_kernels import bowl, matmul_structure, run


def best(history):
    space = history.scored.space
    return bowl(space.nest(space.variant(leader(history.trials).candidate)))


@pytest.mark.parametrize(("name", "steps"), [("guided", 40), ("beam", 200), ("mcts", 200)])
def test_it_finds_the_optimum(name, steps):
    assert best(run(name, steps)) == 1


def test_guided_and_mcts_beat_random_on_equal_trials():
    def mean(name):
        return sum(best(run(name, 50, seed=seed)) for seed in range(8)) / 8

    assert best(run("guided", 50)) <= mean("mcts") < mean("random")


@pytest.mark.parametrize("name", STRATEGIES)
def test_it_resumes_from_trials_alone_and_never_repeats_a_kernel(name):
    whole, resumed = run(name, 16), run(name, 9, trials=run(name, 7).trials)
    assert resumed.trials == whole.trials
    space = whole.scored.space
    assert len({space.nest(space.variant(trial.candidate)) for trial in whole.trials}) == 17


@pytest.mark.parametrize("name", STRATEGIES)
def test_failures_do_not_stop_it(name):
    history = run(name, 60, cost=lambda nest: math.inf if nest.product("UPCAST") > 6 else bowl(nest))
    failed = [trial.outcome is Outcome.CRASHED for trial in history.trials]
    assert len(failed) == 61 and not all(failed[failed.index(True) :])
    assert leader(history.trials).ratio < 1


@pytest.mark.parametrize("name", STRATEGIES)
def test_it_runs_out_on_a_kernel_with_nothing_to_tune(name):
    scalar = KernelStructure((), (Access((), 4, True, False, ()),))
    assert len(run(name, 5, scalar).trials) == 1


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_pending_candidate_is_not_proposed_again(name):
    problem = Problem(run(name, 3), Search(name))
    first = problem.space.candidate(next(strategies.load(name)(problem)).variant)
    assert problem.space.candidate(next(strategies.load(name)(replace(problem, pending=[first]))).variant) != first


def test_a_wider_beam_tries_more_and_rollouts_bound_mcts():
    assert len(run("beam", 999, beam_width=1).trials) < len(run("beam", 999, beam_width=3).trials) < 999
    assert len(run("mcts", 999, rollouts=12).trials) == 13


def test_mcts_gives_equal_kernels_one_node():
    history, moves = run("mcts", 0), (Move("UPCAST", 0, 4), Move("UNROLL", 2, 2))
    space = history.scored.space
    history.trials.append(Trial(space.opts(moves), Outcome.TIMED, 0.5))
    assert mcts.build_tree(Problem(history, Search("mcts")))[space.nest(moves[::-1])].visits == 1


@pytest.mark.parametrize("same_target", [True, False])
def test_a_relative_s_winner_is_tried_first(same_target):
    relative = replace(run("beam", 200, matmul_structure(rows=32)), same_target=same_target)
    assert best(run("guided", 1, relatives=[relative])) == 1 < best(run("guided", 3))


@pytest.mark.parametrize("shape", [(64, 96, 256), (49, 512, 128), (1, 1024, 512)])
def test_guided_soon_tries_the_policy_s_pick(shape):
    history = run("guided", 6, matmul_structure(*shape))
    assert rl.first_tile(history.scored.space) in [variants.canonical(variant) for _, variant in history.timed]


def test_a_winner_is_refitted_to_amounts_that_divide_the_new_shape():
    source, target = ScoredSpace(matmul_structure()), ScoredSpace(matmul_structure(rows=14, columns=50))
    variant = (Move("UPCAST", 0, 8), Move("UPCAST", 1, 6), Move("LOCAL", 0, 4))
    assert transfer.carry(variant, source.features, target.features, target.space) == (
        Move("UPCAST", 0, 7),
        Move("UPCAST", 1, 5),
    )


def test_descent_can_change_or_drop_an_earlier_opt():
    first, second = Move("UPCAST", 0, 4), Move("UPCAST", 1, 3)
    near = variants.neighbours(ScoredSpace(matmul_structure()).space, (first, second))
    assert {(Move("UPCAST", 0, 8), second), (second,), (first,)} <= set(near)


def test_on_a_gpu_it_starts_with_tensor_cores_or_else_with_a_workgroup():
    plain = matmul_structure(1024, 1024, 1024, gpu=True)
    left = [Axis(64, "GLOBAL", 0, 64), Axis(64, "GLOBAL", 1, 64), Axis(32, "WARP", -1, 32), Axis(64, "REDUCE", 2, 64)]
    with_cores = replace(plain, tensor_cores=((Opt("TC", 0, (-1, 2, 1)), tuple(left)),))

    def first(structure):
        return [move.op for move in next(guided.propose(Problem(run("guided", 0, structure), Search()))).variant]

    assert first(with_cores)[0] == "TC"
    assert "LOCAL" in first(plain)
    assert {"GROUP", "GROUPTOP"} & set(first(matmul_structure(4, 2, 1 << 16, gpu=True)))


def on_a_device_that_hates_workgroups(nest):
    return bowl(nest) * (4 if nest.workgroup > 1 else 1)


def test_guided_gives_up_a_prior_that_the_trials_contradict():
    history = run("guided", 12, matmul_structure(512, 384, 256, gpu=True), cost=on_a_device_that_hates_workgroups)
    families = [probes.family(history.scored.space.variant(trial.candidate)) for trial in history.trials[1:]]
    assert families[0] != "plain" == probes.family(history.timed[0][1])
    assert families[-6:].count("plain") >= 4


def test_a_stalled_search_looks_far_from_its_leaders():
    history = run("guided", 13, matmul_structure(512, 384, 256, gpu=True), cost=lambda nest: 100.0)
    leaders = [variant for _, variant in history.timed[:3]]
    neighbours = variants.neighbours(history.scored.space, leaders[1])
    far = (Move("UPCAST", 0, 16), Move("UPCAST", 1, 16))
    assert probes._far_from_the_leaders(Problem(history, Search()), [*leaders, far, *neighbours]) == far


def test_a_batch_holds_different_kernels_and_each_must_beat_the_first():
    history = replace(run("guided", 0, matmul_structure(1024, 1024, 1024, gpu=True)), default_s=1.0)
    offers = proposers.batch(guided.propose, Problem(history, Search()), 4)
    assert len({history.scored.space.nest_of(offer.candidate) for offer in offers}) == 4
    assert offers[0].promise > 2 * offers[1].promise


def test_a_background_process_proposes_what_this_one_would():
    problem = Problem(run("guided", 3), Search())
    with proposers.Proposers(1) as background:
        found = background.ask(guided.propose, problem, 3).result(60)
    assert [each.candidate for each in found] == [e.candidate for e in proposers.batch(guided.propose, problem, 3)]
