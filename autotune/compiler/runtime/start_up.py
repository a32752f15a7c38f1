"""Keep on disk what tinygrad works out anew at every start: its schedules, and the programs of its own choice."""

from __future__ import annotations

import contextlib
import secrets
import sys
from typing import Any

from tinygrad import Device, schedule
from tinygrad.codegen import do_to_program, to_program_cache, to_program_key
from tinygrad.helpers import CACHELEVEL, CCACHE, DEBUG, SCACHE, VIZ, ContextVar
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import KernelInfo, ParamArg, PatternMatcher, UOp, UPat

from autotune.compiler.codegen import alignment
from autotune.compiler.codegen.build import launchable
from autotune.compiler.device import notes
from autotune.compiler.kernel import capture
from autotune.compiler.runtime import disk_cache

_NO_SAY = {"DEBUG", "PARALLEL", "PROFILE", "NO_COLOR", "BEAM", "CAPTURING", "JIT"}  # in a schedule


def is_on() -> bool:
    """Whether the user wants tinygrad's caches, and has not asked to watch it compile."""
    return bool(CCACHE) and CACHELEVEL >= 1 and DEBUG < 3 and not VIZ


def compile_cache_id() -> str:
    """It names tinygrad's compile cache. It is "" if that is off or cannot be written, and then no program is kept.

    A kept program is used only beside the cache that it was compiled through. So deleting that cache compiles
    everything again, and a new one is filled with all that a machine with no compiler needs.
    """
    if is_on() and notes.read("id") is None:
        notes.write("id", secrets.token_hex(8))
    return (is_on() and notes.read("id")) or ""


def compact(program: UOp, renderer: Renderer) -> UOp:
    """Where alignment matters, saving a JIT needs the program's loads and stores."""
    return launchable(program) if alignment.is_no_concern(renderer) else program


def restore_default(ast: UOp, renderer: Renderer) -> bool:
    """Hand tinygrad its program for this AST, if that was kept. Returns whether `keep_default` has nothing to do."""
    key = to_program_key(ast, renderer)
    if key in to_program_cache or ast.arg.beam or not (cache_id := compile_cache_id()):
        return True
    if (program := disk_cache.loads(disk_cache.read(disk_cache.name(key, cache_id)))) is not None:
        to_program_cache[key] = program
    return program is not None


def keep_default(ast: UOp, renderer: Renderer) -> None:
    """Call it once tinygrad has compiled the AST."""
    if data := disk_cache.dumps(compact(to_program_cache[key := to_program_key(ast, renderer)], renderer)):
        disk_cache.write(disk_cache.name(key, compile_cache_id()), data)


def keep_schedules(undo: contextlib.ExitStack) -> None:
    capture.patch(undo, schedule, "pm_schedule", _KEEPING_SCHEDULES)


def keep_the_cpu_s_own_programs(undo: contextlib.ExitStack) -> None:
    """Opening the CPU compiles four programs that drive its queues."""
    get_class = Device.get_class

    def get_patched_class(*args: Any) -> Any:
        found = get_class(*args)
        if found.__module__ == "tinygrad.runtime.ops_cpu":
            capture.patch(undo, sys.modules[found.__module__], "do_to_program", compile_once)
        return found

    def compile_once(ast: UOp, renderer: Renderer) -> UOp:
        is_kept, key = restore_default(ast, renderer), to_program_key(ast, renderer)
        if key not in to_program_cache:
            to_program_cache[key] = do_to_program(ast, renderer)
        if not is_kept:
            keep_default(ast, renderer)
        return to_program_cache.pop(key)

    capture.patch(undo, Device, "get_class", get_patched_class)


def _schedule(function: UOp) -> UOp | None:
    """tinygrad's own rule, with the disk behind its cache of schedules."""
    if isinstance(function.arg, KernelInfo) or not (SCACHE and is_on()) or function.key in schedule.schedule_cache:
        return schedule.lower_sink_to_linear(function)
    context = sorted((name, repr(each.value)) for name, each in ContextVar._cache.items() if name not in _NO_SAY)
    name = disk_cache.name("schedule", function.key, context)
    # A DISK device is named by its file's path, which may be one of the program's arguments. So that is not stored.
    devices = (node.arg.device for node in function.toposort() if isinstance(node.arg, ParamArg))
    files = [each for each in dict.fromkeys(devices) if isinstance(each, str) and each.startswith("DISK:")]
    if (kept := disk_cache.loads(disk_cache.read(name), files)) is not None:
        schedule.schedule_cache[function.key] = kept
    linear = schedule.lower_sink_to_linear(function)
    if kept is None and linear is not None and (data := disk_cache.dumps(linear, files)) and b"DISK:" not in data:
        disk_cache.write(name, data)
    return linear


_KEEPING_SCHEDULES = PatternMatcher([(UPat(Ops.SINK, name="function"), _schedule)])
