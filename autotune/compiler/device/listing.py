"""Write a record's source again. A record stores only the hash of it."""

from __future__ import annotations

from dataclasses import dataclass

from tinygrad import Device
from tinygrad.helpers import Context
from tinygrad.helpers import Target as NativeTarget
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import ClangRenderer

from autotune.compiler.codegen import parts
from autotune.compiler.codegen.build import build_and_render
from autotune.compiler.codegen.code_hashes import code_hash
from autotune.compiler.device import target
from autotune.compiler.kernel import codec, flags
from autotune.errors import AutotuneError, one_line
from autotune.model.candidate import DEFAULT
from autotune.model.kernel import Kernel
from autotune.model.record import Record, Verdict
from autotune.model.target import Target


@dataclass(frozen=True)
class Listing:
    sources: tuple[str, ...] = ()  # one for each part
    note: str = ""  # why there is none, or why it may not be what was timed


def of_record(record: Record, kernel: Kernel) -> Listing:
    if not kernel.data:
        return Listing(note="its kernel is missing")
    candidate, code = record.best if record.verdict is Verdict.TUNED else DEFAULT, record.candidates[0].code
    try:
        with Context(DEV=record.target.device), flags.applied(record.target.flags):
            renderer, ast = _renderer(record.target), codec.decode(kernel, record.target.device)
            program = build_and_render(ast, candidate, renderer)
            is_same = code in ("", code_hash(program))
    except Exception as error:  # a record may be anyone's data, and a driver raises what it likes
        return Listing(note=f"its source cannot be written here: {one_line(error)}")
    note = "" if is_same else "this machine's autotune, tinygrad, settings or CPU give other code than was timed"
    return Listing(tuple(part.src[2].arg for part in parts.each(program)), note)


def _renderer(wanted: Target) -> Renderer:
    """C for a CPU can be written anywhere. Any other renderer needs its device."""
    if (wanted.device, wanted.renderer) == ("CPU", "Clang"):
        return ClangRenderer(NativeTarget("CPU", "CLANG", wanted.arch))
    with Context(DEV=f"{wanted.device}:LLVM" if wanted.renderer.endswith("LLVM") else wanted.device):
        here, renderer = target.of_device(wanted.device), Device[wanted.device].renderer
    if (here.renderer, here.arch) != (wanted.renderer, wanted.arch):
        raise AutotuneError(
            f"it is for {wanted.renderer} {wanted.arch}, and this machine has {here.renderer} {here.arch}"
        )
    return renderer
