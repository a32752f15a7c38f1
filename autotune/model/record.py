"""What the store keeps of a search: the best candidates that passed the check and won a race."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import ClassVar, NamedTuple

from autotune.model.candidate import BARE, Candidate, Opts
from autotune.model.kernel import NO_WEIGHTS, Bindings, Kernel, WeightBuffers, Work
from autotune.model.target import Target
from autotune.model.workload import Entry

CHECK_VERSION = 4  # of the output check. It goes up whenever the check learns to see another kind of fault


class Pair(NamedTuple):
    """The keys of a kernel and a target. Leases, trials and records each belong to one pair."""

    kernel: str
    target: str

    @classmethod
    def of(cls, entry: Entry, hardware: Target) -> Pair:
        return cls(entry.kernel, hardware.with_flags(entry.flags).key)

    def __str__(self) -> str:
        return f"{self.kernel}:{self.target}"


class Verdict(StrEnum):
    TUNED = "tuned"
    DEFAULT = "default"  # searched, and nothing beat tinygrad's own choice
    UNSEARCHED = "unsearched"  # too small a share of its workload, or the budget ended before a real search


class Verified(NamedTuple):
    """One of a record's candidates."""

    candidate: Candidate
    seconds: float
    code: str = ""  # a hash of the source and launch sizes that were raced
    binary: str = ""  # a hash of the binary that passed the check


@dataclass(frozen=True)
class Record:
    """The best verified candidates of one kernel on one target."""

    FORMAT: ClassVar[int] = 2

    kernel: str  # db/export_index.py finds a record by this field and by `layer`
    target: Target
    verdict: Verdict
    # Fastest first. The last is plain opts, and unless the record is tuned, those are tinygrad's default ones.
    candidates: tuple[Verified, ...]
    default_s: float
    spread: float = 0.0  # the standard deviation of the log of tuned/default over the interleaved rounds
    flops: float = 0.0
    label: str = ""
    shape: str = ""
    strategy: str = ""
    host: str = ""
    driver: str = ""
    created: float = 0.0
    check: int = 1  # the version of the output check that it passed
    layer: str = ""  # these two are from compiler/kernel/layers.py
    sizes: tuple[int, ...] = ()
    calls: int = 1  # these five are as in the workload that it was tuned for
    bindings: Bindings = ()
    weights: WeightBuffers = NO_WEIGHTS
    threads: int = 1  # that its best candidate was raced with. It runs on any number
    line: str = ""
    backward: bool = False
    work: Work | None = None
    shares: tuple[float, ...] = ()  # how its best recipe's time divides among the parts
    generators: str = ""  # those of the last worker that raced it, or found its code to be what was raced
    estimated: bool = False  # whether `default_s` comes from a part of the default's work
    startup: bool = False  # it is unsearched because its workload ran it only before its loop

    def __post_init__(self) -> None:
        if not self.candidates:
            raise ValueError("a record has no candidate")

    @classmethod
    def untimed(cls, entry: Entry, hardware: Target, created: float) -> Record:
        """For a kernel that the budget did not reach. Nothing is known of its default, not even its opts."""
        target, unknown = hardware.with_flags(entry.flags), (Verified(BARE, 0.0),)
        named = cls(entry.kernel, target, Verdict.UNSEARCHED, unknown, 0.0, label=entry.label, shape=entry.shape)
        used = replace(named, calls=entry.calls, bindings=entry.bindings, weights=entry.weights, startup=entry.startup)
        return replace(used, line=entry.line, backward=entry.backward, created=created)

    @property
    def is_untimed(self) -> bool:
        return self.verdict is Verdict.UNSEARCHED and not self.default_s

    @property
    def pair(self) -> Pair:
        return Pair(self.kernel, self.target.key)

    @property
    def entry(self) -> Entry:
        """Its kernel, as the workload that it was tuned for used it."""
        usage = self.target.flags, self.bindings, self.weights, self.line, self.backward, self.startup
        return Entry(self.kernel, self.calls, self.label, self.shape, *usage)

    @property
    def best(self) -> Candidate:
        return self.candidates[0].candidate

    @property
    def tuned_s(self) -> float:
        return self.candidates[0].seconds

    @property
    def plain(self) -> Verified:
        return self.candidates[-1]

    @property
    def opts(self) -> Opts:
        return self.plain.candidate.opts or ()

    @property
    def winners(self) -> tuple[Candidate, ...]:
        """The candidates that a program may compile in place of the default."""
        return tuple(each.candidate for each in self.candidates) if self.verdict is Verdict.TUNED else ()

    @property
    def is_lent(self) -> bool:
        """Whether `--nearby` may reuse this record."""
        return bool(self.layer) and self.verdict is not Verdict.UNSEARCHED

    @property
    def is_outdated(self) -> bool:
        """Whether its opts have only passed an older check. tinygrad's default opts need none."""
        return self.verdict is Verdict.TUNED and self.check < CHECK_VERSION


@dataclass(frozen=True)
class Withdrawal:
    """A record that failed a check. It is remembered so that its copies can be found, and imports of it refused."""

    FORMAT: ClassVar[int] = 2

    record: Record
    kernel: Kernel
    reason: str
