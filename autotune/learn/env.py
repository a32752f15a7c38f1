"""The Gymnasium environment. An episode optimises one kernel, and episodes go through the workload in turn.

Importing this registers it: `gymnasium.make("autotune.learn.env:autotune/KernelOpt-v0", workload=...)`.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from autotune.compiler.device.devices import DeviceName
from autotune.db.connection import Connection
from autotune.errors import AutotuneError, UsageError
from autotune.learn.config import source_of
from autotune.learn.training_set import FAILED, TrainingKernel, TrainingSet, instances
from autotune.local.tune import capture_for
from autotune.model.candidate import DEFAULT, show_opts
from autotune.store import Store
from autotune.system import packages, tools
from autotune.tune.measure.measurer import Measurer, Untunable
from autotune.tune.search import actions
from autotune.tune.space.moves import Variant

try:
    import gymnasium
except ModuleNotFoundError:
    raise AutotuneError(packages.missing_extra("the environment", "gymnasium", "rl")) from None

ILLEGAL = -0.1


class KernelOpt(gymnasium.Env):
    """A reward is the gain in log speed. The first is against tinygrad's default, which stopping at once keeps."""

    metadata = {"render_modes": ["ansi", "human"], "render_fps": 1}  # noqa: RUF012 - Gymnasium's own attribute

    def __init__(
        self,
        workload: str | Sequence[str] | Mapping[str, Any] = "dummy",
        device: str | None = None,
        max_steps: int = 8,
        cost_model: bool = False,
        url: str | None = None,
        render_mode: str | None = None,
    ) -> None:
        """With `cost_model`, only each kernel's default is timed, and variants that have no trial are predicted."""
        if max_steps < 1:
            raise UsageError(f"max_steps must be at least 1, not {max_steps}")
        self.render_mode, self._max_steps, self._cost_model = render_mode, max_steps, cost_model
        largest = actions.LARGEST_FEATURE
        self.observation_space = gymnasium.spaces.Box(-largest, largest, (actions.FEATURES,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(actions.ACTIONS)
        tools.extend_path()
        source, name = source_of(workload), DeviceName.chosen(device)
        with contextlib.ExitStack() as stack:
            measurer = stack.enter_context(Measurer(name))
            self._connection = stack.enter_context(Connection(url))
            with ThreadPoolExecutor(1) as thread:  # a notebook already runs an event loop in this one
                captured = thread.submit(capture_for, measurer, source, name).result()
            self._finalizer = weakref.finalize(self, stack.pop_all().close)
        self._training_set = TrainingSet(measurer, Store(self._connection.redis))
        self._kernels = list(zip(captured.entries, instances(captured)))
        self._at, self._steps, self._gain = -1, 0, 0.0
        self._variant: Variant = ()
        self._member: TrainingKernel | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """The next kernel. A seed picks where to start, and `options={"kernel": N}` picks one outright."""
        super().reset(seed=seed)
        count, chosen = len(self._kernels), (options or {}).get("kernel")
        if chosen is not None and chosen not in range(count):
            raise UsageError(f"there is no kernel {chosen}: the workload has kernels 0 to {count - 1}")
        start = self._at + 1 if seed is None else int(self.np_random.integers(count))
        for self._at in [(start + step) % count for step in range(count)] if chosen is None else [chosen]:
            try:
                with self._connection.explained():
                    self._member = self._training_set.enter(*self._kernels[self._at])
            except Untunable as error:
                reason = error
            else:
                self._variant, self._steps, self._gain = (), 0, 0.0
                return self._observation(), self._info()
        raise AutotuneError(f"no kernel can be timed; the last was {reason}")

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        """An illegal action, or an opt that turns out wrong or crashes, is penalised and changes nothing."""
        member, action, reward, outcome = self._playing, int(action), 0.0, "stopped"
        self._steps += 1
        if not (0 <= action < actions.ACTIONS and self.action_masks()[action]):
            reward, outcome = ILLEGAL, "illegal"
        elif action != actions.STOP:
            variant = (*self._variant, member.observer.move(action))
            if not self._cost_model:
                with self._connection.explained():
                    self._training_set.measure([(member, variant)])
            [measured] = member.measured([variant])
            if measured == FAILED:
                reward, outcome = FAILED, "failed"
            else:
                gain = float(self._training_set.price(member, [variant])[0]) if measured is None else measured
                reward, outcome = gain - self._gain, "predicted" if measured is None else "timed"
                self._variant, self._gain = variant, gain
        stopped = action == actions.STOP
        truncated = not stopped and self._steps >= self._max_steps
        return self._observation(), reward, stopped, truncated, self._info() | {"outcome": outcome}

    def action_masks(self) -> np.ndarray:
        return self._playing.observer.view(self._variant).mask.copy()

    def render(self) -> Any:
        member = self._playing
        program = self._training_set.measurer.program(
            member.instance, member.task(self._variant).candidate if self._variant else DEFAULT
        )
        opts = show_opts(program.opts) + ("" if self._variant else " (tinygrad's default)")
        text = f"// {member.entry.label} {member.entry.shape}: {np.exp(self._gain):.2f}x with {opts}\n{program.source}"
        return print(text) if self.render_mode == "human" else text

    def close(self) -> None:
        self._finalizer()

    @property
    def _playing(self) -> TrainingKernel:
        if self._member is None:
            raise gymnasium.error.ResetNeeded("call reset() first")
        return self._member

    def _observation(self) -> np.ndarray:
        return self._playing.observer.view(self._variant).observation.copy()

    def _info(self) -> dict[str, Any]:
        return {
            "action_mask": self.action_masks().astype(np.int8),  # the type that action_space.sample takes
            "kernel": self._playing.entry.kernel,
            "opts": str(self._playing.task(self._variant).candidate),
            "speedup": float(np.exp(self._gain)),
        }


gymnasium.register("autotune/KernelOpt-v0", entry_point=f"{__name__}:KernelOpt")
