"""Which kernel each JIT program came from. A pickled TinyJit holds only programs, and replay needs their kernels."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tinygrad.engine import jit, realize
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp, graph_rewrite, remove_all_tags

from autotune import settings
from autotune.compiler.codegen import parts
from autotune.compiler.kernel import capture
from autotune.compiler.runtime.builder import Builder
from autotune.db import wire
from autotune.errors import FormatError
from autotune.model.candidate import Recipe
from autotune.model.workload import Sighting
from autotune.system import cache_folder, files

MOST_BYTES = 32 << 20  # beyond this, the programs that were used longest ago are forgotten
_kernels_of_parts: weakref.WeakKeyDictionary[UOp, Callable[[], UOp]] = weakref.WeakKeyDictionary()


def start_recording() -> None:
    patched: Any = jit
    patched.compile_linear = _compile_and_record


def stop_recording() -> None:
    jit.compile_linear = realize.compile_linear


def of_program(program: UOp) -> Sighting | None:
    with contextlib.suppress(OSError, FormatError):
        cache_folder.mark_used(path := _path(program))
        return wire.unpack(Sighting, path.read_bytes())
    return None


def note_parts(builder: Builder, recipe: Recipe | None, compiled: UOp) -> None:
    """Remember the kernel behind each program. A rewrite's parts count as kernels of their own.

    Most calls are matched to their kernels by their arguments, but a recipe or a group adds scratch to those.
    """
    if recipe is None or not recipe.parts:
        if recipe or not builder.members:
            ast = builder.ast
            _kernels_of_parts[builder.program_of(compiled)] = lambda: ast
        return
    for at, part in enumerate(parts.searched(compiled)):
        _kernels_of_parts[part] = functools.partial(_part, builder, recipe, at)


def _part(builder: Builder, recipe: Recipe, at: int) -> UOp:
    """It takes as long as building the recipe, so it waits until a JIT has a program that is new to this machine.

    Where a program may compare the kernel's floats, its parts keep their tags, so that no replay builds them anew.
    """
    from autotune.compiler import recipes
    from autotune.compiler.kernel.compared import Compared

    part = recipes.parts_of(builder.ast, recipe, builder.renderer)[at]
    return graph_rewrite(part, remove_all_tags) if Compared(builder.ast).roundings() < 2 else part


def _compile_and_record(linear: UOp, *args: Any, **kwargs: Any) -> UOp:
    compiled = realize.compile_linear(linear, *args, **kwargs)
    # Compiling keeps each call's arguments and order, unless it is cut into parts, or merged with others under HCQ2.
    waiting: defaultdict[tuple[UOp, ...], deque[UOp]] = defaultdict(deque)
    for call in linear.src:
        waiting[call.src[1:]].append(call.src[0])
    programs: dict[UOp, UOp | Callable[[], UOp]] = {}
    for call in compiled.src:
        ast = waiting[call.src[1:]].popleft() if waiting[call.src[1:]] else _kernels_of_parts.get(call.src[0])
        if ast is not None and call.src[0].op is Ops.PROGRAM:
            programs[call.src[0]] = ast
    paths = {_path(program): ast for program, ast in programs.items()}
    new = {
        path: ast if isinstance(ast, UOp) else ast() for path, ast in paths.items() if not cache_folder.mark_used(path)
    }
    with contextlib.suppress(OSError):  # a home that cannot be written must not break the program
        sightings = {path: seen for path, ast in new.items() if (seen := capture.sighting(ast))}
        for path, seen in sightings.items():
            files.write_atomically(path, wire.pack(seen), make_folder=True)
        if sightings:
            cache_folder.forget_least_used(_folder(), MOST_BYTES)
    return compiled


def _folder() -> Path:
    return settings.home() / "programs"


def _path(program: UOp) -> Path:
    """A program's file is named after its source, which is the same on every device."""
    source = next((part.arg for part in program.src if part.op is Ops.SOURCE), "")
    return _folder() / hashlib.sha256(source.encode()).hexdigest()[:32]
