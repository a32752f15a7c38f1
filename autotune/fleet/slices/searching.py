"""A search slice: try candidates for all of its kernels at once, and record each trial as it is made."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from autotune.fleet import budget
from autotune.fleet.schedule import Slice
from autotune.fleet.slices.context import WorkerContext
from autotune.fleet.slices.leased import KILLS_WORKERS, LeasedKernel
from autotune.model.candidate import Candidate
from autotune.model.record import Pair
from autotune.model.submission import Submission
from autotune.model.trial import Outcome, Trial
from autotune.tune.cost.history import History
from autotune.tune.search import strategies
from autotune.tune.search.joint import JointSearch
from autotune.tune.search.kernel_search import KernelSearch, Method

log = logging.getLogger("autotune")


@functools.lru_cache(maxsize=16)
def _caution_once(text: str) -> None:
    log.getChild("cautions").warning("%s", text)  # `tune` prints these too, since its report does not


def _kept_back_s(kernels: Iterable[LeasedKernel]) -> float:
    return sum(budget.kept_back_s(kernel.progress) for kernel in kernels)


class SliceSearch:
    def __init__(
        self, context: WorkerContext, submission: Submission, slice_: Slice, kernels: Sequence[LeasedKernel]
    ) -> None:
        """With no kernels, every method does nothing."""
        self._context, self._how, self._slice = context, submission.search, slice_
        self._counted_until = self._trial_began = time.monotonic()
        self._end = self._counted_until + slice_.seconds
        self._searches: dict[LeasedKernel, KernelSearch] = {}
        self._budget_end = self._counted_until + slice_.left_s + _kept_back_s(kernels)
        self._stored_relatives: dict[Pair, dict[Pair, History]] = {}
        for kernel in kernels:
            kernel.guarded(functools.partial(self._enter, kernel, submission))
        if kernels:
            context.unfinished.clear()
        searches = list(self._searches.values())
        for search in searches if slice_.one_each else ():
            search.most_trials = len(search.trials) + 1
        self._joint = JointSearch(context.measurer, searches, slice_.least_rate, context.proposers.in_background)

    def propose(self) -> Iterator[tuple[LeasedKernel, Candidate]]:
        """Each candidate as soon as it is compiled, until the slice's time is up."""
        kernels = {search: kernel for kernel, search in self._searches.items()}
        for search, candidate in self._joint.compiled(self._has_time, self._interrupted, self._slice.continues):
            yield kernels[search], candidate
            if kernels[search].failed_now:
                self._joint.drop(search)

    def measure(self, kernel: LeasedKernel, candidate: Candidate) -> Trial | None:
        """None if the kernel itself turns out to be untunable."""
        self._trial_began = time.monotonic()
        return kernel.guarded(functools.partial(self._measure, kernel, candidate))

    def record(self, kernel: LeasedKernel, trial: Trial) -> None:
        now = time.monotonic()
        self._context.metrics.count(trial, now - self._trial_began)
        kernel.add_trial(self._searches[kernel].trials, self._how.key, now - self._counted_until)
        self._counted_until = now

    def end(self) -> None:
        """Store what each kernel's next candidate promises, for the planner."""
        for kernel, search in self._searches.items():
            if not kernel.failed_now:
                kernel.guarded(functools.partial(self._leave, kernel, search))

    def feed_the_pool(self) -> None:
        if self._has_time():
            self._joint.feed()

    def keep_the_pool_busy(self) -> None:
        """On a GPU, let the pool compile for the next slice while this one promotes."""
        goes_on = self._slice.continues and self._context.unfinished and not self._interrupted()
        if goes_on and not self._context.measurer.device.on_host_cores:
            self._joint.feed()

    def _method(self, submission: Submission) -> Method:
        context, strategy = self._context, submission.search.strategy
        checkpoint, policy = context.submissions.checkpoint(submission.id), context.histories.policy
        if caution := strategies.caution(strategy, checkpoint or policy, context.measurer.device.target.device):
            _caution_once(caution)
        return Method(submission.search, strategies.load(strategy, checkpoint), context.proposers, policy)

    def _enter(self, kernel: LeasedKernel, submission: Submission) -> None:
        if history := self._context.histories.history(kernel.pair, kernel.progress):
            relatives = functools.partial(self._relatives, kernel.pair, history)
            search = KernelSearch(self._context.measurer, kernel.instance, history, self._method(submission), relatives)
            search.calls, search.floor_s = kernel.entry.calls, kernel.progress.floor_s
            search.last_promise = kernel.progress.promise.get(self._how.key, search.last_promise)
            left, tried = (
                self._context.unfinished.get((kernel.pair, self._how), {}),
                {t.candidate for t in search.trials},
            )
            search.compiling = {task: promise for task, promise in left.items() if task.candidate not in tried}
            self._searches[kernel] = search

    def _relatives(self, pair: Pair, own: History) -> list[History]:
        """The most similar kernels. Those that this slice searches count too, with the trials that they have so far."""
        searching = {kernel.pair: search for kernel, search in self._searches.items()}
        if pair not in self._stored_relatives:
            beside = {other: search.history for other, search in searching.items()}
            self._stored_relatives[pair] = self._context.histories.relatives(pair, own.scored, beside)
        found = self._stored_relatives[pair].items()
        return [
            history.with_trials(searching[other].trials) if other in searching else history for other, history in found
        ]

    def _measure(self, kernel: LeasedKernel, candidate: Candidate) -> Trial:
        search = self._searches[kernel]
        if kernel.begin("trial", candidate):
            return search.measure(candidate)
        search.trials.append(Trial.of(candidate, Outcome.CRASHED, detail=KILLS_WORKERS))
        return search.trials[-1]

    def _leave(self, kernel: LeasedKernel, search: KernelSearch) -> None:
        if search.error:
            raise search.error
        if search.has_had_its_turn and search.should_ask:
            search.ask()  # or its first try's promise would stand for its second's
        promise = max((search.promise, *search.compiling.values()))
        if search.has_candidate:
            promise = max(promise, 1e-12)  # 0 would say that the strategy has run out
        if self._slice.continues:
            self._context.unfinished[kernel.pair, self._how] = search.compiling
        kernel.save(replace(kernel.progress, promise={**kernel.progress.promise, self._how.key: promise}))
        if kernel.progress.trials:
            kernel.lease.list_as_searched()

    def _has_time(self) -> bool:
        return time.monotonic() < min(self._end, self._budget_end - _kept_back_s(self._searches))

    def _interrupted(self) -> bool:
        self._context.measurer.deadline.enforce()
        return self._context.stopping() or any(kernel.lease.cancelled for kernel in self._searches)
