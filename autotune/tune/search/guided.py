"""The default strategy: lowering is most of a trial's cost, so choose before compiling.

Candidates come from seed tiles, from similar kernels' winners, from the policy, and from local descent on the cost
model's predictions. They are tried in order of expected gain.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from autotune.tune.cost.model import CostModel, chance_of_running, expected_saving, nearness
from autotune.tune.search import probes, rl
from autotune.tune.search.problem import Problem, Proposal
from autotune.tune.search.trials import leader
from autotune.tune.space import gpu_seeds, transfer, variants
from autotune.tune.space.moves import Variant

_BEST_TRIALS = 3  # of this kernel and of each relative, as starting points
_SECOND_OPINION = 0.04  # the policy and the ranker make different mistakes, so both get a try
_SURPRISE = 3e-4  # compilers are erratic, so the leader's neighbours always keep this much promise
_LEAP = 0.5  # a predicted gain, in log time, after which the rest of a batch is ranked afresh
_SHORTLIST = 96  # a batch is chosen among this many
_LATER_IN_BATCH = 0.8  # each candidate promises less than the one before, which may take its gain


def propose(problem: Problem) -> Iterator[Proposal]:
    return Ranking(problem).proposals()


class Ranking:
    """Scores the candidates once. Any number can then be taken, each unlike those before it."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.history, self.space = problem, problem.history, problem.space
        self.scored, self.timed = self.history.scored, self.history.timed
        self.pending = [variant for variant in map(self.space.variant, problem.pending) if variant is not None]
        self.model = CostModel(self.history, problem.relatives, self.pending)
        self._best_ratio = leader(self.history.trials).ratio
        self._leader = self._best = self.history.log_time(self._best_ratio)
        if self.pending:  # the next candidate has to beat what those are expected to reach
            self._best = min(self._best, float(self.model.predict(self.pending)[0].min()))
        self._compile_scale = self.history.compile_scale()
        self.gains: dict[Variant, float] = {}
        self._timing_s: dict[Variant, float] = {}

    def proposals(self) -> Iterator[Proposal]:
        carried = [
            (relative, transfer.carry(variant, relative.scored.features, self.scored.features, self.scored.space))
            for relative in self.problem.relatives
            for _, variant in relative.timed[: _BEST_TRIALS if relative.same_target else 1]
        ]
        for_gpus = gpu_seeds.seeds(self.space) if self.space.structure.has_local else []
        self.score([*variants.seeds(self.space), *for_gpus, *(variant for _, variant in carried)])
        self.descend()
        self.ask_the_policy()
        ranked = sorted(filter(self.problem.is_new, self.gains), key=self.gains.__getitem__, reverse=True)
        # A measured winner of the same layer beats any prediction.
        twin = next(
            (variant for other, variant in carried if transfer.is_twin(other.scored.features, self.scored.features)),
            None,
        )
        first = twin if twin in ranked else probes.choose(self.problem, ranked)
        # The best of many predictions is too hopeful. Trust it less after each trial that gained nothing.
        trust = (1 + self.history.trials_without_gain() / 4) ** -2 * math.exp(self._best - self._leader)
        if first is not None:
            ranked.insert(0, ranked.pop(ranked.index(first)))
            self.gains[first] = max(map(self.rate, ranked)) * self.cost(first)
        for at, (variant, share) in enumerate(self._spread_out(ranked)):
            yield Proposal(variant, trust * share * self.rate(variant))
            if not at and self.model.predict([variant])[0][0] < self._best - _LEAP:
                # Against the old leader, all the rest would look alike. They have to beat this one.
                yield from propose(
                    replace(self.problem, pending=(*self.problem.pending, self.space.candidate(variant)))
                )
                return

    def score(self, variants: Sequence[Variant]) -> None:
        if new := [variant for variant in dict.fromkeys(variants) if variant not in self.gains]:
            mean, deviation = self.model.predict(new)
            runs_s = 4 * self.history.default_s * self._best_ratio * np.exp(np.clip(mean - self._best, 0, 3))
            gains = expected_saving(mean - self._best, deviation) * chance_of_running(self.history, new)
            self.gains.update(zip(new, gains.tolist()))
            self._timing_s.update(zip(new, runs_s.tolist()))

    def cost(self, variant: Variant) -> float:
        """The seconds that compiling and timing a scored variant should take."""
        return self._compile_scale * self.scored.compile_seconds(variant) + self._timing_s[variant]

    def rate(self, variant: Variant) -> float:
        """A variant's expected gain per second of compiling and timing. Kernels compete for the budget by this."""
        return self.gains[variant] / self.cost(variant)

    def descend(self) -> None:
        """Score the neighbours of the best variants, a few times over.

        Devices with workgroups get fewer rounds: a variant has more neighbours there, and the seeds start nearer the
        best.
        """
        rounds, width = (2, 2) if self.space.structure.has_local else (3, 4)
        frontier = [variant for _, variant in self.timed[:_BEST_TRIALS]]
        expanded: set[Variant] = set()
        for _ in range(rounds):
            frontier += sorted(self.gains.keys() - expanded, key=lambda variant: (-self.gains[variant], variant))[
                :width
            ]
            self.score([near for variant in frontier for near in variants.neighbours(self.space, variant)])
            expanded.update(frontier)
            frontier = []
        for variant in variants.neighbours(self.space, self.timed[0][1]) if self.timed else ():
            self.gains[variant] += _SURPRISE

    def ask_the_policy(self) -> None:
        """Score the policy's pick, with a bonus."""
        if self.problem.policy or not self.space.structure.has_local:  # the shipped one knows only CPUs
            pick = rl.first_tile(self.space, self.problem.policy)
            tried = (*self.pending, *(variant for _, variant in self.timed))
            if pick not in map(variants.canonical, tried) and self.problem.is_new(pick):
                self.score([pick])
                self.gains[pick] += _SECOND_OPINION

    def _spread_out(self, ranked: Sequence[Variant]) -> Iterator[tuple[Variant, float]]:
        """Each variant, with the share of its gain that is left once those before it have been tried."""
        shortlist = ranked[:_SHORTLIST]
        positions, gains = self.scored.describe(shortlist)[1], np.array([self.gains[variant] for variant in shortlist])
        shares, taken, at = np.ones(len(shortlist)), np.zeros(len(shortlist), bool), 0
        for _ in shortlist:
            yield shortlist[at], float(shares[at])
            taken[at] = True
            shares *= _LATER_IN_BATCH * (1 - 0.9 * nearness(positions, positions[at : at + 1])[:, 0] ** 2)
            at = int(np.where(taken, -1, gains * shares).argmax())
        yield from ((variant, float(shares.min())) for variant in ranked[_SHORTLIST:])
