"""The hash by which a record names its code. Records store it, so the way it is made must not change.

It covers the source as tinygrad or a generator wrote it, and the launch sizes. It leaves out what autotune puts around
that source, so that a release can improve on that and keep every record.
"""

from __future__ import annotations

import hashlib

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen.alignment import ANY_ADDRESS
from autotune.types import digest

_LABEL = "// code "


def code_hash(program: UOp) -> str:
    if program.op is Ops.LINEAR:
        return digest(*((code_hash(call.src[0]), [each.arg.slot for each in call.src[1:]]) for call in program.src))
    info, text = program.arg, program.src[2].arg
    if text.startswith(_LABEL):
        return text.partition("\n")[0].removeprefix(_LABEL)
    return of_text(text.removeprefix(ANY_ADDRESS), info.function_name, info.global_size, info.local_size)


def of_text(text: str, name: str, global_size: object, local_size: object) -> str:
    # The name spells out the axes, so equal code under two names must hash the same.
    return hashlib.sha256(f"{text.replace(name, '')}{global_size}{local_size}".encode()).hexdigest()[:16]


def labelled(text: str, code: str) -> str:
    """Source that wraps what a generator wrote, with the hash of that in its first line."""
    return f"{_LABEL}{code}\n{text}"
