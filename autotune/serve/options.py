"""The switches of `autotune run` and `enable`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

RELAY_VARIABLE, CAPTURE_VARIABLE = "AUTOTUNE_RUN_RELAY", "AUTOTUNE_CAPTURE_RELAY"
ONLY_A_FILE = "a store file takes the place of Redis, so it goes with neither a URL nor submitting misses"
_VARIABLES = ("AUTOTUNE_RUN_SUBMITS_MISSES", "AUTOTUNE_RUN_LIVE", "AUTOTUNE_RUN_NEARBY", "AUTOTUNE_RUN_EXACT")


class Options(NamedTuple):
    submit_misses: bool = False
    live: bool = False
    nearby: bool = False
    exact: bool = False

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> Options:
        return cls(*(name in environment for name in _VARIABLES))

    @property
    def environment(self) -> dict[str, str]:
        """How `autotune run` passes them to its program."""
        return {name: "1" for name, is_on in zip(_VARIABLES, self) if is_on}

    def joined(self, *others: Options) -> Options:
        """Each switch is on if it is on in any of them."""
        return Options(*map(any, zip(self, *others)))
