"""A kernel's loops, memory accesses and arithmetic, as plain data for the search."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from autotune.model.candidate import Opt


@dataclass(frozen=True)
class Axis:
    size: int  # at the workload's bindings
    kind: str  # a name from tinygrad's AxisType
    origin: int  # its index in the bare kernel; -1 for one that a tensor core made
    factor: int  # every legal split divides this: the size, or a symbolic size's constant factor
    symbolic: bool = False


@dataclass(frozen=True)
class Access:
    """One load or store, with its stride in elements along each axis of the bare kernel."""

    strides: tuple[int, ...]
    itemsize: int
    store: bool
    in_reduce: bool
    masked: tuple[bool, ...]  # the axes that decide whether the access happens


@dataclass(frozen=True)
class KernelStructure:
    """A kernel's loops, memory accesses and arithmetic on one target: all that is known without compiling it."""

    FORMAT: ClassVar[int] = 1

    axes: tuple[Axis, ...]
    accesses: tuple[Access, ...]
    inner_ops: int = 0  # arithmetic on data inside a reduce
    outer_ops: int = 0
    flops: float = 0.0
    # Beyond a multiply and an add, what the innermost loop computes: the axes that each part varies with, and its cost.
    extra_work: tuple[tuple[tuple[bool, ...], int], ...] = ()
    clang: int = 0  # its major version, where clang compiles the kernel: releases differ on which tiles they vectorise
    has_local: bool = False
    no_locals: bool = False  # the workload runs with NOLOCALS
    max_threads: int = 0
    tensor_cores: tuple[tuple[Opt, tuple[Axis, ...]], ...] = ()  # each TC opt that applies, and the axes it leaves
    shared_elements: int = 0  # how many partial sums fit a workgroup's shared memory; 0 if that is not known
    unpaddable: tuple[int, ...] = ()  # the reduced axes whose padding tinygrad would count in the result
    is_group: bool = False  # it then takes no opts
