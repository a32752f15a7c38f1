import math
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from autotune.tune.search import actions
from tests.support import all_trials, program

ID = "autotune.learn.env:autotune/KernelOpt-v0"


def upcast(axis, amount):
    return actions.WHOLE_ACTIONS + axis * len(actions.SPLITS) + actions.SPLITS.index(("UPCAST", amount))


@pytest.mark.filterwarnings("error::UserWarning")
def test_it_passes_gymnasium_s_check(server, shared_measurers):
    with gymnasium.make(ID, workload="dummy", device="CPU") as env:
        check_env(env.unwrapped)


def test_rewards_are_measured_once_and_add_up_to_the_log_speed_up(store, shared_measurers):
    def play():
        with gymnasium.make(ID, workload="dummy", device="CPU", max_steps=4) as env:
            observation, info = env.reset()
            assert "tinygrad's default" in env.render() and not info["action_mask"][upcast(0, 7)]
            unchanged, penalty, *ended, info = env.step(upcast(0, 7))
            assert np.array_equal(unchanged, observation)
            assert (penalty < 0, ended, info["opts"]) == (True, [False, False], "none")
            steps = [env.step(action) for action in (upcast(0, 4), upcast(1, 8), actions.STOP)]
            assert [step[2] for step in steps] == [False, False, True]
            assert all(text in env.render() for text in ("matmul", "UPCAST(0,4) UPCAST(1,8)", "void r_"))
            return [step[1] for step in steps]

    rewards = play()
    trials = all_trials(store)
    assert len(trials) == 3 and sum(rewards) == pytest.approx(-math.log(trials[-1].ratio))
    assert play() == rewards and all_trials(store) == trials


def test_episodes_go_through_the_workload_and_the_cost_model_times_only_defaults(store, shared_measurers):
    with gymnasium.make(ID, workload=program("layer.py"), max_steps=1, cost_model=True) as env:
        kernels = []
        for _ in range(4):
            kernels.append(env.reset()[1]["kernel"])
            _, reward, terminated, truncated, info = env.step(upcast(0, 2))
            assert (reward != 0, terminated, truncated, info["outcome"]) == (True, False, True, "predicted")
    assert kernels[0] != kernels[1] and kernels[:2] == kernels[2:]
    assert len(all_trials(store)) == 2


def test_a_worker_s_strategy_loads_neither_gymnasium_nor_tinygrad(cli):
    check = "import sys, autotune.worker, autotune.tune.search.rl\n"
    check += "sys.exit(bool({'gymnasium', 'tinygrad'} & set(sys.modules)))"
    cli("run", "--", sys.executable, "-c", check)
