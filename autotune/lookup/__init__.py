"""The compile-time read. It never raises into the user's program, and imports neither rq nor the search."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from autotune import settings
from autotune.compiler import llm_app, version
from autotune.errors import AutotuneError, UsageError
from autotune.system.cores import usable_cores

if TYPE_CHECKING:
    from autotune.lookup.client import Client
    from autotune.lookup.resolver import Resolver

RELAY_VARIABLE = "AUTOTUNE_RUN_RELAY"
_OPTION_VARIABLES = ("AUTOTUNE_RUN_SUBMITS_MISSES", "AUTOTUNE_RUN_LIVE", "AUTOTUNE_RUN_NEARBY")
_undo = contextlib.ExitStack()
_latest_stats: Callable[[], dict[str, Any] | None] | None = None


class Options(NamedTuple):
    submit_misses: bool = False
    live: bool = False
    nearby: bool = False

    @property
    def environment(self) -> dict[str, str]:
        """How `autotune run` passes them to its program."""
        return {name: "1" for name, is_on in zip(_OPTION_VARIABLES, self) if is_on}

    def with_those_of(self, environment: Mapping[str, str]) -> Options:
        return Options(*(is_on or name in environment for name, is_on in zip(_OPTION_VARIABLES, self)))


def enable(
    url: str | None = None,
    *,
    store: str | os.PathLike[str] | None = None,
    submit_misses: bool = False,
    live: bool = False,
    nearby: bool = False,
    threads: int | None = None,
) -> None:
    """Make tinygrad compile with the stored opts from now on. A TinyJit that has already captured keeps its own.

    Records come from the Redis at `url` (by default AUTOTUNE_REDIS_URL, or the embedded one), or from `store`, a
    file of `autotune store export`. With `submit_misses`, kernels that have no record are sent to the fleet.
    With `live`, new records are compiled in the background and taken up between two steps.
    With `nearby`, a kernel that has no record borrows the opts of the same layer at another size.
    CPU kernels run on `threads` threads: by default AUTOTUNE_THREADS, or every core that the process may use.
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

        options = Options(submit_misses, live, nearby)
        if url is None and store is None and RELAY_VARIABLE in os.environ:
            attach(Client(os.environ[RELAY_VARIABLE]), options.with_those_of(os.environ), threads)
        else:
            resolver = Resolver(url, store, submit_misses, warn)
            _undo.callback(resolver.close)
            attach(resolver, options, threads)
    except AutotuneError as error:
        warn(error)


def disable() -> None:
    """Give tinygrad its own choice of opts back."""
    if RELAY_VARIABLE in os.environ:
        import tinygrad  # noqa: F401 - under `autotune run` this import attaches the hook, which must come first
    _undo.close()


def stats() -> dict[str, Any]:
    """How well tuned the program has been since `enable`, in the fields of `autotune run --stats`.

    Under `autotune run` it covers all of the command's processes.
    """
    from autotune.lookup.usage import Usage

    return (_latest_stats and _latest_stats()) or Usage().stats(errors=0)


def attach(source: Client | Resolver, options: Options, threads: int | None = None) -> None:
    global _latest_stats
    from autotune.compiler.device.thread_pool import POOL
    from autotune.compiler.serving import origins
    from autotune.compiler.serving.offers import RecordSource
    from autotune.compiler.serving.steps import Steps

    POOL.warn = source.failed
    try:
        POOL.use(settings.threads(threads) or usable_cores())
    except UsageError as error:
        source.failed(f"{error}; kernels run on every core")
        POOL.use(usable_cores())
    POOL.bind_what_tinygrad_loads(_undo)
    llm_app.make_importable()
    _undo.callback(origins.stop_recording)
    origins.start_recording()
    asked: RecordSource = source
    if options.submit_misses:
        from autotune.lookup.misses import Misses

        asked = _undo.enter_context(contextlib.closing(Misses(source)))
    steps = _undo.enter_context(contextlib.closing(Steps(asked, options.nearby, options.live)))

    def report_and_ask() -> dict[str, Any] | None:
        steps.report(wait=True)
        return source.stats()

    _latest_stats = report_and_ask


atexit.register(_undo.close)
