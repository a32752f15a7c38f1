"""Which kernel each JIT program came from. A pickled TinyJit holds only programs, and replay needs their kernels."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from tinygrad.engine import jit, realize
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune import files, settings, wire
from autotune.compiler import capture
from autotune.errors import FormatError
from autotune.types import Sighting


def start_recording() -> None:
    patched: Any = jit
    patched.compile_linear = _compile_and_record


def stop_recording() -> None:
    jit.compile_linear = realize.compile_linear


def of_program(program: UOp) -> Sighting | None:
    with contextlib.suppress(OSError, FormatError):
        return wire.unpack(Sighting, _path(program).read_bytes())
    return None


def _compile_and_record(linear: UOp, *args: Any, **kwargs: Any) -> UOp:
    compiled = realize.compile_linear(linear, *args, **kwargs)
    # The calls keep their order, except under HCQ2, which merges them.
    pairs = zip(linear.src, compiled.src) if len(linear.src) == len(compiled.src) else ()
    for ast, program in {(before.src[0], after.src[0]) for before, after in pairs}:
        with contextlib.suppress(OSError):  # a home that cannot be written must not break the program
            if program.op is Ops.PROGRAM and not (path := _path(program)).exists() and (seen := capture.sighting(ast)):
                files.write_atomically(path, wire.pack(seen), make_folder=True)
    return compiled


def _path(program: UOp) -> Path:
    """Named by the source, which spells out every size and, unlike the program's key, no device."""
    source = next((part.arg for part in program.src if part.op is Ops.SOURCE), "")
    return settings.home() / "programs" / hashlib.sha256(source.encode()).hexdigest()[:32]
