"""Decide which kernels get the next slice. It is arithmetic on the kernels' states, and touches no Redis."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import ClassVar

from autotune.fleet import budget
from autotune.fleet.kernel_states import REAL_SEARCH_SHARE, KernelState, is_check_due
from autotune.model.progress import FIRST_PROMISE
from autotune.model.submission import Submission

MINOR_SHARE = 0.01  # the smallest kernels that add up to this much of the model's time are not searched
LEAST_GAIN = 0.006  # without a chosen budget, stop when searching as long again is expected to gain less than this
_MOST_LEAST_GAIN = 0.03  # what that rises to, in a long search on a CPU
SLICE_S, _LEAST_SLICE_S = 5.0, 1.0
MOST_MEMBERS = 16  # the kernels of one search slice
_LEAST_SPENT_S, _MOST_SPENT_S = 5.0, 20.0  # the limits of "as long again"
_HEAVY_SHARE = 0.005  # of the model's time as it now stands


class Phase(StrEnum):
    BASELINE = "baseline"  # time the default, and check the record if that is due
    SEARCH = "search"
    PROMOTE = "promote"


@dataclass(frozen=True)
class Member:
    """One kernel of a slice."""

    entry: int
    payers: tuple[str, ...] = ()  # other submissions that want this same work


@dataclass(frozen=True)
class Slice:
    FORMAT: ClassVar[int] = 2

    submission: str
    members: tuple[Member, ...]  # only a search has more than one
    phase: Phase
    seconds: float = 0.0
    least_rate: float = 0.0  # it ends early once a second of search is expected to save the model fewer seconds
    ahead: tuple[int, ...] = ()  # the entries whose defaults will be timed next, for idle compile processes
    continues: bool = False  # the same worker will probably search on, so candidates may stay in its pool
    one_each: bool = False  # each kernel gets its first candidate, and no more
    left_s: float = math.inf  # of the budget, beyond what is kept back for the finalists that there are already
    until_s: float = math.inf  # it is dropped if this much of the budget has been spent before it starts


def major(states: Sequence[KernelState]) -> list[KernelState]:
    """The kernels that can move the total, heaviest first."""
    timed = sorted((each for each in states if each.savable_seconds), key=lambda each: each.savable_seconds)
    spare = MINOR_SHARE * sum(each.model_seconds for each in states)
    return [each for each in timed if (spare := spare - each.savable_seconds) < 0][::-1]


def next_slices(
    submission: Submission, spent_s: float, trials: int, states: Sequence[KernelState], workers: int = 1
) -> list[Slice]:
    """The slices that could run now, best first. A leased kernel gets none.

    A target has finished when there is neither a slice nor a lease.
    """
    if spent_s >= budget.cut_off_s(submission):
        return []
    baselines = functools.partial(_baselines, submission, spent_s, states, is_alone=workers == 1)
    searches = functools.partial(_searches_or_promotions, submission, spent_s, trials, states, workers)
    # While there is time for both, guesses go first: the next defaults then compile while those are checked.
    for_defaults_s = budget.for_defaults_s(submission)
    has_guesses = any(each.awaits_its_guess for each in _awaiting_a_first_recipe(submission, states))
    early = searches() if has_guesses and spent_s < for_defaults_s / 2 else []
    return early or baselines(for_defaults_s) or searches() or baselines(submission.budget_s)


def _baselines(
    submission: Submission, spent_s: float, states: Sequence[KernelState], until_s: float, is_alone: bool
) -> list[Slice]:
    """One for each kernel that is untimed, or whose record is to be checked. Those that look heaviest go first."""
    due = [
        each
        for each in states
        if not each.leased
        if (each.progress is None and not each.settled) or is_check_due(each.record, each.progress, submission)
    ]
    order = [each.index for each in sorted(due, key=lambda each: (each.entry.startup, -each.entry.iterations))]
    owed = budget.LEAST_TIMED - (len(states) - len(due))
    return [
        Slice(
            submission.id,
            (Member(index),),
            Phase.BASELINE,
            # Among several workers, another would get the next kernel, and what was compiled ahead would be lost.
            ahead=tuple(order[at + 1 : at + 1 + MOST_MEMBERS] if is_alone else ()),
            until_s=math.inf if at < owed else until_s,
        )
        for at, index in enumerate(order)
        if at < owed or spent_s < until_s
    ]


def _searches_or_promotions(
    submission: Submission, spent_s: float, trials: int, states: Sequence[KernelState], workers: int
) -> list[Slice]:
    finalists = [each for each in states if each.progress and each.progress.has_finalist]
    left_s = submission.budget_s - spent_s - sum(budget.kept_back_s(each.progress) for each in finalists)
    awaiting = _awaiting_a_first_recipe(submission, states)
    if awaiting and not submission.patient:  # slow defaults must not use up the default budget before that
        left_s = max(left_s, workers * SLICE_S)
    # However small the budget, the heaviest kernel gets a try: timing the defaults may have used all of it.
    seconds = min(SLICE_S, max(left_s, 0), max(left_s / workers, _LEAST_SLICE_S))
    owed = _owed_a_real_search(submission, states)
    if not awaiting and spent_s > submission.budget_s / 2 and len(owed) < len(major(states)):
        awaiting = owed
    searches = []
    if left_s > 0 or not trials:
        searches = _searches(submission, spent_s, seconds, states, awaiting, workers)
    if owed and left_s > 0 and not searches:
        awaiting = owed
        searches = _searches(submission, spent_s, seconds, states, awaiting, workers)
    continues = workers == 1 and not awaiting and left_s > seconds + _LEAST_SLICE_S
    searches = [replace(each, continues=continues, left_s=left_s) for each in searches]
    # The budget is the whole fleet's, so the slices in flight count against it.
    affordable = math.ceil(left_s / seconds) if seconds else 1
    searches = searches[: max(0, affordable - len({each.lease for each in states if each.leased}))]
    finalists.sort(key=lambda each: -each.model_seconds)
    return searches or [
        Slice(submission.id, (Member(each.index),), Phase.PROMOTE) for each in finalists if not each.leased
    ]


def _awaiting_a_first_recipe(submission: Submission, states: Sequence[KernelState]) -> list[KernelState]:
    """On a CPU, a kernel's first recipe gains far more than any other's second. So the heavy ones go first."""
    least_s, key = _HEAVY_SHARE * sum(each.model_seconds for each in states), submission.search.key
    return [
        each
        for each in major(states)
        if submission.search.tries_recipes and each.savable_seconds >= least_s and not each.settled
        if each.timing and each.timing.target.device == "CPU"
        if each.progress and not each.progress.failure and key not in each.progress.searched_s
        if each.progress.promise.get(key, FIRST_PROMISE) and not each.is_at_limit(submission)
    ]


def _owed_a_real_search(submission: Submission, states: Sequence[KernelState]) -> list[KernelState]:
    """Heavy kernels whose first tries gained nothing. They go next once the others' gains or half the budget end."""
    least_s = REAL_SEARCH_SHARE * sum(each.model_seconds for each in states)
    return [
        each
        for each in states
        if each.savable_seconds >= least_s and not (each.settled or (each.record and each.record.winners))
        if each.progress and not (each.progress.failure or each.progress.has_finalist)
        if each.progress.promise.get(submission.search.key, FIRST_PROMISE)
        if not each.has_had_a_real_search(submission)
    ]


def _least_rate(spent_s: float, states: Sequence[KernelState]) -> float:
    """What a second of search must be expected to save, when the user has chosen no budget.

    A CPU's first tries are close to its best. So the longer its search has taken, the more it must promise.
    """
    gain, as_long_again_s = LEAST_GAIN, min(max(spent_s, _LEAST_SPENT_S), _MOST_SPENT_S)
    if any(each.record and each.record.best.recipe and each.record.target.device == "CPU" for each in states):
        gain = min(_MOST_LEAST_GAIN, gain * max(1.0, spent_s / _MOST_SPENT_S) ** 2)
    return gain * sum(each.model_seconds for each in states) / as_long_again_s


def _searches(
    submission: Submission,
    spent_s: float,
    seconds: float,
    states: Sequence[KernelState],
    awaiting: Sequence[KernelState],
    workers: int,
) -> list[Slice]:
    """The most promising kernels, dealt out so that each worker has a share of them."""
    least_rate = 0.0 if submission.patient else _least_rate(spent_s, states)
    rated = [
        (each.savable_seconds * each.progress.promise.get(submission.search.key, FIRST_PROMISE), each)
        for each in awaiting or major(states)
        if each.progress and not (each.progress.failure or each.settled or each.is_at_limit(submission))
    ]
    least_rate *= not awaiting
    rated = sorted((pair for pair in rated if pair[0] > least_rate), key=lambda pair: -pair[0])
    rated, left_out = rated[: workers * MOST_MEMBERS], rated[workers * MOST_MEMBERS :]
    if left_out:  # a slice goes on until a kernel outside it is clearly better
        least_rate = max(least_rate, left_out[0][0] / 2)
    free = [Member(each.index) for _, each in rated if not each.leased]
    count = math.ceil(len(free) / math.ceil(len(rated) / workers)) if free else 0
    blank = Slice(submission.id, (), Phase.SEARCH, seconds, least_rate, one_each=bool(awaiting))
    return [replace(blank, members=tuple(free[first::count])) for first in range(count)]
