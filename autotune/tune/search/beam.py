"""Beam search: try every next opt on the few fastest kernels of the last level, until a level gains nothing."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.tune.search.problem import Problem, Proposal
from autotune.tune.space.moves import Variant

_LEAST_GAIN = 0.99


def propose(problem: Problem) -> Iterator[Proposal]:
    space, ratios = problem.space, problem.history.ratios
    beam: list[Variant] = [()]
    best = float("inf")
    while beam:
        grown = ((*variant, move) for variant in beam for move in space.moves(variant))
        level = {nest: variant for variant in reversed(list(grown)) if (nest := space.nest(variant))}
        if any(nest not in ratios for nest in level):
            yield from (problem.in_turn(variant) for variant in reversed(level.values()) if problem.is_new(variant))
            return
        ranked = sorted(level, key=ratios.__getitem__)[: problem.search.beam_width]
        if not ranked or ratios[ranked[0]] >= best * _LEAST_GAIN:
            return
        beam, best = [level[nest] for nest in ranked if ratios[nest] < float("inf")], ratios[ranked[0]]
