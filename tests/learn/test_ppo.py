"""PPO on a made-up kernel with a known optimum, and the checkpoints that it writes."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from tinygrad import Tensor

from autotune.errors import FormatError
from autotune.learn.ppo import Trainer
from autotune.learn.ppo_settings import Settings
from autotune.model.submission import Search
from autotune.tune.search import actions, policy, strategies
from autotune.tune.search.actions import Observer
from autotune.tune.search.problem import Problem
from autotune.tune.space.moves import Space
from tests.made_up_kernels import bowl, matmul_structure, run

STRUCTURE = matmul_structure()
OBSERVER, SPACE = Observer(STRUCTURE), Space(STRUCTURE)
SETTINGS = Settings(
    (32, 32), learning_rate=0.01, iterations=40, batch_size=128, minibatch_size=128, entropy=0.01, depth=4
)
ORIGIN = policy.Origin("CPU", "a made-up CPU", ("a bowl",), ("0123456789ab",))


def price(_iteration, _kernels, variants):
    return -np.log([bowl(SPACE.nest(variant)) for variant in variants]), 0


def greedy(trained):
    return bowl(SPACE.nest(trained.roll_out([OBSERVER])[0][0]))


@pytest.fixture(scope="module")
def training(no_opts):
    trainer = Trainer(SETTINGS, ORIGIN)
    return trainer, [trainer.policy, *trainer.train([OBSERVER], price)]


@pytest.mark.slow
def test_it_reaches_an_optimum_that_the_untrained_policy_misses(training):
    untrained, *_, trained = training[1]
    assert greedy(untrained) > 1.3
    assert greedy(trained) == 1
    assert trained.curve[-1].speedup > 1.5 * trained.curve[0].speedup


@pytest.mark.slow
def test_a_resumed_run_goes_on_as_the_first_did(training):
    before, after = training[1][5:7]
    resumed = next(Trainer(SETTINGS, ORIGIN, policy.load(before.to_bytes())).train([OBSERVER], price))
    assert resumed.curve == after.curve
    for name, tensor in after.tensors.items():
        np.testing.assert_allclose(resumed.tensors[name], tensor, atol=1e-6)


@pytest.mark.slow
def test_a_worker_s_numpy_network_is_the_one_that_was_trained(training):
    trainer, observations = training[0], np.random.default_rng(0).normal(size=(3, actions.FEATURES)).astype("float32")
    for ours, theirs in zip(trainer.policy(observations), trainer.network(Tensor(observations)), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_the_strategy_tries_the_greedy_rollout_first_and_then_others(training):
    proposals = strategies.load("rl", training[1][-1].to_bytes())(Problem(run("rl", 0), Search("rl")))
    first, *later = (bowl(SPACE.nest(next(proposals).variant)) for _ in range(4))
    assert first == 1 < min(later)


def test_the_mask_is_exactly_the_legal_actions():
    structure = matmul_structure(14, 96, 250, gpu=True)
    observer, space = Observer(structure), Space(structure)
    for variant in ((), (observer.move(actions.WHOLE_ACTIONS),)):
        table = range(1, actions.WHOLE_ACTIONS + 3 * len(actions.SPLITS))
        legal = [actions.STOP, *(action for action in table if space.nest((*variant, observer.move(action))))]
        assert np.flatnonzero(observer.view(variant).mask).tolist() == legal


@pytest.mark.slow
def test_a_checkpoint_that_does_not_fit_is_refused_with_the_reason(training):
    trained = training[1][-1]
    data = trained.to_bytes()
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    assert (json.loads(metadata["target"]), json.loads(metadata["training_set"])) == ("a made-up CPU", ["a bowl"])

    def saved(tensors=trained.tensors, **changes):
        return safetensors.numpy.save(tensors, metadata | changes)

    cases = {
        "not a whole safetensors file": data[:-1],
        "no feature version": safetensors.numpy.save(trained.tensors),
        "feature version is 99": saved(feature_version="99"),
        "format is 2": saved(format="2"),
        "has the shape": replace(trained, layers=(32, 16)).to_bytes(),
        "lacks 'axis_head.bias'": saved({k: v for k, v in trained.tensors.items() if k != "axis_head.bias"}),
        "finite": saved({name: tensor * np.nan for name, tensor in trained.tensors.items()}),
    }
    for reason, bad in cases.items():
        with pytest.raises(FormatError, match=reason):
            policy.load(bad)


def test_the_shipped_policy_is_small_and_had_real_trials():
    assert len(policy.load().to_bytes()) < 2e6
    assert policy.load().curve[-1].real_trials > 1000
