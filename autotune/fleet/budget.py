"""How a budget is kept. A search stops early enough for its finalists' races, and what still runs over is cut short."""

from __future__ import annotations

import math

from autotune.model.progress import Progress
from autotune.model.submission import Submission

LEAST_TIMED = 8  # however small the budget, this many defaults are timed, and one candidate is tried and raced
_LEAST_CUT_OFF_S = 15.0  # which needs some time
_GRACE_SHARE, _LEAST_GRACE_S = 0.05, 1.0
_DEFAULTS_SHARE = 0.5
_PROMOTION_S, _PROMOTION_RUNS = 0.2, 30  # a check and a race: their fixed cost, and how often they run the finalist


def cut_off_s(submission: Submission) -> float:
    """Once this much is spent, the submission ends, even in the middle of a check or a race."""
    if not _is_strict(submission):
        return math.inf
    return max(submission.budget_s + max(_GRACE_SHARE * submission.budget_s, _LEAST_GRACE_S), _LEAST_CUT_OFF_S)


def for_defaults_s(submission: Submission) -> float:
    """Once this much is spent, the search of the kernels that are timed goes before the timing of the lighter ones."""
    return _DEFAULTS_SHARE * submission.budget_s if _is_strict(submission) else math.inf


def kept_back_s(progress: Progress | None) -> float:
    """For the check and the race of a kernel's finalist, if it has one."""
    if progress is None or progress.default is None or (sort := progress.finalist_sort) is None:
        return 0.0
    finalist_s = progress.default.default_s * progress.standings[sort].leader
    return progress.promotion_s or _PROMOTION_S + _PROMOTION_RUNS * finalist_s


def _is_strict(submission: Submission) -> bool:
    """With no budget, every heavy kernel gets a try. A retune's budget is only for kernels whose old winner fails."""
    return submission.patient and not submission.retune
