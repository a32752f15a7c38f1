"""The first release named some targets differently. Its records are filed under those names, and still serve."""

from __future__ import annotations

import re
from dataclasses import replace

from autotune.model.target import Target

# These settings were part of the compiler's name whenever they were set, even to their defaults.
_AT_THEIR_DEFAULTS = {"ALIGNED=1", "ALLOW_HALF8=0", "DMC=0", "EXPAND_SSA=0", "LLVMOPT=1", "THREADS=1"}
_AMD_MODEL = re.compile(r"(?P<arch>.*gfx\w+) (?P<size>\d+ CUs|\d+-die), device (?P<id>0x\w+)")


def stands_for(stored: Target, ours: Target) -> bool:
    """Whether a record's target is this one, by today's name or by that release's."""
    return (
        replace(stored, model=ours.model, compiler=ours.compiler) == ours
        and set(stored.compiler.split()) - _AT_THEIR_DEFAULTS in (set(each.split()) for each in _names(ours.compiler))
        and (stored.model == ours.model or _is_the_same_amd_gpu(stored.model, ours.model))
    )


def _names(compiler: str) -> tuple[str, str]:
    """comgr went by its major version alone."""
    return compiler, re.sub(r"^(comgr \d+)\S+", r"\1", compiler)


def _is_the_same_amd_gpu(stored: str, ours: str) -> bool:
    """An Instinct went by one die's compute units. Under tinygrad's own driver, every GPU had the id 0."""
    old, new = _AMD_MODEL.fullmatch(stored), _AMD_MODEL.fullmatch(ours)
    if not (old and new and old["arch"] == new["arch"] and old["id"] in (new["id"], "0x0")):
        return False
    return old["size"].endswith("CUs") and (old["size"] == new["size"] or new["size"].endswith("-die"))
