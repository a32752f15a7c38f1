"""The two hashes of a program: its source says whether it has been raced, and its binary whether it was checked."""

from __future__ import annotations

import hashlib

from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import parts
from autotune.compiler.codegen.alignment import ANY_ADDRESS
from autotune.model.text import digest

_ELF, _MACHINE, _AMD_GPU = b"\x7fELF", slice(18, 20), b"\xe0\x00"
_WHAT_AN_AMD_GPU_RUNS = ".text", ".rodata", ".data", ".note"


def code_hash(program: UOp) -> str:
    """Of the source and launch sizes. Records store it, to serve another tinygrad build that gives the same code."""
    if program.op is Ops.LINEAR:
        return digest(*((code_hash(call.src[0]), [each.arg.slot for each in call.src[1:]]) for call in program.src))
    info, text = program.arg, program.src[2].arg.removeprefix(ANY_ADDRESS)
    # The name spells out the axes, so equal code under two names must hash the same.
    spelled = f"{text.replace(info.function_name, '')}{info.global_size}{info.local_size}"
    return hashlib.sha256(spelled.encode()).hexdigest()[:16]


def binary_hash(program: UOp) -> str:
    """Of those, and of what the compiler made of them. The thread pool's address is put in only later."""
    binaries = (hashlib.sha256(_machine_code(part.src[3].arg)).hexdigest() for part in parts.each(program))
    return digest(code_hash(program), *binaries)


def _machine_code(binary: bytes) -> bytes:
    """AMD's compiler puts a random name among the symbols of each binary, so those are left out."""
    if not (binary.startswith(_ELF) and binary[_MACHINE] == _AMD_GPU):
        return binary
    from tinygrad.runtime.support.elf import elf_loader

    return b"".join(each.content for each in elf_loader(binary)[1] if each.name in _WHAT_AN_AMD_GPU_RUNS)
