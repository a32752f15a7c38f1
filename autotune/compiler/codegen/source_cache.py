"""The source of the vector kernels that this machine has used. Writing one again takes tens of milliseconds."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from pathlib import Path

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from autotune import settings
from autotune.compiler import recipes
from autotune.compiler.codegen import nans
from autotune.compiler.codegen.build import build as build_afresh
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.db import wire
from autotune.errors import FormatError
from autotune.system import cache_folder, files
from autotune.types import Candidate, Recipe, Target

MOST_BYTES = 32 << 20  # beyond this, the sources that were used longest ago are forgotten


def build(kernel: UOp, recipe: Recipe, code: str, target: Target, renderer: Renderer) -> UOp:
    """The same as `build.build`. Only source whose hash is `code`, the verified one, is kept or used."""
    # `kind_of` raises for a generator that this release has dropped, which must not live on in here.
    if recipes.kind_of(recipe).makes != "source" or recipe.parts:
        return build_afresh(kernel, Candidate.of(recipe), renderer)
    keeps_nans = nans.default_keeps_them(kernel, renderer)  # release 0.1.0 kept such kernels' source without that rule
    path = settings.home() / "sources" / (_name(kernel, recipe, code, target) + "-nans" * keeps_nans)
    with contextlib.suppress(OSError, FormatError, KeyError):
        if (kept := wire.unpack(VectorSource, path.read_bytes())).code == code:
            cache_folder.mark_used(path)
            return kept.program(kernel, renderer)
    source = recipes.written(kernel, recipe, renderer, keeps_nans)
    assert isinstance(source, VectorSource)
    if source.code == code:
        with contextlib.suppress(OSError):  # a home that cannot be written must not break the program
            files.write_atomically(path, wire.pack(source), make_folder=True)
            _tidy_once(path.parent)
    return source.program(kernel, renderer)


def _name(kernel: UOp, recipe: Recipe, code: str, target: Target) -> str:
    """It holds the kernel, so that no record can lead to another kernel's source. Its spelling is a stored format."""
    spelled = f"Recipe(kind={recipe.kind!r}, version={recipe.version}, numbers={recipe.positional}, parts=())"
    if recipe.has_tasks:  # earlier releases see only the numbers above, and could not launch this source
        spelled += " with tasks"
    return hashlib.sha256(f"({kernel.key!r}, {target.key!r}, {spelled}, {code!r})".encode()).hexdigest()[:32]


@functools.cache
def _tidy_once(folder: Path) -> None:
    """Reading a full folder takes longer than writing a source, so a process does it for its first one only."""
    cache_folder.forget_least_used(folder, MOST_BYTES)
