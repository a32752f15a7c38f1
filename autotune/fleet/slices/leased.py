"""The kernel that a slice works on, with its progress. Searching and promotion both write through it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from redis import RedisError

from autotune.errors import AutotuneError, FormatError, one_line
from autotune.fleet.lease import Lease, LeaseLost
from autotune.model.candidate import BARE, Candidate
from autotune.model.kernel import short_id
from autotune.model.program import KernelInstance
from autotune.model.progress import Progress
from autotune.model.record import Pair, Record
from autotune.model.trial import Trial
from autotune.model.workload import Entry
from autotune.store import Store
from autotune.tune.measure.measurer import Measurer, Untunable
from autotune.tune.measure.sandbox import DeviceSick
from autotune.tune.search.trials import with_leaders

T = TypeVar("T")
KILLS_WORKERS = "it took two workers down"
log = logging.getLogger("autotune")


@dataclass(eq=False)
class LeasedKernel:
    store: Store
    measurer: Measurer
    lease: Lease
    entry: Entry
    pair: Pair
    progress: Progress
    failed_now: bool = False

    @cached_property
    def instance(self) -> KernelInstance:
        return KernelInstance.of(self.store.kernel(self.entry.kernel), self.entry)

    @property
    def name(self) -> str:
        return f"{short_id(self.entry.kernel)} {self.entry.label} {self.entry.shape}"

    @property
    def default(self) -> Record:
        """Its default's opts and time, once that has been timed."""
        assert self.progress.default is not None
        return self.progress.default

    def guarded(self, step: Callable[[], T]) -> T | None:
        """Take a step, and return its result, or None if it failed. A kernel that cannot be tuned fails alone.

        One stall or death of the sandbox may be chance, so a default that fails is given a second try.
        """
        try:
            try:
                return step()
            except Untunable as error:
                log.info("%s: trying again, since %s", self.name, error)
                self.lease.retract()
                return step()
        except (Untunable, FormatError) as error:
            self.fail(str(error))
        except (LeaseLost, RedisError, AutotuneError, OSError):
            raise  # the trouble is with Redis, the device or this machine, and not with the kernel
        except Exception as error:
            log.debug("a slice failed", exc_info=True)
            self.fail(f"an internal error stopped its search: {type(error).__name__}: {one_line(error)}")
        return None

    def fail(self, reason: str) -> None:
        log.warning("skipped %s: %s", self.name, reason)
        self.save(replace(self.progress, failure=reason, started=self.store.now()))
        self.failed_now = True

    def begin(self, what: str, candidate: Candidate = BARE) -> bool:
        """Mark a run as begun, until the next save. False if two workers began it before and never came back."""
        if (attempt := self.lease.start(what, candidate)) == 2:
            # A second crash condemns this run for the whole fleet, so first make sure that the device is healthy.
            try:
                self.measurer.check_device()
            except DeviceSick:
                self.lease.retract()
                raise
        return attempt <= 2

    def save(self, progress: Progress, trial: Trial | None = None) -> None:
        self.progress = progress
        self.lease.save(progress, trial)

    def add_trial(self, trials: Sequence[Trial], search_key: str, took_s: float) -> None:
        """Store the last of its trials, which is new."""
        trial, progress = trials[-1], with_leaders(self.progress, trials)
        log.debug("%s: %s %.3f %s %s", self.name, trial.outcome, trial.ratio, trial.candidate, trial.detail)
        if trial.is_refused:
            progress = progress.with_refusals(trials)
        searched_s = {**progress.searched_s, search_key: progress.searched_s.get(search_key, 0.0) + took_s}
        self.save(replace(progress, trials=progress.trials + 1, searched_s=searched_s), trial)

    def rewrite(self, progress: Progress, trials: list[Trial]) -> None:
        """Store corrected trials in place of the old ones, and find the leaders among them."""
        self.progress = with_leaders(progress, trials).with_refusals(trials)
        self.lease.rewrite(self.progress, trials)
