"""tinygrad's own beam cache. Records written there let stock BEAM hit with autotune not installed."""

from __future__ import annotations

import itertools
import pickle
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from tinygrad import Device
from tinygrad.codegen.opt import KernelOptError
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.helpers import CACHEDB, VERSION, Context, db_connection, diskcache_put
from tinygrad.helpers import Target as NativeTarget
from tinygrad.renderer import Renderer

from autotune.compiler.codegen import unguarded
from autotune.compiler.kernel import codec, flags, inspection
from autotune.compiler.opts import apply, from_native, is_outer_loop
from autotune.model.candidate import Opts
from autotune.model.kernel import Kernel
from autotune.model.target import Target

PATH = CACHEDB
_TABLE = f"beam_search_{VERSION}"
_MOST_CARDS = 16


def put(device: str, kernel: Kernel, target: Target, opts: Opts, beam: int) -> bool:
    """Write a kernel's rows. If the opts are illegal on this host, return False: stock tinygrad would raise on them."""
    renderer = Device[device].renderer
    with flags.applied(target.flags), Context(CACHELEVEL=1):
        bare = _as_searched(kernel, device, renderer, beam)
        state = bare.copy()
        for at, opt in enumerate(opts, start=1):
            try:
                apply(state, opt)
            except KernelOptError:
                if at < len(opts) or not is_outer_loop(
                    opt
                ):  # a final outer loop too wide for this host is just left off
                    return False
        for estimate in (True, False):  # the program's BEAM_ESTIMATE
            key = {"ast": bare.ast.key, "amt": beam, "allow_test_size": estimate, "device": renderer.target.device}
            diskcache_put("beam_search", key | {"suffix": renderer.suffix}, state.applied_opts)
    return True


def put_if_safe(device: str, kernel: Kernel, target: Target, opts: Opts, beam: int) -> tuple[bool, str]:
    """Whether the opts were written, and why not if they need autotune's hook.

    The default's are then written in their place. What BEAM found by itself would be no safer.
    """
    ast, renderer = codec.decode(kernel, device), Device[device].renderer
    with flags.applied(target.flags):
        default = unguarded.default_opts(ast, renderer)
        fault = "" if opts == default else unguarded.why_unsafe(ast, opts, renderer)
    is_written = put(device, kernel, target, default if fault else opts, beam)
    return is_written and not fault, fault


class _Row(NamedTuple):
    id: int
    ast: bytes
    beam: int


class Rows:
    """The cache's rows as they are now. Nothing in a row says who wrote it, so ours are known by their opts."""

    def __init__(self) -> None:
        self._db = db_connection()
        self._rows: defaultdict[tuple[str, Opts], list[_Row]] = defaultdict(list)
        if self._db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (_TABLE,)).fetchone():
            for *row, device, opts in self._db.execute(f"SELECT rowid, ast, amt, device, val FROM {_TABLE}"):
                self._rows[device, from_native(pickle.loads(opts))].append(_Row(*row))  # as tinygrad reads it

    def may_hold(self, target: Target, opts: Opts) -> bool:
        """Whether any kernel's row has these opts."""
        return bool(self._with_opts(target, opts))

    def remove(self, kernel: Kernel, target: Target, opts: Opts) -> int:
        """Delete this kernel's rows that hold these opts, for any beam width and GPU. It opens no device."""
        rows, asts = self._with_opts(target, opts), set()
        devices = [target.device, *(f"{target.device}:{index}" for index in range(1, _MOST_CARDS))]
        renderer = Renderer(NativeTarget(target.device))
        with flags.applied(target.flags):
            # All that the key takes from the renderer is whether it has local axes.
            for beam, device, renderer.has_local in itertools.product({r.beam for r in rows}, devices, (True, False)):
                asts.add(_as_searched(kernel, device, renderer, beam).ast.key)
        with self._db:
            ours = [(row.id,) for row in rows if row.ast in asts]
            return self._db.executemany(f"DELETE FROM {_TABLE} WHERE rowid = ?", ours).rowcount if ours else 0

    def _with_opts(self, target: Target, opts: Opts) -> list[_Row]:
        written = [opts, opts[:-1]] if opts and is_outer_loop(opts[-1]) else [opts]  # `put` may drop the last
        return [row for each in written for row in self._rows[target.device, each]]


def _as_searched(kernel: Kernel, device: str, renderer: Renderer, beam: int) -> Scheduler:
    """The cache is keyed by the AST as the search sees it, with the device's name and the beam width inside."""
    ast = codec.decode(kernel, device)
    return inspection.scheduler(ast.replace(arg=replace(ast.arg, beam=beam)), renderer)
