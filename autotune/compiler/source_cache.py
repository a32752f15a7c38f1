"""The source of the vector kernels that this machine has used. Writing one again takes tens of milliseconds."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from pathlib import Path

from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune import settings
from autotune.compiler import recipes, stack
from autotune.compiler.build import code_hash
from autotune.compiler.recipes.source import VectorSource
from autotune.db import wire
from autotune.errors import FormatError
from autotune.system import cache_folder, files
from autotune.types import Recipe, Target

MOST_BYTES = 32 << 20  # beyond this, the sources that were used longest ago are forgotten


def build(kernel: UOp, recipe: Recipe, code: str, target: Target, renderer: Renderer) -> UOp:
    """The same as `recipes.build`. Only source whose hash is `code`, the verified one, is kept or used."""
    recipes.kind_of(recipe)  # a generator that this release has dropped must not live on in here
    # The kernel is part of the name, so that no record can lead it to another kernel's source.
    name = hashlib.sha256(repr((kernel.key, target.key, recipe, code)).encode()).hexdigest()[:32]
    path = settings.home() / "sources" / name
    with contextlib.suppress(OSError, FormatError, KeyError):
        kept = wire.unpack(VectorSource, path.read_bytes()).program(kernel, renderer)
        if code_hash(kept) == code and stack.has_room():
            cache_folder.mark_used(path)
            return kept
    built = recipes.build(kernel, recipe, renderer)
    if built.op is Ops.PROGRAM and code_hash(built) == code:
        with contextlib.suppress(OSError):  # a home that cannot be written must not break the program
            files.write_atomically(path, wire.pack(VectorSource.of(built)), make_folder=True)
            _tidy_once(path.parent)
    return built


@functools.cache
def _tidy_once(folder: Path) -> None:
    """Reading a full folder takes longer than writing a source, so a process does it for its first one only."""
    cache_folder.forget_least_used(folder, MOST_BYTES)
