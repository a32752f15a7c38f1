"""Masked PPO, with the network in tinygrad. It trains on the CPU, between the timings and never during one.

An episode's rewards are gains in log speed, so they add up to the log speed-up of its last variant. Only that one
is priced, which saves a trial for every step before it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from tinygrad import Context, Tensor, TinyJit, nn

from autotune.errors import AutotuneError, FormatError
from autotune.learn.ppo_settings import Settings
from autotune.tune.search import actions
from autotune.tune.search.actions import Observer
from autotune.tune.search.policy import Origin, Point, Policy, Step, shapes
from autotune.tune.space.moves import Variant

# Given an iteration, and each episode's kernel and last variant: their log speed-ups, and how many real trials it made.
Price = Callable[[int, Sequence[int], Sequence[Variant]], tuple[np.ndarray, int]]
_ON_CPU = {"DEV": "CPU", "BEAM": 0, "DEFAULT_FLOAT": "float32"}
_WORST_RETURN = -1.5  # against the other episodes of its kernel; how bad a bad variant is teaches little
_VALUE_WEIGHT, _LARGEST_GRADIENT, _MASKED = 0.5, 1.0, -1e4


class Network:
    """Every axis passes through the same layers, so what is learnt of one holds in any position."""

    def __init__(self, layers: Sequence[int], rng: np.random.Generator) -> None:
        self._depth = len(layers)
        self.linears = {name: nn.Linear(*shape) for name, shape in shapes(layers).items()}
        for name, linear in self.linears.items():
            outputs, inputs = map(int, linear.weight.shape)
            spread = 0.01 if "head" in name else inputs**-0.5  # small heads make the first policy uniform
            linear.weight = Tensor(rng.normal(0, spread, (outputs, inputs)).astype(np.float32))
            linear.bias = Tensor(np.zeros(outputs, np.float32))

    def __call__(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        whole = observations[:, : actions.WHOLE_FEATURES]
        rows = observations[:, actions.WHOLE_FEATURES :].reshape(-1, actions.AXES, actions.AXIS_FEATURES)
        present = rows[:, :, :1]
        for index in range(self._depth):
            shared = self._linear(f"shared.{index}", whole).unsqueeze(1)
            rows = (self._linear(f"own.{index}", rows) + shared).relu() * present
            whole = rows.sum(1) / 4
        heads = self._linear("whole_head", whole)
        return heads[:, 1:].cat(self._linear("axis_head", rows).flatten(1), dim=1), heads[:, 0]

    def _linear(self, name: str, x: Tensor) -> Tensor:
        # Left to itself, tinygrad fuses what comes before a matmul into its inner loop.
        return self.linears[name](x.contiguous()).contiguous().contiguous_backward()


class Trainer:
    def __init__(self, settings: Settings, origin: Origin, resumed: Policy | None = None) -> None:
        self._settings = settings
        with Context(**_ON_CPU):
            self.network = Network(settings.layers, np.random.default_rng(settings.seed))
            self._tensors = nn.state.get_state_dict(self.network.linears)
            self._adam = adam = nn.optim.Adam(list(self._tensors.values()), settings.learning_rate, fused=False)
            self._tensors |= nn.state.get_state_dict([adam.b1_t, adam.b2_t, adam.m, adam.v], "adam.")
            for name, tensor in self._tensors.items():
                if resumed and getattr(resumed.tensors.get(name), "shape", None) != tensor.shape:
                    raise FormatError(f"the checkpoint cannot be resumed: its {name} is missing or has another shape")
                tensor.replace(Tensor(resumed.tensors[name].copy()) if resumed else tensor.contiguous()).realize()
            self.policy = Policy(
                settings.layers, settings.depth, self._arrays(), origin, resumed.curve if resumed else ()
            )
        self._learn = TinyJit(self._learn_from)

    def train(self, observers: Sequence[Observer], price: Price) -> Iterator[Policy]:
        """Yields the policy after each iteration that is left."""
        settings, group = self._settings, self._settings.group_size
        for iteration in range(len(self.policy.curve), settings.iterations):
            rng = np.random.default_rng([settings.seed, iteration])  # so that a resumed run goes on as the first would
            kernels = rng.integers(len(observers), size=-(-settings.batch_size // group)).repeat(group).tolist()
            variants, episodes = self.policy.roll_out([observers[kernel] for kernel in kernels], rng)
            returns, trials = price(iteration, kernels, variants)
            # Kernels differ far more than variants do, so an episode is judged against the others of its kernel.
            groups = returns.reshape(-1, group)
            centred = np.maximum(groups - np.median(groups, axis=1, keepdims=True), _WORST_RETURN).ravel()
            with Context(**_ON_CPU, TRAINING=1):
                loss, entropy = self._update(episodes, centred, 1 - iteration / settings.iterations, rng)
                tensors = self._arrays()
            if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
                raise AutotuneError(f"training diverged in iteration {iteration + 1}; lower the learning rate")
            last = self.policy.curve[-1] if iteration else Point(0, 0, 0, 1.0, 0.0, 0.0)
            totals = last.episodes + len(variants), last.real_trials + trials
            point = Point(
                iteration + 1, *totals, *(round(float(x), 4) for x in (np.exp(returns.mean()), entropy, loss))
            )
            self.policy = replace(self.policy, tensors=tensors, curve=(*self.policy.curve, point))
            yield self.policy

    def _update(
        self, episodes: Sequence[Sequence[Step]], returns: np.ndarray, left: float, rng: np.random.Generator
    ) -> tuple[float, float]:
        settings, steps = self._settings, [step for episode in episodes for step in episode]
        targets = returns.repeat([len(episode) for episode in episodes])
        columns = [
            np.stack([step.view.observation for step in steps]),
            np.stack([step.view.mask for step in steps]),
            np.array([step.action for step in steps], np.int32),
            np.array([step.log_probability for step in steps], np.float32),
            (targets - [step.value for step in steps]).astype(np.float32),
            targets.astype(np.float32),
        ]
        # It starts hotter, so that it does not settle on the first tile that works.
        entropy_weight = Tensor([settings.entropy * (1 + 4 * left**2)]).realize()
        self._adam.lr.assign(Tensor([settings.learning_rate * (0.1 + 0.9 * left)])).realize()
        size, results = settings.minibatch_size, []
        for _ in range(settings.epochs):
            # Every minibatch has the same size, since the JIT compiles for one.
            for chosen in np.resize(rng.permutation(len(steps)), (max(1, len(steps) // size), size)):
                batch = (Tensor(column[chosen]).realize() for column in columns)
                results.append(self._learn(*batch, entropy_weight).numpy())
        return tuple(np.mean(results, axis=0))

    def _learn_from(
        self,
        observations: Tensor,
        masks: Tensor,
        chosen: Tensor,
        before: Tensor,
        advantages: Tensor,
        returns: Tensor,
        entropy_weight: Tensor,
    ) -> Tensor:
        logits, values = self.network(observations)
        log_probabilities = masks.where(logits, _MASKED).contiguous().log_softmax(1).contiguous().contiguous_backward()
        ratio = ((log_probabilities * chosen.one_hot(actions.ACTIONS)).sum(1) - before).exp()
        clipped = ratio.clip(1 - self._settings.clip, 1 + self._settings.clip)
        gain = (ratio * advantages).minimum(clipped * advantages).mean()
        entropy = -(log_probabilities.exp() * log_probabilities).sum(1).mean()
        loss = -gain + _VALUE_WEIGHT * (values - returns).square().mean() - entropy_weight.sum() * entropy

        parameters = self._adam.params
        gradients = [gradient.contiguous() for gradient in loss.gradient(*parameters)]
        norm = Tensor.stack(*(gradient.square().sum() for gradient in gradients)).sum().sqrt()
        scale = (_LARGEST_GRADIENT / (norm + 1e-6)).minimum(1).contiguous()
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient * scale
        result = Tensor.stack(loss, entropy).contiguous()
        return result.realize(*self._adam.schedule_step())

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy().copy() for name, tensor in self._tensors.items()}
