"""Where the guided search starts, and the steps that it takes from a variant."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from autotune.tune.space.moves import OUTPUT_KINDS, Move, Space, Variant, divisors

_MOST_UPCAST, _MOST_SEED_TILE = 64, 64
_MOST_SEED_AXES = 4
_STAGES = dict(TC=0, NOLOCALS=0, SWAP=1, PADTO=1, UPCAST=2, UNROLL=3, LOCAL=4, GROUP=4, GROUPTOP=4)


def upcast(axis: int, amount: int) -> Variant:
    """tinygrad upcasts by at most 16 at a time, so a wider one takes two opts."""
    if amount <= 16:
        return (Move("UPCAST", axis, amount),) if amount > 1 else ()
    first = max((each for each in divisors(amount, 16) if amount // each <= 16), default=amount)
    return Move("UPCAST", axis, first), Move("UPCAST", axis, amount // first)


@functools.lru_cache(maxsize=48)
def seeds(space: Space) -> list[Variant]:
    """Register tiles on one or two axes."""
    outputs = [axis for axis in space.structure.axes if axis.kind in OUTPUT_KINDS][-_MOST_SEED_AXES:]
    singles = [(axis.origin, amount) for axis in outputs for amount in divisors(axis.factor, _MOST_UPCAST)]
    tiles = [(), *(upcast(*single) for single in singles)]
    tiles += [
        upcast(*first) + upcast(*second)
        for first, second in itertools.combinations(singles, 2)
        if first[0] != second[0] and 12 <= first[1] * second[1] <= _MOST_SEED_TILE and max(first[1], second[1]) <= 16
    ]
    return [variant for variant in tiles if space.nest(variant)]


@functools.lru_cache(maxsize=256)
def neighbours(space: Space, variant: Variant) -> list[Variant]:
    """Plans one change away: an opt added, or an earlier one dropped, resized or moved to another axis."""
    return [
        near
        for near in dict.fromkeys(map(canonical, _changes(space, canonical(variant))))
        if near != variant and space.nest(near)
    ]


def _changes(space: Space, variant: Variant) -> Iterator[Variant]:
    axes = space.structure.axes
    for move in space.moves(variant):
        if move.op == "THREAD":
            continue
        if move.op != "PADTO":
            yield (*variant, move)
        elif axes[move.axis].factor % 2 and move.amount <= 16 and axes[move.axis].size > move.amount:
            # Padding alone only costs: it pays through the split that it makes possible.
            splits = ("GROUP",) if axes[move.axis].kind == "REDUCE" else ("UPCAST", "LOCAL")
            unsplit = tuple(each for each in variant if each.axis != move.axis or each.op == "TC")
            yield from ((*unsplit, move, move._replace(op=op)) for op in splits)
    for at, move in enumerate(variant):
        before, after = variant[:at], variant[at + 1 :]
        yield before + after
        if after and move.op in ("LOCAL", "GROUP", "GROUPTOP"):
            yield (*before, after[0], move, *after[1:])
        for other in space.moves(before):
            similar = other.axis == move.axis or other.amount == move.amount
            if other.op == move.op and (similar or move.op == "TC"):
                yield (*before, other, *after)
        if move.op in ("GROUP", "GROUPTOP"):
            yield (*before, move._replace(op="GROUP" if move.op == "GROUPTOP" else "GROUPTOP"), *after)


@functools.lru_cache(maxsize=1 << 15)
def canonical(variant: Variant) -> Variant:
    """One spelling for each tile: no THREAD, an axis's splits joined, and a fixed order where that changes nothing."""
    totals: dict[tuple[str, int], int] = {}
    for move in (move for move in variant if move.op != "THREAD"):
        joined = move.op in ("UPCAST", "UNROLL", "LOCAL") and (move.op, move.axis) in totals
        totals[move.op, move.axis] = move.amount * (totals[move.op, move.axis] if joined else 1)
    # Locals and groups keep their order, which lays the threads out.
    order = sorted(totals, key=lambda key: (_STAGES[key[0]], key[1] if key[0] in ("UPCAST", "UNROLL") else 0))
    parts = (
        upcast(axis, totals[op, axis]) if op == "UPCAST" else (Move(op, axis, totals[op, axis]),) for op, axis in order
    )
    return tuple(itertools.chain.from_iterable(parts))
