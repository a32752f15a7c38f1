"""Carry `enable` into the children that `multiprocessing` spawns. They ask their parent, as under `autotune run`.

Every new Process copies its parent's `_config`, which is pickled for a spawned child. So an object in there learns when
one starts, and is unpickled in it before its work begins. The environment is left alone.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import sys
import threading
import traceback
from typing import TYPE_CHECKING, Any

from autotune.serve import attachment
from autotune.serve.options import RELAY_VARIABLE, Options

if TYPE_CHECKING:
    from autotune.system.relay import Relay

_KEY = "autotune"
_relays: dict[int, Relay] = {}  # by process, since a fork has none of its parent's threads
_opening = threading.Lock()
_inherited: tuple[str, Options, dict[str, Options], int | None] | None = None  # until this child imports tinygrad


class _Heirloom:
    def __reduce__(self) -> tuple[Any, ...]:
        here = attachment.current
        with contextlib.suppress(OSError):  # with no folder for a socket, the child runs on tinygrad's defaults
            if here.is_on and not _is_tinygrad_s_own_child():
                return _inherit, (_address(), here.options, here.files, here.threads)
            if _inherited:
                return _inherit, _inherited
        return tuple, ()


def reach_children() -> None:
    _config()[_KEY] = _Heirloom()


def stop() -> None:
    global _inherited
    _inherited = None
    _config().pop(_KEY, None)
    if relay := _relays.pop(os.getpid(), None):
        relay.__exit__()


def _config() -> dict[str, Any]:
    return getattr(multiprocessing.current_process(), "_config", {})


def _is_tinygrad_s_own_child() -> bool:
    """Its compile pool looks nothing up."""
    return any(frame.f_globals.get("__name__") == "tinygrad.engine.worker" for frame, _ in traceback.walk_stack(None))


def _address() -> str:
    """Where a child asks. This process starts to answer only once it has such a child."""
    from multiprocessing.util import Finalize

    from autotune.serve import requests
    from autotune.serve.client import Client
    from autotune.system.relay import Relay

    if isinstance(source := attachment.current.source, Client):
        return source.address

    def answer(request: list[Any]) -> Any:
        source = attachment.current.source
        return None if source is None or isinstance(source, Client) else requests.answer(source, *request)

    with _opening:
        if os.getpid() not in _relays:
            _relays[os.getpid()] = Relay(RELAY_VARIABLE, answer)
            # At exit, multiprocessing waits for the children. They must be answered until then.
            atexit.unregister(attachment.current.close)
            Finalize(None, _close, exitpriority=-1)
    return _relays[os.getpid()].environment()[RELAY_VARIABLE]


def _close() -> None:
    stop()
    attachment.current.close()


def _inherit(address: str, options: Options, files: dict[str, Options], threads: int | None) -> _Heirloom:
    """In the child. It may set tinygrad's variables before importing it, or never import it."""
    global _inherited
    _inherited = address, options, files, threads
    if "tinygrad" in sys.modules:
        _attach()
    else:
        from autotune.serve.boot.sitecustomize import TinygradFinder

        sys.meta_path.insert(0, TinygradFinder(_attach))
    return _Heirloom()


def _attach() -> None:
    if _inherited:
        address, options, files, attachment.current.threads = _inherited
        attachment.start(address, options)
        attachment.current.files |= files  # the parent has read them. They are kept for a change of source
