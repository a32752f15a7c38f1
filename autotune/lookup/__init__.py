"""The compile-time read. It never raises into the user's program, and imports neither rq nor the search."""

from __future__ import annotations

import atexit
import logging
import os
from typing import TYPE_CHECKING

from autotune.compiler import version
from autotune.errors import AutotuneError

if TYPE_CHECKING:
    from autotune.lookup.resolver import Resolver

RELAY_VARIABLE = "AUTOTUNE_RUN_RELAY"
_resolver: Resolver | None = None
_hooked = False


def enable(url: str | None = None) -> None:
    """Make tinygrad compile with the stored opts from now on. Kernels that it has already JIT-captured keep theirs.

    `url` defaults to AUTOTUNE_REDIS_URL, or the embedded Redis. If anything is wrong, it logs one warning to the
    "autotune" logger and tinygrad goes on with its defaults.
    """
    global _resolver, _hooked
    disable()
    warn = logging.getLogger("autotune").warning
    try:
        version.require_supported()
        import tinygrad  # noqa: F401 - under `autotune run` this starts a hook, which ours must replace

        from autotune.compiler import hook
        from autotune.lookup.client import Client
        from autotune.lookup.resolver import Resolver

        if url is None and RELAY_VARIABLE in os.environ:
            hook.install(Client(os.environ[RELAY_VARIABLE]))
        else:
            _resolver = Resolver(url, warn=lambda problem: warn("autotune: %s", problem))
            hook.install(_resolver)
        _hooked = True
    except AutotuneError as error:
        warn("autotune: %s", error)


def disable() -> None:
    """Give tinygrad its own choice of opts back."""
    global _resolver, _hooked
    if _hooked or RELAY_VARIABLE in os.environ:
        try:
            version.require_supported()
        except AutotuneError:
            return
        import tinygrad  # noqa: F401 - as in enable()

        from autotune.compiler import hook

        hook.uninstall()
    _close()
    _resolver, _hooked = None, False


@atexit.register
def _close() -> None:
    if _resolver is not None:
        _resolver.close()
