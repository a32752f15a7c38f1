"""The default strategy: lowering is most of a trial's cost, so choose before compiling.

Candidates come from seed tiles, from similar kernels' winners, from the policy, and from local descent on the cost
model's predictions. They are tried in order of expected gain per second.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from autotune.learn.model import CostModel
from autotune.learn.space import Plan
from autotune.search import rl, tiles, transfer
from autotune.search.problem import Problem, Proposal, leader

_DESCENT_ROUNDS, _DESCENT_WIDTH = 3, 4
_BEST_TRIALS = 3  # of this kernel and of each relative, as starting points
_THREAD_MATTERS, _ORDER_MATTERS = 0.3, 0.02  # the cost model overrates these: most give the same speed or code
# A cheap candidate that is soon replaced still has to be timed and promoted, and the better one lowered after all.
_OVERHEAD_S = 1.0
_SECOND_OPINION = 0.04  # the policy errs on other kernels than the ranker does, so its pick promises this much more
_SURPRISE = 3e-4  # compilers are erratic, so the winner's neighbours keep some promise whatever is predicted


def propose(
    problem: Problem, overhead_s: float = _OVERHEAD_S, descend: bool = True, ask_policy: bool = True
) -> Iterator[Proposal]:
    """The switches are for the comparisons in bench/."""
    history, space = problem.history, problem.space
    landscape = history.landscape
    pending = [plan for plan in map(space.plan, problem.pending) if plan is not None]
    model = CostModel(history, problem.relatives, pending)
    best_ratio = leader(history.trials).ratio
    best = history.log_time(best_ratio)
    if pending:  # the next candidate has to beat what those are expected to reach
        best = min(best, float(model.predict(pending)[0].min()))
    scale = history.compile_scale()
    gains: dict[Plan, float] = {}
    costs: dict[Plan, float] = {}

    def score(plans: Sequence[Plan]) -> None:
        if new := [plan for plan in dict.fromkeys(plans) if plan not in gains]:
            mean, deviation = model.predict(new)
            runs_s = 4 * history.default_s * best_ratio * np.exp(np.clip(mean - best, 0, 3))
            gains.update(zip(new, expected_saving(mean - best, deviation)))
            costs.update((plan, scale * landscape.compile_seconds(plan) + run_s) for plan, run_s in zip(new, runs_s))

    def rate(plan: Plan) -> float:
        return gains[plan] / costs[plan]

    def key(plan: Plan) -> float:
        return gains[plan] / (costs[plan] + overhead_s)

    carried = [
        (relative, transfer.refit(plan, relative.landscape, landscape))
        for relative in problem.relatives
        for _, plan in relative.timed()[: _BEST_TRIALS if relative.same_target else 1]
    ]
    score([*tiles.seeds(space), *(plan for _, plan in carried)])

    frontier = [plan for _, plan in history.timed()[:_BEST_TRIALS]]
    expanded: set[Plan] = set()
    for _ in range(_DESCENT_ROUNDS if descend else 0):
        frontier += sorted(gains.keys() - expanded, key=lambda plan: (-key(plan), plan))[:_DESCENT_WIDTH]
        score([near for plan in frontier for near in tiles.neighbours(space, plan)])
        expanded.update(frontier)
        frontier = []
    tried = {tiles.tile_of(plan) for plan in (*pending, *(plan for _, plan in history.timed()))}
    if timed := history.timed():
        winner = timed[0][1]
        score(nearby := tiles.neighbours(space, winner) if descend else [])
        gains.update((plan, gains[plan] + _SURPRISE) for plan in nearby)
        for variations, worth in ((tiles.threadings, _THREAD_MATTERS), (tiles.reorderings, _ORDER_MATTERS)):
            score(variants := variations(space, winner))
            gains.update((plan, worth * gains[plan]) for plan in variants)
        # Any other spelling of a tile that was tried is worth as little as another order.
        gains.update((tile, _ORDER_MATTERS * gains[tile]) for tile in tried if tile in gains)
    if ask_policy and landscape.learned and (pick := rl.first_tile(space)) not in tried and problem.is_new(pick):
        score([pick])
        gains[pick] += _SECOND_OPINION
    ranked = sorted(filter(problem.is_new, gains), key=key, reverse=True)
    if not any(map(_uses_tensor_cores, (*pending, *(space.plan(trial.opts) or () for trial in history.trials)))):
        # Against a poor default every candidate promises nearly all of its time, and the cheapest to lower would win.
        ranked.sort(key=_uses_tensor_cores, reverse=True)
    twin = next((plan for relative, plan in carried if transfer.is_twin(relative.landscape, landscape)), None)
    if twin is not None and twin in ranked:
        # A measured winner of the same layer beats any prediction, so it takes the best one's place.
        gains[twin] = max(map(rate, ranked)) * costs[twin]
        ranked.insert(0, ranked.pop(ranked.index(twin)))
    # The best of many predictions is too hopeful, and the more so each time that it has not come true.
    trust = (1 + history.trials_without_gain() / 4) ** -2
    return (Proposal(plan, trust * rate(plan)) for plan in ranked)


def _uses_tensor_cores(plan: Plan) -> bool:
    return bool(plan) and plan[0].op == "TC"


def expected_saving(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """E[max(0, 1 - e^x)] for a normal x: the share of the leader's time that a candidate is expected to save."""
    z = -mean / deviation
    return np.maximum(0, _normal_cdf(z) - np.exp(np.minimum(mean + deviation**2 / 2, 20)) * _normal_cdf(z - deviation))


def _normal_cdf(values: np.ndarray) -> np.ndarray:
    return np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in values.tolist()])
