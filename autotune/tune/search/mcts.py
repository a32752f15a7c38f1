"""Monte Carlo tree search over opts. The tree is rebuilt from the trials, so it resumes like any other strategy."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from autotune.tune.search.problem import Problem, Proposal
from autotune.tune.search.random import walk
from autotune.tune.space.moves import LoopNest, Space, Variant

_EXPLORATION = 0.25
_ROLLOUT_STEPS = 2
_ATTEMPTS = 200


@dataclass
class Node:
    visits: int = 0
    total: float = 0.0
    best: float = 0.0

    def score(self, parent_visits: int) -> float:
        """UCB. Only the best kernel is kept in the end, so a node's best counts for more than its mean."""
        value = 0.75 * self.best + 0.25 * self.total / self.visits
        return value + _EXPLORATION * math.sqrt(math.log(1 + parent_visits) / self.visits)


Tree = defaultdict[LoopNest | None, Node]  # keyed by the kernel, so variants that give equal kernels share a node


def propose(problem: Problem) -> Iterator[Proposal]:
    done = sum(trial.search == problem.search.key for trial in problem.history.trials) + len(problem.pending)
    tree, rng = build_tree(problem), problem.rng()
    for _ in range(_ATTEMPTS if done < problem.search.rollouts else 0):
        variant = walk(problem.space, _select_and_expand(problem.space, tree, rng), rng.randint(0, _ROLLOUT_STEPS), rng)
        if problem.is_new(variant):
            yield problem.in_turn(variant)
        _back_up(problem.space, tree, variant, 0.0)  # so that the next descent goes elsewhere


def build_tree(problem: Problem) -> Tree:
    """A trial's reward is its speed as a share of the fastest one's. Failed and pending ones earn nothing."""
    space, ratios = problem.space, problem.history.ratios
    tree: Tree = defaultdict(Node)
    fastest = min((1.0, *ratios.values()))
    for candidate in (*(trial.candidate for trial in problem.history.latest()), *problem.pending):
        if (variant := space.variant(candidate)) is not None and (nest := space.nest(variant)):
            _back_up(space, tree, variant, fastest / ratios.get(nest, math.inf))
    return tree


def _select_and_expand(space: Space, tree: Tree, rng: Random) -> Variant:
    variant: Variant = ()
    while children := [(*variant, move) for move in space.moves(variant)]:
        visits = tree[space.nest(variant)].visits
        seen = [child for child in children if tree[space.nest(child)].visits]
        # Progressive widening: with dozens of moves at each level, trying them all first would never get deep.
        if len(seen) < len(children) and len(seen) < 1 + math.sqrt(visits):
            return rng.choice([child for child in children if child not in seen])
        child = max(seen, key=lambda each: tree[space.nest(each)].score(visits))
        if space.nest(child) in {space.nest(variant[:depth]) for depth in range(len(variant))}:
            break  # a second SWAP undoes the first
        variant = child
    return variant


def _back_up(space: Space, tree: Tree, variant: Variant, reward: float) -> None:
    for nest in {space.nest(variant[:depth]) for depth in range(len(variant) + 1)}:
        node = tree[nest]
        node.visits, node.total, node.best = node.visits + 1, node.total + reward, max(node.best, reward)
