"""Which targets are so alike that one's winners are worth trying on the other."""

from __future__ import annotations

import re

from autotune.model.target import Target

# The instructions that decide how wide a vector is and what one step can do to it, as /proc/cpuinfo names them.
_MAIN_INSTRUCTIONS = re.compile(
    r"avx2?|fma|f16c|avx512(f|bw|dq|vl)|avx(512)?_(vnni|bf16|fp16)|sse4_2|asimd(hp|dp)?|sve2?|i8mm|bf16"
)
_CPU_NUMBERS = re.compile(r" (\d+/\d+|0x\w+/0x\w+)$")  # after its name: the family and model, or on Arm maker and part
_COMPILER_VERSION = re.compile(r"^Apple | (\d+|\d+\.\d+/\S+|unknown|in \S+)(?= |$)")
# Elsewhere the driver compiles the binary again, so equal binaries may still run differently.
_RUN_BINARIES_AS_THEY_ARE = ("CPU", "AMD", "NV")


def is_similar(theirs: Target, ours: Target) -> bool:
    """The same vector instructions or the same GPU, set up alike, under any version of the compiler and tinygrad."""
    if (theirs.device, theirs.renderer, theirs.flags) != (ours.device, ours.renderer, ours.flags):
        return False
    if theirs.arch != ours.arch and ours.device != "CL":  # CL's is a list of extensions, which grows with the driver
        return False
    return _set_up(theirs) == _set_up(ours) and _same_hardware(theirs, ours)


def runs_binaries_of(theirs: Target, ours: Target) -> bool:
    """Whether a binary that is right on our own target or a similar one is right here too."""
    if ours.device == "CPU":
        is_known = bool(theirs.instructions) or theirs.model == ours.model
        return is_known and set(theirs.instructions.split()) <= set(ours.instructions.split())
    return ours.device in _RUN_BINARIES_AS_THEY_ARE


def _set_up(target: Target) -> str:
    """The compiler and the settings that follow its name, without its version."""
    return _COMPILER_VERSION.sub("", target.compiler)


def _same_hardware(theirs: Target, ours: Target) -> bool:
    if ours.device != "CPU":
        return theirs.model == ours.model
    if "native" not in ours.arch.split(","):  # DEV names the instructions to use, whatever else either CPU has
        return True
    if theirs.instructions and ours.instructions:
        return _main_instructions(theirs) == _main_instructions(ours)
    # One of them lists no instructions. The numbers name a CPU's design, whatever a cloud calls it.
    return _design(theirs) == _design(ours)


def _main_instructions(target: Target) -> set[str]:
    return set(filter(_MAIN_INSTRUCTIONS.fullmatch, target.instructions.split()))


def _design(target: Target) -> str:
    return found[1] if (found := _CPU_NUMBERS.search(target.model)) else target.model
