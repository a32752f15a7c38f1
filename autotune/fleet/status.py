"""A submission's report. Its fields are the CLI's JSON and what `Producer` returns, so they only ever grow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from autotune.fleet import kernel_states, presence
from autotune.fleet.kernel_states import KernelState
from autotune.fleet.submissions import Account, Ledger, Submissions
from autotune.model.plain_words import in_words
from autotune.model.record import Record, Verdict
from autotune.model.submission import Submission
from autotune.model.target import Peaks, Target
from autotune.store import Store
from autotune.tune.measure import roofline


@dataclass(frozen=True)
class KernelReport:
    kernel: str
    label: str
    shape: str
    calls: int
    state: str  # pending, searching, tuned, default, unsearched or skipped
    reason: str  # why it was skipped
    trials: int
    default_s: float | None
    tuned_s: float | None
    gflops: float | None
    opts: tuple[str, ...]
    kind: str = "opts"  # or that of the recipe that has beaten them
    recipe: str = ""
    share: float = 0.0  # of its target's tuned time
    line: str = ""  # as in `train.py:31`; empty if that is not known
    backward: bool = False
    gb_per_s: float | None = None
    flops_per_byte: float | None = None
    of_limit: float | None = None  # from 0 to 1
    limit: str = ""  # which one binds: arithmetic, memory or cache
    threads: int = 1  # that it was raced with
    left_alone: bool = False  # its search was ended because it is at that limit
    winner: str = ""  # what won, in plain words; empty unless it is tuned
    refused: int = 0  # how many of its candidates the output check refused
    refused_why: str = ""  # the commonest reason
    estimated: bool = False  # whether `default_s` comes from a part of the default's work
    startup: bool = False  # it runs only before the program's loop, so it is not searched and is in no total
    guess_untried: bool = False  # it may have an instant recipe that is faster than `tuned_s`

    @property
    def counted_calls(self) -> int:
        return 0 if self.startup else self.calls

    @property
    def left_s(self) -> float:
        """What it still takes, over all its calls."""
        return self.counted_calls * (self.tuned_s or 0)


@dataclass(frozen=True)
class TargetReport:
    target: str
    workers: int
    finished: bool
    spent_s: float
    trials: int
    default_s: float
    tuned_s: float
    speedup: float
    kernels: tuple[KernelReport, ...]  # heaviest first, by their defaults' time
    peaks: Peaks | None = None


@dataclass(frozen=True)
class Report:
    id: str
    workload: str
    state: str  # waiting, running, done, failed or cancelled
    detail: str  # what it waits for, or why it failed
    strategy: str
    budget_s: float
    trials: int
    speedup: float  # the least among its targets
    refused: tuple[str, ...]
    targets: tuple[TargetReport, ...]
    caution: str = ""  # why its records will not serve the machine that submitted it, or that the fleet is mixed

    @property
    def ended(self) -> bool:
        return self.state not in ("waiting", "running")


def report(store: Store, submissions: Submissions, submission_id: str) -> Report:
    submission, ledger = submissions.get(submission_id), submissions.ledger(submission_id)
    live = presence.live_targets(store)
    targets = tuple(_target(store, submission, account, live[account.target]) for account in ledger.accounts.values())
    submissions.require(submission_id)  # last, so that nothing above was read from an emptied Redis
    state, detail = _state(submission, ledger, targets, live)
    return Report(
        id=submission.id,
        workload=submission.name,
        state=state,
        detail=detail,
        strategy=submission.search.strategy,
        budget_s=submission.budget_s,
        trials=sum(target.trials for target in targets),
        speedup=min((target.speedup for target in targets), default=1.0),
        refused=submission.refused,
        targets=targets,
        caution=presence.of_another_release(store) or _caution(submission, ledger),
    )


def _state(
    submission: Submission, ledger: Ledger, targets: tuple[TargetReport, ...], live: Mapping[Target, int]
) -> tuple[str, str]:
    if ledger.cancelled:
        return "cancelled", ""
    if ledger.done:
        kernels = [kernel for target in targets for kernel in target.kernels]
        if all(kernel.state == "skipped" for kernel in kernels):
            return "failed", f"no kernel could be tuned; the first was {kernels[0].reason}"
        return "done", ""
    lacking = waits_for(submission, ledger, live)
    return ("waiting", f"waiting for {lacking}") if lacking else ("running", "")


def waits_for(submission: Submission, ledger: Ledger, live: Mapping[Target, int]) -> str:
    """What an open submission lacks, or "" if a worker is on it."""
    unfinished = [account.target for account in ledger.accounts.values() if not account.finished]
    if any(target in live for target in unfinished) or (not ledger.accounts and any(map(submission.selects, live))):
        return ""
    if unfinished:
        return f"a worker on {unfinished[0]}"
    if (
        submission.target
        and submission.origin
        and (others := [each for each in live if each.device == submission.device])
    ):
        return f"a worker on {submission.origin}; the live ones have {submission.origin.unlike(others)}"
    start = f"start one with: autotune worker --device {submission.device or 'DEVICE'}"
    return f"a worker on {submission.device or 'any device'}; {start}"


def _caution(submission: Submission, ledger: Ledger) -> str:
    origin = submission.origin
    if origin and (difference := origin.unlike_all(account.target for account in ledger.accounts.values())):
        return f"its records will not serve the machine that submitted it: its workers have {difference}"
    return ""


def _target(store: Store, submission: Submission, account: Account, workers: int) -> TargetReport:
    states = kernel_states.read(store, submission, account.target)
    peaks = _peaks(store.peaks(account.target), states)
    kernels = [_with_rates(_kernel(each, submission, account.finished), each, peaks) for each in states]
    kernels.sort(key=lambda kernel: -kernel.counted_calls * (kernel.default_s or 0))
    default_s = sum(kernel.counted_calls * (kernel.default_s or 0) for kernel in kernels)
    tuned_s = sum(kernel.left_s for kernel in kernels)
    return TargetReport(
        target=str(account.target),
        workers=workers,
        finished=account.finished,
        spent_s=account.spent_s,
        trials=account.trials,
        default_s=default_s,
        tuned_s=tuned_s,
        speedup=default_s / tuned_s if tuned_s else 1.0,
        kernels=tuple(replace(kernel, share=kernel.left_s / (tuned_s or 1)) for kernel in kernels),
        peaks=peaks,
    )


def _peaks(measured: Mapping[int, Peaks], states: Sequence[KernelState]) -> Peaks | None:
    """A target's workers may differ in their cores. These are the peaks of the most that the kernels have had."""
    cores = [each.progress.cores for each in states if each.progress]
    most = max([1, *cores, *(each.record.threads for each in states if each.record)])
    return measured.get(min((count for count in measured if count >= most), default=max(measured, default=0)))


def _kernel(each: KernelState, submission: Submission, is_finished: bool) -> KernelReport:
    progress, timing = each.progress, each.timing
    failure = progress.failure if progress else ""
    if each.record and (each.record.verdict is Verdict.TUNED or not failure):
        state = each.record.verdict.value
    elif failure or is_finished:
        state = "skipped" if failure else Verdict.UNSEARCHED.value
    else:
        state = "searching" if progress and progress.trials else "pending"
    return KernelReport(
        kernel=each.entry.kernel,
        label=each.entry.label,
        shape=each.entry.shape,
        calls=each.entry.calls,
        state=state,
        reason=failure,
        trials=progress.trials if progress else 0,
        default_s=timing.default_s if timing else None,
        tuned_s=timing.tuned_s if timing else None,
        gflops=timing.flops / timing.tuned_s / 1e9 if timing else None,
        opts=tuple(map(str, timing.opts)) if timing else (),
        kind=timing.best.kind if timing else "opts",
        recipe=str(timing.best.recipe or "") if timing else "",
        line=each.entry.line,
        backward=each.entry.backward,
        threads=timing.threads if timing else 1,
        left_alone=each.is_at_limit(submission),
        winner=in_words(timing.best, timing.threads) if timing and timing.winners else "",
        refused=progress.refused if progress else 0,
        refused_why=progress.refused_why if progress else "",
        estimated=bool(timing and timing.estimated),
        startup=each.entry.startup,
        guess_untried=each.awaits_its_guess and _is_on_cpu_opts(timing),
    )


def _is_on_cpu_opts(record: Record | None) -> bool:
    return record is not None and record.target.device == "CPU" and not record.best.recipe


def _with_rates(kernel: KernelReport, each: KernelState, peaks: Peaks | None) -> KernelReport:
    """A record that has no count of its bytes gets none, until its kernel is searched again."""
    default = each.progress.default if each.progress else None
    work = next((record.work for record in (each.record, default) if record and record.work), None)
    if not (work and work.bytes and kernel.tuned_s):
        return kernel
    limit = roofline.binding(work, kernel.tuned_s, peaks) if peaks else None
    kernel = replace(kernel, gb_per_s=work.bytes / kernel.tuned_s / 1e9, flops_per_byte=work.flops / work.bytes)
    return replace(kernel, of_limit=min(1.0, limit.share), limit=limit.name) if limit else kernel
