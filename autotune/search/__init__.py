"""The strategies. A new one is a module here with a `propose` function, and its name in `types.STRATEGIES`."""

from __future__ import annotations

import importlib

from autotune.errors import FormatError
from autotune.search.problem import Strategy
from autotune.types import STRATEGIES


def load(name: str) -> Strategy:
    if name not in STRATEGIES:
        raise FormatError(f"this worker does not have the strategy {name!r}; upgrade it")
    return importlib.import_module(f"{__name__}.{name}").propose
