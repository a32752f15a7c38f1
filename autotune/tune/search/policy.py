"""A trained policy: its checkpoint, and its network in numpy, so that running it needs no device and no Gymnasium."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib import resources
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from autotune.db.migrations import names as earlier_names
from autotune.errors import FormatError, one_line
from autotune.tune.search import actions
from autotune.tune.search.actions import Observer, View
from autotune.tune.space.moves import Variant

FORMAT_VERSION = 1
SHIPPED_FILE = "cpu_policy.safetensors"
MOST_BYTES = 32 << 20  # it travels through Redis
_NAME = "the checkpoint"


@dataclass(frozen=True)
class Origin:
    """What a policy was trained on."""

    device: str
    target: str
    training_set: tuple[str, ...]  # the workloads' names
    kernels: tuple[str, ...]  # the first characters of each key

    def holds(self, kernel: str) -> bool:
        return kernel.startswith(self.kernels)


@dataclass(frozen=True)
class Point:
    """One iteration on the learning curve."""

    iteration: int
    episodes: int
    real_trials: int
    speedup: float  # the geometric mean over sampled episodes, measured where a trial exists and else predicted
    entropy: float
    loss: float


@dataclass(frozen=True)
class Step:
    view: View
    action: int
    log_probability: float
    value: float


@dataclass(frozen=True, eq=False)
class Policy:
    layers: tuple[int, ...]
    depth: int  # the most opts in an episode
    tensors: Mapping[str, np.ndarray]  # the network's, and under "adam." the optimizer's
    origin: Origin
    curve: tuple[Point, ...] = field(default=(), repr=False)

    def __call__(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Logits and values, as `ppo.Network` gives them."""
        count, (whole, rest) = len(observations), np.split(observations, [actions.WHOLE_FEATURES], axis=1)
        rows = rest.reshape(count, actions.AXES, actions.AXIS_FEATURES)
        present = rows[:, :, :1]
        for index in range(len(self.layers)):
            shared = self._linear(f"shared.{index}", whole)[:, None]
            rows = np.maximum(0, self._linear(f"own.{index}", rows) + shared) * present
            whole = rows.sum(1) / 4
        heads = self._linear("whole_head", whole)
        splits = self._linear("axis_head", rows).reshape(count, -1)
        return np.concatenate([heads[:, 1:], splits], axis=1), heads[:, 0]

    def roll_out(
        self, observers: Sequence[Observer], rng: np.random.Generator | None = None, temperature: float = 1.0
    ) -> tuple[list[Variant], list[list[Step]]]:
        """One episode on each, all in step. With no `rng`, greedily."""
        variants: list[Variant] = [() for _ in observers]
        steps: list[list[Step]] = [[] for _ in observers]
        playing = list(range(len(observers)))
        while playing := [at for at in playing if len(variants[at]) == len(steps[at]) < self.depth]:
            views = [observers[at].view(variants[at]) for at in playing]
            logits, values = self(np.stack([view.observation for view in views]))
            logits = np.where([view.mask for view in views], logits / temperature, -np.inf)
            logits -= logits.max(1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(1, keepdims=True))
            chosen = (logits if rng is None else logits + rng.gumbel(size=logits.shape)).argmax(1).tolist()
            for at, view, action, row, value in zip(playing, views, chosen, logits, values):
                steps[at].append(Step(view, action, row[action], value))
                if action != actions.STOP:
                    variants[at] += (observers[at].move(action),)
        return variants, steps

    def to_bytes(self) -> bytes:
        described = {"format": FORMAT_VERSION, "feature_version": actions.VERSION, **asdict(self.origin)}
        described["naming"] = earlier_names.NAMING_VERSION
        described |= {"layers": self.layers, "depth": self.depth, "curve": [asdict(point) for point in self.curve]}
        return safetensors.numpy.save(dict(self.tensors), {name: json.dumps(each) for name, each in described.items()})

    def _linear(self, name: str, x: np.ndarray) -> np.ndarray:
        flat = x.reshape(-1, x.shape[-1]) @ self.tensors[f"{name}.weight"].T + self.tensors[f"{name}.bias"]
        return flat.reshape(*x.shape[:-1], -1)


def shapes(layers: Sequence[int]) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each linear layer. A hidden layer mixes an axis's own row with the sum of them all."""
    found = {"whole_head": (layers[-1], 1 + actions.WHOLE_ACTIONS), "axis_head": (layers[-1], len(actions.SPLITS))}
    for index, width in enumerate(layers):
        found[f"own.{index}"] = layers[index - 1] if index else actions.AXIS_FEATURES, width
        found[f"shared.{index}"] = layers[index - 1] if index else actions.WHOLE_FEATURES, width
    return found


def read_file(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    try:
        load(data or b"\0")  # an empty file must not stand for the shipped policy
    except FormatError as error:
        raise FormatError(str(error).replace(_NAME, str(path), 1)) from None
    return earlier_names.in_checkpoint(data)


@functools.lru_cache(maxsize=4)
def load(data: bytes = b"") -> Policy:
    """With no data, the shipped one."""
    data = data or resources.files(__package__).joinpath(SHIPPED_FILE).read_bytes()
    if len(data) > MOST_BYTES:
        raise FormatError(f"{_NAME} is too large for a policy: the limit is {MOST_BYTES >> 20} MB")
    try:
        tensors = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise FormatError(f"{_NAME} is not a whole safetensors file: {one_line(error)}") from None
    # The library gives the metadata of a file, but not of bytes.
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    if "feature_version" not in metadata:
        raise FormatError(f"{_NAME} is not a policy of `autotune policy train`: it has no feature version")
    try:
        return _checked({key: json.loads(text) for key, text in metadata.items()}, tensors)
    except (KeyError, TypeError, ValueError, IndexError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise FormatError(f"{_NAME} does not fit: {reason}") from None


def _checked(described: dict, tensors: dict[str, np.ndarray]) -> Policy:
    for key, ours in (("format", FORMAT_VERSION), ("feature_version", actions.VERSION)):
        if described[key] != ours:
            raise ValueError(f"its {key.replace('_', ' ')} is {described[key]} and this autotune reads {ours}")
    layers, depth = tuple(map(int, described["layers"])), int(described["depth"])
    for layer, (inputs, outputs) in shapes(layers).items():
        for key, shape in ((f"{layer}.weight", (outputs, inputs)), (f"{layer}.bias", (outputs,))):
            if tensors[key].shape != shape:
                raise ValueError(f"{key} has the shape {tensors[key].shape}, not {shape}")
    for key, tensor in tensors.items():
        if tensor.dtype != np.float32 or not np.isfinite(tensor).all():
            raise ValueError(f"{key} does not hold finite float32 numbers")
    names, kernels = (tuple(map(str, described[key])) for key in ("training_set", "kernels"))
    origin = Origin(str(described["device"]), str(described["target"]), names, kernels)
    return Policy(layers, depth, tensors, origin, tuple(Point(**point) for point in described["curve"]))
