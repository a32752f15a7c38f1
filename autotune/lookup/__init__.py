"""The compile-time read. It never raises into the user's program, and imports neither rq nor the search."""

from __future__ import annotations

import atexit
import contextlib
import os
from typing import TYPE_CHECKING

from autotune.compiler import version
from autotune.errors import AutotuneError

if TYPE_CHECKING:
    from autotune.lookup.misses import Submitter

RELAY_VARIABLE, MISSES_VARIABLE = "AUTOTUNE_RUN_RELAY", "AUTOTUNE_RUN_SUBMITS_MISSES"
_undo = contextlib.ExitStack()


def enable(url: str | None = None, *, store: str | os.PathLike[str] | None = None, submit_misses: bool = False) -> None:
    """Make tinygrad compile with the stored opts from now on. A TinyJit that has already captured keeps its own.

    Records come from the Redis at `url` (by default AUTOTUNE_REDIS_URL, or the embedded one), or from `store`, a
    file of `autotune store export`. With `submit_misses`, kernels that have no record are sent to the fleet.
    If anything is wrong, it logs one warning to the "autotune" logger and tinygrad goes on with its defaults.
    """
    import logging

    def warn(problem: object) -> None:
        logging.getLogger("autotune").warning("autotune: %s", problem)

    try:
        version.require_supported()
        disable()
        from autotune.lookup.client import Client
        from autotune.lookup.resolver import Resolver

        if url is None and store is None and RELAY_VARIABLE in os.environ:
            attach(Client(os.environ[RELAY_VARIABLE]), submit_misses or MISSES_VARIABLE in os.environ)
        else:
            resolver = Resolver(url, store, submit_misses, warn)
            _undo.callback(resolver.close)
            attach(resolver, submit_misses)
    except AutotuneError as error:
        warn(error)


def disable() -> None:
    """Give tinygrad its own choice of opts back."""
    if RELAY_VARIABLE in os.environ:
        import tinygrad  # noqa: F401 - under `autotune run` this import attaches the hook, which must come first
    _undo.close()


def attach(source: Submitter, submit_misses: bool) -> None:
    from autotune.compiler import hook, origins

    _undo.callback(hook.uninstall)
    _undo.callback(origins.stop_recording)
    origins.start_recording()
    if submit_misses:
        from autotune.lookup.misses import Misses

        hook.install(_undo.enter_context(contextlib.closing(Misses(source))))
    else:
        hook.install(source)


atexit.register(_undo.close)
