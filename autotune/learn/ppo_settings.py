"""The settings of a training run. Each is a key of the YAML file and a flag of `autotune policy train`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


def _setting(default: Any, least: float, most: float, meaning: str) -> Any:
    return field(default=default, metadata={"least": least, "most": most, "help": meaning})


@dataclass(frozen=True)
class Settings:
    layers: tuple[int, ...] = _setting((64, 64, 64), 1, 512, "The hidden layers' widths.")
    learning_rate: float = _setting(0.002, 1e-8, 1, "Adam's at the start; it falls to a tenth.")
    iterations: int = _setting(100, 1, 100_000, "Batches of episodes in all, those of a resumed run included.")
    batch_size: int = _setting(512, 1, 1 << 16, "Episodes in an iteration.")
    minibatch_size: int = _setting(256, 1, 1 << 14, "Steps in one update.")
    group_size: int = _setting(8, 2, 1 << 10, "Episodes that play one kernel and are judged against each other.")
    epochs: int = _setting(2, 1, 100, "Passes over each batch.")
    clip: float = _setting(0.2, 0.01, 1, "How far one batch may move an action's probability.")
    entropy: float = _setting(0.02, 0, 10, "The weight of the entropy bonus at the end; it starts at five times that.")
    depth: int = _setting(6, 1, 32, "The most opts in an episode.")
    real_trials: int = _setting(200, 0, 1 << 30, "Plans to time on the device. The cost model prices the rest.")
    pretrain: float = _setting(0.25, 0, 1, "The share of the iterations that come before any real trial.")
    seed: int = _setting(0, 0, (1 << 63) - 1, "For the network and the episodes.")
    num_workers: int = _setting(0, 0, 256, "Processes that lower candidates; 0 is one for each core.")
