"""What a policy sees of a kernel and what it may do: an observation, and a fixed table of actions with a mask."""

from __future__ import annotations

import functools
from math import log2, prod
from typing import NamedTuple

import numpy as np

from autotune.model.structure import KernelStructure
from autotune.tune.space import features
from autotune.tune.space.moves import LoopNest, Move, Space, Variant

VERSION = 1  # of the observation and the action table, and so of features.NAMES too; a checkpoint holds it
AXES = 8  # of a kernel with more, the policy sees the largest
_AMOUNTS = {
    "UPCAST": range(2, 17),
    "UNROLL": (2, 3, 4, 5, 6, 7, 8, 9, 12, 14, 16, 32),
    "LOCAL": (2, 3, 4, 7, 8, 16, 32, 64, 128),
    "GROUP": (4, 8, 16, 32, 64),
    "GROUPTOP": (16, 32, 64, 128, 256),
    "PADTO": (4, 8, 16, 32),
}
SPLITS = [(op, amount) for op, amounts in _AMOUNTS.items() for amount in amounts]
# The table: stop, each choice of tensor core, then SPLITS for each axis in turn.
STOP, WHOLE_ACTIONS = 0, 10
ACTIONS = WHOLE_ACTIONS + AXES * len(SPLITS)
# An observation: the kernel with its opts so far, then a row for each axis, whose first number is 1 if it exists.
WHOLE_FEATURES, AXIS_FEATURES = len(features.NAMES) + 2, 27
FEATURES = WHOLE_FEATURES + AXES * AXIS_FEATURES
LARGEST_FEATURE = 16.0

_CENTRES = {"k_work": 24, "k_reduce": 8, "a_panel": 12, "b_panel": 12, "a_streamed": 14, "b_streamed": 14}
_CENTRE = np.array([_CENTRES.get(name, 0) for name in features.NAMES])
# The compiler's release is left out: a policy trained under one would read any other as noise.
_SCALE = np.array([0 if name == "clang" else 0.25 for name in features.NAMES])


class View(NamedTuple):
    observation: np.ndarray
    mask: np.ndarray  # which actions are legal; stop always is


class Observer:
    """Turns one kernel's variants into observations, and actions into moves."""

    def __init__(self, structure: KernelStructure) -> None:
        self._structure, self._features = structure, features.Features(structure)
        largest = sorted(structure.axes, key=lambda axis: -axis.size)[:AXES]
        self._origins = sorted(axis.origin for axis in largest)
        self._moves = {1 + choice: Move("TC", choice) for choice in range(WHOLE_ACTIONS - 1)}
        splits = (Move(op, origin, amount) for origin in self._origins for op, amount in SPLITS)
        self._moves |= dict(enumerate(splits, WHOLE_ACTIONS))
        self._actions = {move: action for action, move in self._moves.items()}
        self.view = functools.lru_cache(maxsize=512)(self._view)

    def move(self, action: int) -> Move:
        return self._moves[action]

    def _view(self, variant: Variant) -> View:
        space = Space(self._structure)  # a space remembers every variant, and training visits far too many
        nest = space.nest(variant)
        assert nest is not None
        mask = np.zeros(ACTIONS, bool)
        mask[[STOP, *(self._actions[move] for move in space.moves(variant) if move in self._actions)]] = True
        whole = (np.array(self._features.of(nest)) - _CENTRE) * _SCALE
        axes = [number for origin in self._origins for number in self._axis(nest, origin)]
        observation = np.zeros(FEATURES, np.float32)
        observation[: WHOLE_FEATURES + len(axes)] = [*whole, len(variant) / 4, self._structure.has_local, *axes]
        return View(observation.clip(-LARGEST_FEATURE, LARGEST_FEATURE), mask)

    def _axis(self, nest: LoopNest, origin: int) -> list[float]:
        axes = self._structure.axes
        axis, loops = axes[origin], [loop for loop in nest.loops if loop.origin == origin]
        tiled = prod(loop.size for loop in loops if loop.kind in ("UPCAST", "UNROLL"))
        lanes = prod(loop.size for loop in loops if loop.kind in ("LOCAL", "GROUP_REDUCE"))
        left = next((loop.factor for loop in loops if loop.kind == axis.kind), 1)
        alike = [other.origin for other in axes if other.kind == axis.kind]
        row: list[float] = [
            1,
            axis.kind == "REDUCE",
            axis.symbolic,
            origin == alike[0],
            origin == alike[-1],
            tiled > 1,
            left == 1,
        ]
        row += [log2(axis.size) / 4, log2(left) / 4, min(5, log2(left & -left)) / 2, log2(tiled) / 2, log2(lanes) / 4]
        for access in (self._features.store, *self._features.operands):
            stride = access.strides[origin]
            size = stride * access.itemsize
            row += [stride == 0, stride == 1, log2(1 + size) / 8, features.alignment(size) / 8, access.masked[origin]]
        return row
