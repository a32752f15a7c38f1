"""What the hook and its source of records tell each other. Plain data, so `autotune run` never loads tinygrad."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

from autotune.model.candidate import DEFAULT, Candidate
from autotune.model.kernel import Kernel
from autotune.model.record import Verdict
from autotune.model.target import Target

# A kernel's state is one of these, or its record's verdict.
SIMILAR, NEARBY, INSTANT, MISSED = "similar", "nearby", "instant", "missed"
UNUSABLE = "with an unusable record"


@dataclass(frozen=True)
class Question:
    FORMAT: ClassVar[int] = 1

    target: Target
    kernels: tuple[str, ...]
    layers: tuple[tuple[str, tuple[int, ...]], ...] = ()  # each kernel's layer and sizes, under `--nearby` or on a GPU
    takes_other_sizes: bool = False
    takes_similar: bool = False
    is_live: bool = False


@dataclass(frozen=True)
class Offer:
    """One candidate that may serve a kernel: a record's, or the guess."""

    candidate: Candidate
    verdict: Verdict | None  # None if no record stands behind it
    default_s: float
    tuned_s: float
    code: str = ""  # for a record of another tinygrad build: the hash that the generated code must have
    other_size: Kernel | None = None  # for a record of the same layer at another size: its kernel
    is_similar: bool = False  # the record is a similar target's
    binary: str = ""  # the hash of the binary that needs no check here
    is_guess: bool = False  # a rule chooses its candidate
    startup_calls: int = 0  # how often it runs at start-up, if that is why no search has stood by it

    @property
    def is_borrowed(self) -> bool:
        """Whether the kernel has no record of its own."""
        return bool(self.other_size) or self.is_similar or self.verdict is None

    @property
    def state(self) -> str:
        return NEARBY if self.other_size else SIMILAR if self.is_similar else str(self.verdict or INSTANT)


@dataclass(frozen=True)
class Answer:
    offers: tuple[Offer, ...] = ()  # best first
    cause: str = ""  # why the kernel misses, if none of its own records can be used

    def with_the_guess(self) -> Answer:
        """It comes after every search's winner, and before a default that no search has stood by."""
        for at, offer in enumerate(self.offers):
            if offer.verdict is Verdict.UNSEARCHED:
                guess = replace(offer, code="", binary="", is_guess=True)
                return replace(self, offers=(*self.offers[:at], guess, *self.offers[at:]))
        return replace(self, offers=(*self.offers, Offer(DEFAULT, None, 0.0, 0.0, is_guess=True)))


@dataclass(frozen=True)
class Reply:
    FORMAT: ClassVar[int] = 1

    answers: tuple[Answer, ...]  # one for each kernel of the question


class Runs(NamedTuple):
    """How often one kernel ran in one state, with what is needed to estimate its time."""

    kernel: str
    target: str
    device: str
    state: str
    cause: str
    label: str = ""
    shape: str = ""
    calls: int = 0
    default_s: float = 0.0  # this and `tuned_s` come from the kernel's own or a similar record, or are 0
    tuned_s: float = 0.0
    operations: float = 0.0  # this and `bytes` are tinygrad's estimates for one execution
    bytes: float = 0.0
    startup_calls: int = 0  # so many of its calls weigh nothing, since `tune` would never cover them


class RecordSource(Protocol):
    def offers(self, question: Question) -> Sequence[Answer]:
        """One answer for each kernel of the question. It may be called from a background thread."""

    def report(self, runs: Sequence[Runs], wait: bool) -> None:
        """What ran since the last report. Without `wait` it must return at once."""

    def failed(self, problem: str, kernel: str = "") -> None:
        """A record could not be used, or the lookup itself went wrong."""

    def say(self, news: str) -> None:
        """Tell the user now. It must return at once."""
