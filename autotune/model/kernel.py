"""A kernel, and what its time depends on besides its code."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

Flags = tuple[tuple[str, int | str], ...]  # the codegen settings that differ from tinygrad's defaults, sorted
Bindings = tuple[tuple[str, int], ...]  # a value for each symbolic variable, sorted
GROUP_FORMAT = "group 1"  # stands first in the bytes of a group, where a single kernel has its format's number


@dataclass(frozen=True)
class Kernel:
    """One schedule AST, or a group of them, in its canonical msgpack form."""

    data: bytes

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


def short_id(kernel: str) -> str:
    """The start of a kernel's key, by which reports name it and commands find it."""
    return kernel[:8]


class WeightBuffers(NamedTuple):
    """The buffers that reach a kernel from outside its step. Where a step's do not fit the cache, they are cold."""

    slots: tuple[int, ...] = ()
    step_bytes: int = 0  # of all such buffers in the step


NO_WEIGHTS = WeightBuffers()


@dataclass(frozen=True)
class Work:
    """What one run of a kernel asks of its device. compiler/kernel/work.py counts it."""

    flops: float  # a product counts as its multiplies and adds alone
    bytes: float  # read and written, each counted once
    cold_bytes: float = 0.0  # those of them that are in no cache when it starts
    exact_flops: bool = False  # every candidate has to do all of them, in float32
    exact_bytes: bool = False  # every candidate has to move all of them, and nearly all are read
