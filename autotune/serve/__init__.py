"""From a program's start to its kernels; hook.py shows the whole way.

It never raises into the user's program, and imports neither rq nor the search.
"""

from __future__ import annotations

import os
from typing import Any

from autotune.errors import AutotuneError, UsageError
from autotune.serve.options import ONLY_A_FILE, RELAY_VARIABLE, Options


def enable(
    url: str | None = None,
    *,
    store: str | os.PathLike[str] | None = None,
    submit_misses: bool = False,
    live: bool = False,
    nearby: bool = False,
    exact: bool = False,
    threads: int | None = None,
) -> None:
    """Make tinygrad compile with the stored opts from now on. A TinyJit that has already captured keeps its own.

    Records come from the Redis at `url` (by default AUTOTUNE_REDIS_URL, or the embedded one), or from `store`, a
    file of `autotune store export`. Each file is added to what is enabled already, and stays until `disable`.
    With `submit_misses`, kernels that have no record are sent to the fleet.
    With `live`, new records are compiled in the background and taken up between two steps.
    With `nearby`, a kernel that has no record borrows the opts of the same layer at another size.
    On a CPU, a kernel that has no record runs on an instant one. `exact` turns that off, and similar targets' records.
    CPU kernels run on `threads` threads: by default AUTOTUNE_THREADS, or every core that the process may use.
    It also holds in the processes that `multiprocessing` starts from now on.
    If anything is wrong, it logs one warning to the "autotune" logger and tinygrad goes on with its defaults.
    """
    from autotune.compiler import version
    from autotune.serve import attachment, spawning

    options = Options(submit_misses, live, nearby, exact)
    try:
        version.require_supported()
        if store is None:
            attachment.current.use_redis(url, options)
        elif url or submit_misses:
            raise UsageError(ONLY_A_FILE)
        elif not isinstance(store, str | os.PathLike):
            raise UsageError(f"store must be the path of one file, not {store!r}; call enable once for each file")
        else:
            attachment.current.add_file(os.path.abspath(store), options)
        if threads is not None:
            attachment.current.use_threads(threads)
        spawning.reach_children()
    except AutotuneError as error:
        attachment.tell(error)


def disable() -> None:
    """Give tinygrad its own choice of opts back."""
    from autotune.compiler import version
    from autotune.serve import attachment, spawning

    if RELAY_VARIABLE in os.environ:
        version.import_tinygrad()  # under `autotune run` that attaches the hook, which must come first
    spawning.stop()
    attachment.current.close()


def stats() -> dict[str, Any]:
    """How well tuned the program has been since `enable`, in the fields of `autotune run --stats`.

    It covers the children that `multiprocessing` has spawned, and under `autotune run` all of the command's processes.
    """
    from autotune.serve import attachment
    from autotune.serve.usage import Usage

    return attachment.current.stats() or Usage().stats(errors=0)
