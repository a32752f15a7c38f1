"""The strategies. A new one is a module with a `propose` function, a line here, and its name in STRATEGIES."""

from __future__ import annotations

from autotune.errors import FormatError
from autotune.tune.search import beam, guided, mcts, random, rl
from autotune.tune.search.problem import Strategy

_STRATEGIES: dict[str, Strategy] = {
    "guided": guided.propose,
    "beam": beam.propose,
    "mcts": mcts.propose,
    "rl": rl.propose,
    "random": random.propose,
}


def load(name: str, checkpoint: bytes = b"") -> Strategy:
    if name not in _STRATEGIES:
        raise FormatError(f"this worker does not have the strategy {name!r}; upgrade it")
    return rl.with_checkpoint(checkpoint) if name == "rl" and checkpoint else _STRATEGIES[name]


def caution(name: str, checkpoint: bytes, device: str) -> str:
    """What whoever runs this strategy on this kind of device should be told, if anything."""
    return rl.caution(checkpoint, device) if name == "rl" else ""
