"""What a worker lends to each of its slices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from autotune.fleet.slices.history_cache import HistoryCache
from autotune.fleet.slices.leased import LeasedKernel
from autotune.fleet.submissions import Submissions
from autotune.model.record import Pair
from autotune.model.submission import Search
from autotune.store import Store
from autotune.tune.measure.measurer import Measurer
from autotune.tune.measure.pool import Task
from autotune.tune.search.proposers import Proposers

if TYPE_CHECKING:
    from autotune.monitor.metrics import WorkerMetrics


@dataclass(frozen=True)
class WorkerContext:
    store: Store
    submissions: Submissions
    measurer: Measurer
    histories: HistoryCache
    metrics: WorkerMetrics
    proposers: Proposers
    stopping: Callable[[], bool]
    # The candidates that the last search slice left in the compile pool, each with its promise.
    unfinished: dict[tuple[Pair, Search], dict[Task, float]] = field(default_factory=dict)

    def announce(self, kernel: LeasedKernel, kind: str, **figures: float) -> None:
        """Tell each submission that pays for this kernel's search."""
        hardware = self.measurer.device.target
        for submission_id in kernel.lease.payers:
            account = self.submissions.ledger(submission_id).accounts.get(hardware.key)
            spent_s = account.spent_s if account else 0.0
            self.submissions.announce(
                submission_id, kind, hardware, kernel.pair.kernel, None, spent_s=spent_s, **figures
            )
