"""The strategies on made-up landscapes with a known optimum."""

import math
from dataclasses import replace

import pytest

from autotune import search
from autotune.learn.model import History, Landscape
from autotune.learn.space import Move
from autotune.search import guided, mcts, tiles, transfer
from autotune.search.problem import Problem, leader
from autotune.types import STRATEGIES, Access, Anatomy, Axis, Opt, Outcome, Search, Trial


def matmul_anatomy(rows=64, columns=96, inner=256, gpu=False):
    kinds = ("GLOBAL", "GLOBAL", "REDUCE") if gpu else ("WEAK", "WEAK", "REDUCE")
    axes = tuple(Axis(size, kind, at, size) for at, (size, kind) in enumerate(zip((rows, columns, inner), kinds)))
    strides = [(columns, 1, 0), (inner, 0, 1), (0, inner, 1)]
    accesses = tuple(Access(each, 4, not at, bool(at), (False,) * 3) for at, each in enumerate(strides))
    return Anatomy(axes, accesses, 2, 0, 2.0 * rows * columns * inner, has_local=gpu)


def bowl(nest):
    """Fastest with an 8 by 3 tile and an unroll of 2, which no prior favours."""
    wanted = {("UPCAST", 0): 8, ("UPCAST", 1): 3, ("UNROLL", 2): 2}
    sizes = {key: math.prod(lo.size for lo in nest.loops if (lo.kind, lo.origin) == key) for key in wanted}
    return 1 + 0.4 * sum(abs(math.log(sizes[key] / wanted[key])) for key in wanted)


def run(name, steps, anatomy=None, trials=None, relatives=(), cost=bowl, **how):
    landscape, how = Landscape(anatomy or matmul_anatomy()), Search(name, **how)
    space, trials = landscape.space, list(trials or [Trial((), Outcome.TIMED, 1.0)])
    for _ in range(steps):
        proposal = next(search.load(name)(Problem(History(landscape, trials, 1e-3), how, relatives)), None)
        if proposal is None:
            break
        ratio = cost(space.nest(proposal.plan)) / bowl(space.nest(()))
        outcome = Outcome.TIMED if math.isfinite(ratio) else Outcome.CRASHED
        trials.append(Trial(space.opts(proposal.plan), outcome, ratio, search=how.key))
    return History(landscape, trials, 1e-3)


def best(history):
    space = history.landscape.space
    return bowl(space.nest(space.plan(leader(history.trials).opts)))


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
    space = whole.landscape.space
    assert len({space.nest(space.plan(trial.opts)) for trial in whole.trials}) == 17


@pytest.mark.parametrize("name", STRATEGIES)
def test_failures_do_not_stop_it(name):
    history = run(name, 60, cost=lambda nest: math.inf if nest.product("UPCAST") > 6 else bowl(nest))
    failed = [trial.outcome is Outcome.CRASHED for trial in history.trials]
    assert len(failed) == 61 and not all(failed[failed.index(True) :])
    assert leader(history.trials).ratio < 1


@pytest.mark.parametrize("name", STRATEGIES)
def test_it_runs_out_on_a_kernel_with_nothing_to_tune(name):
    scalar = Anatomy((), (Access((), 4, True, False, ()),))
    assert len(run(name, 5, scalar).trials) == 1


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_pending_candidate_is_not_proposed_again(name):
    problem = Problem(run(name, 3), Search(name))
    first = problem.space.opts(next(search.load(name)(problem)).plan)
    assert problem.space.opts(next(search.load(name)(replace(problem, pending=[first]))).plan) != first


def test_a_wider_beam_tries_more_and_rollouts_bound_mcts():
    assert len(run("beam", 999, beam_width=1).trials) < len(run("beam", 999, beam_width=3).trials) < 999
    assert len(run("mcts", 999, rollouts=12).trials) == 13


def test_mcts_gives_equal_kernels_one_node():
    history, moves = run("mcts", 0), (Move("UPCAST", 0, 4), Move("UNROLL", 2, 2))
    space = history.landscape.space
    history.trials.append(Trial(space.opts(moves), Outcome.TIMED, 0.5))
    assert mcts.build_tree(Problem(history, Search("mcts")))[space.nest(moves[::-1])].visits == 1


@pytest.mark.parametrize("same_target", [True, False])
def test_a_relative_s_winner_is_tried_first(same_target):
    relative = replace(run("beam", 200, matmul_anatomy(rows=32)), same_target=same_target)
    assert best(run("guided", 1, relatives=[relative])) == 1 < best(run("guided", 3))


def test_a_winner_is_refitted_to_amounts_that_divide_the_new_shape():
    source, target = Landscape(matmul_anatomy()), Landscape(matmul_anatomy(rows=14, columns=50))
    plan = (Move("UPCAST", 0, 8), Move("UPCAST", 1, 6), Move("LOCAL", 0, 4))
    assert transfer.refit(plan, source, target) == (Move("UPCAST", 0, 7), Move("UPCAST", 1, 5))


def test_descent_can_change_or_drop_an_earlier_opt():
    first, second = Move("UPCAST", 0, 4), Move("UPCAST", 1, 3)
    near = tiles.neighbours(Landscape(matmul_anatomy()).space, (first, second))
    assert {(Move("UPCAST", 0, 8), second), (second,), (first,)} <= set(near)


def test_on_a_gpu_it_starts_with_tensor_cores_or_else_with_a_workgroup():
    plain = matmul_anatomy(1024, 1024, 1024, gpu=True)
    left = [Axis(64, "GLOBAL", 0, 64), Axis(64, "GLOBAL", 1, 64), Axis(32, "WARP", -1, 32), Axis(64, "REDUCE", 2, 64)]
    with_cores = replace(plain, tensor_cores=((Opt("TC", 0, (-1, 2, 1)), tuple(left)),))

    def first(anatomy):
        return [move.op for move in next(guided.propose(Problem(run("guided", 0, anatomy), Search()))).plan]

    assert first(with_cores)[0] == "TC"
    assert "LOCAL" in first(plain)
    assert {"GROUP", "GROUPTOP"} & set(first(matmul_anatomy(4, 2, 1 << 16, gpu=True)))
