"""Where each kernel of a submission stands on one target: the one read behind both planning and reports."""

from __future__ import annotations

from dataclasses import dataclass, replace

from autotune.compiler import version
from autotune.compiler.codegen import miscompiles
from autotune.db import keys
from autotune.model.progress import Progress
from autotune.model.record import Pair, Record, Verdict
from autotune.model.submission import Submission
from autotune.model.target import Target
from autotune.model.workload import Entry
from autotune.store import Store

REAL_SEARCH_TRIALS = 8
REAL_SEARCH_SHARE = 0.01  # of the model's time. One trial is enough for the verdict on a lighter kernel


@dataclass(frozen=True)
class KernelState:
    index: int
    entry: Entry
    pair: Pair
    progress: Progress | None  # None until its default is timed for this submission
    record: Record | None
    record_bytes: bytes
    settled: bool  # it has had all the search that this submission could give it; see `settled_fields`
    lease: bytes  # the token of the slice that holds it; empty if none does
    searched_s: float = 0.0  # what finished submissions have given it of this search

    @property
    def leased(self) -> bool:
        return bool(self.lease)

    @property
    def awaits_its_guess(self) -> bool:
        return bool(self.progress and self.progress.guess_is_due)

    @property
    def timing(self) -> Record | None:
        """The record whose times a report shows: the stored one, or until there is one, the default's."""
        return self.record or (self.progress.default if self.progress else None)

    @property
    def model_seconds(self) -> float:
        """What it adds to the model's time, counting a finalist that is not verified yet. Start-up adds nothing."""
        if self.entry.startup:
            return 0.0
        times = [self.record.tuned_s] if self.record else []
        if self.progress and self.progress.default:
            times.append(self.progress.default.default_s * self.progress.best)
        return self.entry.calls * min(times, default=0.0)

    @property
    def savable_seconds(self) -> float:
        """The part of `model_seconds` that lies above the least time that any kernel takes on the device."""
        return max(0.0, self.model_seconds - self.entry.calls * (self.progress.floor_s if self.progress else 0.0))

    def is_at_limit(self, submission: Submission) -> bool:
        """A submission that searches it finds that out anew, since its workers may have more cores."""
        return bool(self.progress and self.progress.at_limit >= submission.created and self.progress.at_limit)

    def has_had_a_real_search(self, submission: Submission) -> bool:
        """Whether finding nothing faster says something about the kernel, and not only about the budget."""
        if self.progress is None:
            return False
        has_run_out = self.progress.trials > 0 and self.progress.promise.get(submission.search.key) == 0
        return self.progress.trials >= REAL_SEARCH_TRIALS or has_run_out or self.is_at_limit(submission)


def current(progress: Progress | None, submission: Submission) -> Progress | None:
    """The progress that this submission starts from.

    A failed kernel gets another try, and a forced one starts afresh.
    """
    if progress is None or progress.started >= submission.created:
        return progress
    if submission.force or progress.default is None:
        return None
    return replace(progress, failure="") if progress.failure else progress


def is_check_due(record: Record | None, progress: Progress | None, submission: Submission) -> bool:
    """Whether a worker should look at this record's code again. A submission asks for that once at most."""
    if record is None or record.verdict is not Verdict.TUNED:
        return False
    if progress and (progress.failure or progress.holder_checked >= submission.created):
        return False
    may_have_changed = record.generators != version.generators()
    return may_have_changed or record.is_outdated or submission.force or miscompiles.suspect(record.opts)


def settled_fields(submission: Submission) -> tuple[str, str]:
    """Two fields of a kernel's `settled` hash. It is settled if either holds at least the submission's budget.

    The first holds the seconds that the kernel itself has had of this search. The second holds the budget that it
    has shared with exactly these other kernels, so that the same request again searches nothing.
    """
    return submission.search.key, f"{submission.search.key}@{submission.workload_key}"


def read(store: Store, submission: Submission, hardware: Target) -> list[KernelState]:
    targets = {flags: hardware.with_flags(flags).key for flags in {entry.flags for entry in submission.entries}}
    pairs = [Pair(entry.kernel, targets[entry.flags]) for entry in submission.entries]
    # Leases first: a slice saves its progress before it lets go, so none can end unseen between the two reads.
    pipeline = store.redis.pipeline(transaction=False).mget(map(keys.lease, pairs))
    for pair in pairs:
        pipeline.hmget(keys.settled(pair), settled_fields(submission))
    leases, *marks = pipeline.execute()
    rows = zip(submission.entries, pairs, store.progress(pairs), store.records(pairs), marks, leases)
    states = []
    for index, (entry, pair, progress, (record, record_bytes), mark, lease) in enumerate(rows):
        record = None if record and record.is_untimed else record
        own_s, shared_s = (float(seconds or 0) if record and not submission.force else 0.0 for seconds in mark)
        if record and record.verdict is Verdict.UNSEARCHED:
            own_s = 0.0  # whatever its mark says, it has had too little for a verdict
        settled, progress = max(own_s, shared_s) >= submission.budget_s, current(progress, submission)
        if submission.retune and record:
            settled = record.created < submission.created or bool(progress and progress.carried)
        settled = settled and not submission.insists
        states.append(KernelState(index, entry, pair, progress, record, record_bytes, settled, lease or b"", own_s))
    return states
