"""Tell which kernels are the same layer at different sizes. It reads a kernel's bytes, and loads no tinygrad."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgpack

from autotune.model.kernel import GROUP_FORMAT, Kernel
from autotune.model.record import Record
from autotune.model.text import digest

_MOST_STRETCH = 4  # how many times longer or shorter any one axis may be
_EITHER_ORDER = {"ADD", "MUL", "MAX", "AND", "OR", "XOR", "CMPNE", "CMPEQ"}


class Layer(NamedTuple):
    key: str  # a hash of the kernel's arithmetic and of the axes that each access follows. It ignores constants
    sizes: tuple[int, ...]  # of its axes; for a symbolic one, its variable's upper bound


class _Address(NamedTuple):
    """An index expression, reduced to what does not change with the kernel's sizes, and its largest number."""

    follows: frozenset[str] = frozenset()  # the axes, variables and loaded values that it depends on
    steps_by_one: frozenset[str] = frozenset()
    largest: int = 1  # the largest number in it


def layer_of(kernel: Kernel) -> Layer:
    """The bytes are not validated here, so the codec must have made or decoded this kernel."""
    version, *fields = msgpack.unpackb(kernel.data)
    if version == GROUP_FORMAT:
        members = [(layer_of(Kernel(data)), slots) for data, slots in fields[1]]
        key = digest(fields[0], [(layer.key, slots) for layer, slots in members])
        return Layer(key, tuple(size for layer, _ in members for size in layer.sizes))
    seen: list[str | _Address] = []
    sizes: dict[str, int] = {}
    for op, dtype, sources, arg in fields[0]:
        parts = [seen[index] for index in sources]
        if op == "RANGE":
            sizes[axis := repr(arg)] = parts[0].largest if isinstance(parts[0], _Address) else 1
            seen.append(_Address(frozenset([axis]), frozenset([axis])))
        elif dtype == "weakint":
            seen.append(_address(op, arg, parts))
        else:
            names = [part if isinstance(part, str) else repr([*map(sorted, part[:2])]) for part in parts]
            seen.append(digest(op, dtype, sorted(names) if op in _EITHER_ORDER else names, _without_numbers(op, arg)))
    return Layer(str(seen[-1]), tuple(size for _, size in sorted(sizes.items())))


def with_layer(record: Record, kernel: Kernel) -> Record:
    layer = layer_of(kernel)
    return replace(record, layer=layer.key, sizes=layer.sizes)


def distance(ours: Sequence[int], theirs: Sequence[int]) -> float:
    """How far apart two sizes of one layer are. Infinite if they are too far apart to share a tile."""
    stretches = [max(a, b, 1) / max(min(a, b), 1) for a, b in zip(ours, theirs)]
    fits = len(ours) == len(theirs) and max(stretches, default=1) <= _MOST_STRETCH
    return sum(map(math.log, stretches)) if fits else math.inf


def _address(op: str, arg: Any, parts: Sequence[str | _Address]) -> _Address:
    if op == "CONST":
        return _Address(largest=arg if isinstance(arg, int) else 1)
    if op == "PARAM":
        name, bounds = arg[1], arg[5]
        return _Address(frozenset([str(name)]), largest=bounds[-1] if bounds else 1)
    addresses = [part if isinstance(part, _Address) else _Address(frozenset([part])) for part in parts]
    unscaled = addresses if op in ("ADD", "WHERE") else []
    return _Address(
        frozenset().union(*(each.follows for each in addresses)),
        frozenset().union(*(each.steps_by_one for each in unscaled)),
        max((each.largest for each in addresses), default=1),
    )


def _without_numbers(op: str, arg: Any) -> object:
    return None if op == "CONST" else (arg[1], arg[3]) if op == "PARAM" else arg  # a parameter's name and slot
