"""Fill a target's queue with its next slices, and finish what is done. Anyone may call it, at any time."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from autotune.db import keys
from autotune.fleet import jobs, kernel_states, presence, schedule
from autotune.fleet.kernel_states import KernelState
from autotune.fleet.schedule import Member, Phase, Slice
from autotune.fleet.submissions import Account, Submissions
from autotune.model.kernel import Flags
from autotune.model.progress import Progress
from autotune.model.record import Pair, Record, Verdict
from autotune.model.submission import Submission
from autotune.model.target import Target
from autotune.store import Store

_LOCK_MS = 5000
_BASELINES_PER_WORKER = 16
_NEGLIGIBLE_SHARE = 0.05  # a workload is fully tuned if the kernels that are still unsearched take no more of its time


class Planner:
    def __init__(self, store: Store, submissions: Submissions, hardware: Target) -> None:
        self._store, self._submissions, self._hardware = store, submissions, hardware
        self.queue = jobs.queue(store.redis, hardware)

    def plan(self, only: str | None = None, may_finish: bool = True) -> bool:
        """Whether this target has work left. With `only`, other submissions are left to other workers.

        Finishing writes records, which a producer's role does not allow.
        """
        wanted = self._submissions.open_for(self._hardware)
        ours = [(each, account) for each, account in wanted if only in (None, each.id)]
        lock, owner = keys.planning(self._hardware.key), secrets.token_hex(8).encode()
        if not ours or self.queue.count or not self._store.redis.set(lock, owner, nx=True, px=_LOCK_MS):
            return bool(ours)
        try:
            workers, unfinished = max(1, presence.live_targets(self._store)[self._hardware]), False
            chosen: list[Slice] = []
            taken: set[Pair] = set()
            for submission, account in self._in_turn(ours):
                if len(chosen) >= workers:
                    break
                states = kernel_states.read(self._store, submission, self._hardware)
                slices = schedule.next_slices(submission, account.spent_s, account.trials, states, workers)
                if may_finish and not slices and not any(each.leased for each in states):
                    self._finish(submission, states)
                    continue
                unfinished = True
                room = workers * (_BASELINES_PER_WORKER if slices and slices[0].phase is Phase.BASELINE else 1)
                payers = _other_payers(submission, [other for other, _ in wanted] if slices else [])
                for each in slices[: room - len(chosen)]:
                    if new := [one for m in each.members if (one := states[m.entry]).pair not in taken]:
                        taken.update(one.pair for one in new)
                        members = [Member(one.index, tuple(payers[one.entry.kernel, one.entry.flags])) for one in new]
                        chosen.append(replace(each, members=tuple(members)))
            jobs.enqueue(self.queue, chosen)
            return unfinished
        finally:
            self._unlock(lock, owner)

    def _unlock(self, lock: str, owner: bytes) -> None:
        """Release the planning lock if it is still ours. It may have expired and been taken by another planner.

        This uses a transaction, because a producer's role allows no Lua script.
        """

        def delete_if_ours(pipeline: Any) -> None:
            if pipeline.get(lock) == owner:
                pipeline.multi()
                pipeline.delete(lock)

        self._store.redis.transaction(delete_if_ours, lock)

    def _in_turn(self, ours: Sequence[tuple[Submission, Account]]) -> list[tuple[Submission, Account]]:
        """The submissions in the order in which to serve them: whoever has had the least time for its priority first.

        A newcomer starts level with the others, so that a stream of new submissions cannot starve a long one.
        """
        served = {each.id: its.start + its.spent_s / each.priority for each, its in ours if its.start is not None}
        level = min(served.values(), default=0.0)
        for submission in (each for each, _ in ours if each.id not in served):
            self._submissions.place_in_line(submission.id, self._hardware, level)
        return sorted(ours, key=lambda pair: (served.get(pair[0].id, level), -pair[0].priority, pair[1].spent_s))

    def _finish(self, submission: Submission, states: Sequence[KernelState]) -> None:
        """Give every kernel that has not failed a record, and close the submission for this target."""
        searched = _searched(submission, states)
        for each in states:
            if each.progress is None and not each.record_bytes:
                self._store.replace_record(Record.untimed(each.entry, self._hardware, self._store.now()), b"")
            elif each.progress and each.progress.default and not each.progress.failure:
                verdict = Verdict.DEFAULT if each.index in searched else Verdict.UNSEARCHED
                if each.record is None or (each.record.verdict, verdict) == (Verdict.UNSEARCHED, Verdict.DEFAULT):
                    strategy = submission.search.strategy if each.progress.trials else ""
                    startup = each.entry.startup and verdict is Verdict.UNSEARCHED
                    record = replace(each.progress.default, verdict=verdict, strategy=strategy, startup=startup)
                    self._store.replace_record(record, each.record_bytes)
        self._settle(submission, states, searched)
        self._submissions.finish(submission.id, self._hardware)

    def _settle(self, submission: Submission, states: Sequence[KernelState], searched: set[int]) -> None:
        """Note how much search each kernel got. One that got too little for a verdict stays open."""
        own, shared = kernel_states.settled_fields(submission)
        got_s = {
            each.index: each.progress.searched_s.get(own, 0.0)
            for each in states
            if each.progress and not (each.progress.failure or each.settled)
        }
        at_limit = {each.index for each in states if each.is_at_limit(submission)}
        missed = {index for index, seconds in got_s.items() if not (seconds and index in searched)} - at_limit
        missed_s = sum(each.savable_seconds for each in states if each.index in missed)
        is_complete = missed_s <= _NEGLIGIBLE_SHARE * sum(each.model_seconds for each in states)
        marks = []
        for each in (each for each in states if each.index in got_s):
            if got_s[each.index] > each.searched_s:
                marks.append((each.pair, own, got_s[each.index]))
            if each.index not in missed or is_complete:
                marks.append((each.pair, shared, submission.budget_s))
        self._store.settle(marks)


def _searched(submission: Submission, states: Sequence[KernelState]) -> set[int]:
    """The kernels that have had enough search for a verdict."""
    light_s = kernel_states.REAL_SEARCH_SHARE * sum(each.model_seconds for each in states)

    def is_enough(each: KernelState, progress: Progress) -> bool:
        if progress.guess_is_due and submission.search.tries_recipes:
            return False
        return each.has_had_a_real_search(submission) or (progress.trials > 0 and each.savable_seconds < light_s)

    return {
        each.index
        for each in states
        if (each.record and each.record.verdict is not Verdict.UNSEARCHED)
        or (each.progress and is_enough(each, each.progress))
    }


def _other_payers(submission: Submission, others: Sequence[Submission]) -> defaultdict[tuple[str, Flags], list[str]]:
    """Who else wants each kernel. Twenty submissions of one model share one budget's worth of search."""
    payers = defaultdict(list)
    for other in others:
        if other.id != submission.id and other.search.key == submission.search.key:
            for entry in other.entries:
                payers[entry.kernel, entry.flags].append(other.id)
    return payers
