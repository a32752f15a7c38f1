"""Candidates that the guided search tries whatever it predicts for them, in case its prior is wrong for the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from autotune.tune.cost.model import nearness
from autotune.tune.cost.scored_space import FOR_CPUS
from autotune.tune.search.problem import Problem
from autotune.tune.space.moves import Variant

_BEFORE_PROBING = 2  # a kernel's first candidates are the prior's own
_STALLED = 12  # trials in a row without a gain
_FAR, _LEADERS = 0.15, 3


def family(variant: Variant) -> str:
    """The broad kind of a variant. A wrong ranker tends to misjudge a whole family."""
    ops = {move.op for move in variant}
    if "TC" in ops:
        return "tensor cores"
    return "grouped" if ops & {"GROUP", "GROUPTOP"} else "workgroup" if "LOCAL" in ops else "plain"


def choose(problem: Problem, ranked: Sequence[Variant]) -> Variant | None:
    """A probe from among these ranked variants, to be tried before the first of them. None if no probe is due."""
    history, space = problem.history, problem.space
    if not (ranked and space.structure.has_local):
        return None
    own = [
        variant
        for variant in map(space.variant, (*(trial.candidate for trial in history.trials), *problem.pending))
        if variant
    ]
    # Against a poor default every candidate promises nearly all of its time, and the cheapest to lower would win.
    if space.tensor_cores and "tensor cores" not in map(family, own):
        return next(_of_family(ranked, "tensor cores"), None)
    count = len(history.trials) - 1 + len(problem.pending)
    if history.scored.has_second_opinion and count >= _BEFORE_PROBING:
        others = [variant for other in problem.relatives if other.same_target for _, variant in other.timed]
        if probe := _from_an_untried_family(problem, ranked, {family(variant) for variant in (*own, *others)}):
            return probe
    return _far_from_the_leaders(problem, ranked) if history.trials_without_gain() >= _STALLED and count % 2 else None


def _from_an_untried_family(problem: Problem, ranked: Sequence[Variant], tried: set[str]) -> Variant | None:
    if "plain" not in tried and (plain := list(_of_family(ranked, "plain"))):
        # The GPU's prior cannot tell these apart, since they all idle a GPU. So the second opinion chooses.
        return plain[problem.history.scored.describe(plain)[0][:, FOR_CPUS].argmin()]
    return next((variant for variant in ranked if family(variant) not in (*tried, "tensor cores")), None)


def _far_from_the_leaders(problem: Problem, ranked: Sequence[Variant]) -> Variant | None:
    describe = problem.history.scored.describe
    if not (leaders := [variant for _, variant in problem.history.timed[:_LEADERS]]):
        return None
    near = nearness(describe(ranked)[1], describe(leaders)[1]).max(1)
    return next((variant for variant, each in zip(ranked, near) if each < _FAR), None)


def _of_family(variants: Iterable[Variant], name: str) -> Iterator[Variant]:
    return (variant for variant in variants if family(variant) == name)
