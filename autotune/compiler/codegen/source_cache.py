"""The source of the vector kernels that this machine has used. Writing one again takes tens of milliseconds."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from autotune import settings
from autotune.compiler import recipes, version
from autotune.compiler.codegen import nans
from autotune.compiler.codegen.build import build as build_afresh
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.db import wire
from autotune.errors import FormatError
from autotune.model.candidate import Candidate, Recipe
from autotune.model.target import Target
from autotune.model.text import digest
from autotune.system import cache_folder, files

MOST_BYTES = 32 << 20  # beyond this, the sources that were used longest ago are forgotten


def build(kernel: UOp, recipe: Recipe, target: Target, renderer: Renderer) -> UOp:
    """The same as `build.build`."""
    if recipes.kind_of(recipe).makes != "source" or recipe.parts:
        return build_afresh(kernel, Candidate.of(recipe), renderer)
    name = digest(kernel.key, target.key, target.instructions, recipe, version.generators())
    path = settings.home() / "sources" / name
    with contextlib.suppress(OSError, FormatError, KeyError):
        kept = wire.unpack(VectorSource, path.read_bytes())
        cache_folder.mark_used(path)
        return kept.program(kernel, renderer)
    source = recipes.written(kernel, recipe, renderer, nans.default_keeps_them(kernel, renderer))
    assert isinstance(source, VectorSource)
    with contextlib.suppress(OSError):  # a home that cannot be written must not break the program
        files.write_atomically(path, wire.pack(source), make_folder=True)
        _tidy_once(path.parent)
    return source.program(kernel, renderer)


@functools.cache
def _tidy_once(folder: Path) -> None:
    """Reading a full folder takes longer than writing a source, so a process does it for its first one only."""
    cache_folder.forget_least_used(folder, MOST_BYTES)
