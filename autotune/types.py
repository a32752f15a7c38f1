"""The nouns that every other module shares. docs/architecture.md says what each one means."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from autotune.errors import UsageError

STRATEGIES = ("guided", "beam", "mcts", "rl", "random")  # each is a module of autotune.search; the default first
MOST_PRIORITY = 1000
FIRST_PROMISE = 0.4  # the share of a kernel's time that its first second of search is taken to save
CHECK_VERSION = 4  # of the output check. It goes up whenever the check learns to see another kind of fault
_WORTH_A_RACE = 0.98
SORTS = OPTS, RECIPES = 0, 1  # of candidates. A record holds the best opts, and the best recipe if that beats them

Flags = tuple[tuple[str, int | str], ...]  # the codegen settings that differ from tinygrad's defaults, sorted
Bindings = tuple[tuple[str, int], ...]  # a value for each symbolic variable, sorted


def digest(*parts: object) -> str:
    """A short stable name for some strings, numbers and tuples of them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Opt(NamedTuple):
    """One of tinygrad's OptOps, by name, with its axis and argument."""

    op: str
    axis: int | None = None
    arg: int | tuple[int, ...] | None = None

    def __str__(self) -> str:
        return self.op if self.axis is None else f"{self.op}({self.axis},{self.arg})".replace(" ", "")


Opts = tuple[Opt, ...]


Numbers = tuple[tuple[str, int], ...]  # each with its name, sorted


@dataclass(frozen=True)
class Recipe:
    """A way to build a kernel that opts cannot say. It is only data: compiler/recipes checks it and makes the code."""

    kind: str
    numbers: Numbers = ()  # one that is left out has its kind's default
    parts: tuple[Candidate, ...] = ()  # for a kind that makes several kernels: opts, or a recipe with no parts itself

    def __post_init__(self) -> None:
        if any(part.recipe and part.recipe.parts for part in self.parts):
            raise ValueError("a recipe's part has parts of its own")

    @classmethod
    def of(cls, kind: str, parts: Iterable[Candidate] = (), **numbers: int) -> Recipe:
        return cls(kind, tuple(sorted(numbers.items())), tuple(parts))

    def with_numbers(self, **numbers: int) -> Recipe:
        return replace(self, numbers=tuple(sorted((dict(self.numbers) | numbers).items())))

    @property
    def has_tasks(self) -> bool:
        """Whether it, or one of its parts, runs on the CPU's threads."""
        return bool(dict(self.numbers).get("grain")) or any(each.recipe.has_tasks for each in self.parts if each.recipe)

    def is_of_a_kind_with(self, other: Recipe | None) -> bool:
        return other is not None and (self.kind, len(self.parts)) == (other.kind, len(other.parts))

    def __str__(self) -> str:
        numbers = ",".join(f"{name}={value}" for name, value in self.numbers)
        return f"{self.kind}({numbers})".removesuffix("()") + "".join(f" [{part}]" for part in self.parts)


@dataclass(frozen=True)
class Candidate:
    """One way to compile a kernel. compiler/codegen/build.py turns it into code."""

    opts: Opts | None  # None leaves the choice to tinygrad
    recipe: Recipe | None = None  # it takes the place of opts

    @classmethod
    def of(cls, recipe: Recipe) -> Candidate:
        return cls((), recipe)

    @property
    def kind(self) -> str:
        return self.recipe.kind if self.recipe else "opts"

    @property
    def sort(self) -> int:
        return RECIPES if self.recipe else OPTS

    def __str__(self) -> str:
        return "tinygrad's default" if self.opts is None else str(self.recipe or show_opts(self.opts))


DEFAULT = Candidate(None)
BARE = Candidate(())  # no opts at all: the reference for the output check


def short_id(kernel: str) -> str:
    """The start of a kernel's key, by which reports name it and commands find it."""
    return kernel[:8]


def show_opts(opts: Opts) -> str:
    return " ".join(map(str, opts)) or "none"


def show_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 or not seconds else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1 if seconds * scale < 100 else 0}f} {unit}"


@dataclass(frozen=True)
class Kernel:
    """One schedule AST in its canonical msgpack form."""

    data: bytes

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


@dataclass(frozen=True)
class Target:
    """The hardware and software that a timing holds for. It leaves out the device's index, the host and its cores."""

    FORMAT: ClassVar[int] = 1
    REPEATS: ClassVar[bool] = True  # many records hold the same one, so it is decoded once

    device: str
    model: str
    renderer: str
    arch: str
    compiler: str
    tinygrad: str
    flags: Flags = ()
    instructions: str = field(default="", compare=False, repr=False)  # a CPU's extensions, with spaces between them

    @cached_property
    def key(self) -> str:
        return digest(self.device, self.model, self.renderer, self.arch, self.compiler, self.tinygrad, self.flags)

    @cached_property
    def family(self) -> str:
        """A key that targets share if they differ in tinygrad's build alone."""
        return replace(self, tinygrad="").key

    def with_flags(self, flags: Flags) -> Target:
        return self if flags == self.flags else replace(self, flags=flags)

    def unlike(self, others: Iterable[Target]) -> str:
        """The first thing in which the most similar of some other targets differs from this one."""
        return min(map(self._difference, others), key=lambda found: (-found[0], found[1]))[1]

    def unlike_all(self, served: Iterable[Target]) -> str:
        """Why workers of this kind of device make no records for this target. It is "" if one does, or there is none.

        Workers adopt a workload's flags, and records outlive a tinygrad build, so neither counts.
        """
        alike = [
            replace(each, tinygrad=self.tinygrad, flags=self.flags) for each in served if each.device == self.device
        ]
        return self.unlike(alike) if alike and self not in alike else ""

    def _difference(self, theirs: Target) -> tuple[int, str]:
        """How much two targets have in common, and the first thing that they do not."""
        if (self.device, self.model) != (theirs.device, theirs.model):
            hardware = "device" if self.device != theirs.device else "CPU" if self.device == "CPU" else "GPU"
            return 0, f"another {hardware} ({theirs.device} {theirs.model})"
        if self.tinygrad != theirs.tinygrad:
            return 1, f"another tinygrad build ({theirs.tinygrad})"
        if self.compiler != theirs.compiler:
            return 2, f"another compiler ({theirs.compiler}, not {self.compiler})"
        if (self.renderer, self.arch) != (theirs.renderer, theirs.arch):
            return 3, f"another compiler set-up ({theirs.renderer} {theirs.arch})"
        flags = " ".join(f"{name}={value}" for name, value in theirs.flags)
        return 4, f"other codegen flags ({flags or 'the defaults'})"

    def __str__(self) -> str:
        flags = "".join(f", {name}={value}" for name, value in self.flags)
        return f"{self.device} ({self.model}, {self.compiler}, tinygrad {self.tinygrad}{flags})"


class WeightBuffers(NamedTuple):
    """The buffers that reach a kernel from outside its step. Where a step's do not fit the cache, they are cold."""

    slots: tuple[int, ...] = ()
    step_bytes: int = 0  # of all such buffers in the step


NO_WEIGHTS = WeightBuffers()


@dataclass(frozen=True)
class Work:
    """What one run of a kernel asks of its device. compiler/kernel/work.py counts it."""

    flops: float  # a product counts as its multiplies and adds alone
    bytes: float  # read and written, each counted once
    cold_bytes: float = 0.0  # those of them that are in no cache when it starts
    exact_flops: bool = False  # every candidate has to do all of them, in float32
    exact_bytes: bool = False  # every candidate has to move all of them, and nearly all are read


@dataclass(frozen=True)
class Peaks:
    """The most that a card, or all the cores that a worker uses, were seen to do in a second."""

    FORMAT: ClassVar[int] = 1

    flops: float  # in float32
    memory: float  # bytes read
    caches: tuple[tuple[int, float], ...] = ()  # each level's size and bytes read, smallest first
    cores: int = 1  # a card counts as one
    quiet: bool = True  # no other program was seen to take the cores, which would make the rates too low

    def raised_to(self, other: Peaks | None) -> Peaks:
        """A measurement can be too low and hardly too high, so the higher of two is the better."""
        if other is None:
            return self
        theirs = dict(other.caches)
        caches = tuple((size, max(rate, theirs.get(size, 0.0))) for size, rate in self.caches)
        flops, memory = max(self.flops, other.flops), max(self.memory, other.memory)
        return Peaks(flops, memory, caches, self.cores, self.quiet or other.quiet)


@dataclass(frozen=True)
class Sighting:
    """One kernel as capture saw it: it ran `calls` times with these variable values."""

    FORMAT: ClassVar[int] = 1

    data: bytes  # empty if the codec refused it
    label: str
    shape: str
    flags: Flags
    calls: int
    values: dict[str, int]
    refusal: str = ""
    weights: WeightBuffers = NO_WEIGHTS
    line: str = ""  # these two are as in Entry
    backward: bool = False


@dataclass(frozen=True)
class Entry:
    """A kernel as one workload uses it: how often, and under which flags and variable values."""

    kernel: str
    calls: int
    label: str
    shape: str
    flags: Flags = ()
    bindings: Bindings = ()
    weights: WeightBuffers = NO_WEIGHTS
    line: str = ""  # where in the user's program it comes from, as in `train.py:31`; empty if that is not known
    backward: bool = False  # whether it computes a gradient of that line


@dataclass(frozen=True)
class Workload:
    FORMAT: ClassVar[int] = 1

    name: str
    entries: tuple[Entry, ...]
    kernels: tuple[Kernel, ...]
    refused: tuple[str, ...] = ()  # why each kernel that the codec would not take was left out
    tinygrad: tuple[str, ...] = ()  # the folder and the build of the copy that it was captured with
    origin: Target | None = None  # the target that it ran on, if it ran on a real device


class Outcome(StrEnum):
    TIMED = "timed"
    ILLEGAL = "illegal"
    WRONG = "wrong"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"


@dataclass(frozen=True)
class Trial:
    """One try of a candidate. A kernel's first trial is its default. If a candidate has several, the last counts."""

    FORMAT: ClassVar[int] = 2

    opts: Opts
    outcome: Outcome
    ratio: float = float("inf")  # its time over the default's, found by timing it beside the leader
    binary: str = ""  # a hash of the code, so that no binary is measured twice
    compile_s: float = 0.0
    detail: str = ""
    search: str = ""  # the key of the search that proposed it
    beside: str = ""  # the binary of the leader that it was timed beside; empty once a race has timed it
    recipe: Recipe | None = None
    shares: tuple[float, ...] = ()  # how its time divides among the recipe's parts

    @classmethod
    def of(cls, candidate: Candidate, outcome: Outcome, *args: Any, **fields: Any) -> Trial:
        return replace(cls(candidate.opts or (), outcome, *args, **fields), recipe=candidate.recipe)

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.opts, self.recipe)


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

    def __post_init__(self) -> None:
        if not self.candidates:
            raise ValueError("a record has no candidate")

    @property
    def pair(self) -> Pair:
        return Pair(self.kernel, self.target.key)

    @property
    def entry(self) -> Entry:
        """Its kernel, as the workload that it was tuned for used it."""
        usage = self.target.flags, self.bindings, self.weights, self.line, self.backward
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


@dataclass(frozen=True)
class Search:
    """How a submission wants its kernels searched."""

    strategy: str = "guided"
    beam_width: int = 2
    rollouts: int = 200
    seed: int = 0
    policy: str = ""  # for rl, the digest of its checkpoint; empty for the shipped one
    opts_only: bool = False

    @property
    def tries_recipes(self) -> bool:
        return self.strategy == "guided" and not self.opts_only

    @property
    def key(self) -> str:
        """Searches with the same key try the same candidates, so the work of one counts for the other."""
        if self.tries_recipes:
            return "guided-recipes-2"  # the number goes up with new recipes, so that kernels are searched again
        setting = {"beam": self.beam_width, "mcts": self.rollouts, "rl": self.policy or None}.get(self.strategy)
        return self.strategy if setting is None else f"{self.strategy}-{setting}"


@dataclass(frozen=True)
class Terms:
    """How a workload is to be tuned. The constructor raises UsageError for a bad value."""

    search: Search
    budget_s: float | None = None
    force: bool = False
    priority: int = 1
    checkpoint: bytes = field(default=b"", repr=False)
    retune: bool = False
    insists: bool = False  # as in Submission

    def __post_init__(self) -> None:
        if self.search.strategy not in STRATEGIES:
            raise UsageError(f"unknown strategy {self.search.strategy!r}; choose from {', '.join(STRATEGIES)}")
        for name in ("beam_width", "rollouts"):
            if not isinstance(value := getattr(self.search, name), int) or value < 1:
                raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}")
        if not isinstance(self.search.seed, int) or abs(self.search.seed) >= 1 << 63:
            raise UsageError(f"the seed must be a whole number that fits 64 bits, not {self.search.seed!r}")
        if not isinstance(self.priority, int) or not 1 <= self.priority <= MOST_PRIORITY:
            raise UsageError(f"the priority must be a whole number from 1 to {MOST_PRIORITY}, not {self.priority!r}")
        if self.checkpoint and self.search.strategy != "rl":
            raise UsageError("a checkpoint goes with the strategy rl")


@dataclass(frozen=True)
class Submission:
    FORMAT: ClassVar[int] = 2

    id: str
    name: str
    entries: tuple[Entry, ...]
    device: str | None  # a device kind, or None for every target
    search: Search
    budget_s: float
    patient: bool  # the user chose the budget, so the search goes on after its gains have dried up
    force: bool
    created: float
    refused: tuple[str, ...] = ()
    target: str | None = None  # the key of the only target that may join
    priority: int = 1  # its weight in the fleet's time
    retune: bool = False  # only kernels that lack a record are wanted, and each starts from another target's winner
    origin: Target | None = None  # the target of the machine that submitted it, where that is known
    insists: bool = False  # its kernels are searched even if they are settled, or seem to be at the device's limit

    @cached_property
    def workload_key(self) -> str:
        """A key that is the same for every submission of these kernels."""
        return digest(*sorted(repr((entry.kernel, entry.flags)) for entry in self.entries))

    def selects(self, target: Target) -> bool:
        return self.device in (None, target.device) and self.target in (None, target.key)


class Standing(NamedTuple):
    """How far the search of one sort of candidate has come, in ratios to the default's time."""

    leader: float = 1.0  # that of its fastest trial
    judged: float = 1.0  # what a finalist must beat, which is usually that of the record's trial


@dataclass(frozen=True)
class Progress:
    """Where the search of one kernel on one target stands. Only the holder of its lease writes it."""

    FORMAT: ClassVar[int] = 2

    started: float
    default: Record | None = None  # the record that it gets if nothing faster is found
    failure: str = ""  # why it cannot be tuned
    trials: int = 0  # not counting the default's
    standings: tuple[Standing, ...] = (Standing(),) * len(SORTS)  # one for each sort of candidate
    promise: dict[str, float] = field(default_factory=dict)  # of each search's next candidate; 0 if it has none
    searched_s: dict[str, float] = field(default_factory=dict)  # the time that each search has spent on its trials
    races_lost: int = 0  # by its finalists, in a row
    holder_checked: float = 0.0  # when a worker last checked its record, or tried to
    floor_s: float = 0.0  # the least time that any kernel takes on the device
    carried: bool = False  # another target's record held here too, so a retune searches no further
    at_limit: float = 0.0  # when a worker last found it at the device's limit, and left it alone
    cores: int = 1  # as in Peaks, of the last worker that timed or searched it

    @property
    def best(self) -> float:
        return min(each.leader for each in self.standings)

    @property
    def finalist_sort(self) -> int | None:
        """The sort whose leader beats the record, and every earlier sort, by enough to be worth a check and a race."""
        for sort, (leader, judged) in reversed(list(enumerate(self.standings))):
            to_beat = min([judged, *(earlier.leader for earlier in self.standings[:sort])])
            if leader < _WORTH_A_RACE * to_beat and not self.failure:
                return sort
        return None

    @property
    def has_finalist(self) -> bool:
        return self.finalist_sort is not None

    def with_standing(self, sort: int, **ratios: float) -> Progress:
        changed = (each._replace(**ratios) if at == sort else each for at, each in enumerate(self.standings))
        return replace(self, standings=tuple(changed))


class Pair(NamedTuple):
    """The keys of a kernel and a target. Leases, trials and records each belong to one pair."""

    kernel: str
    target: str

    @classmethod
    def of(cls, entry: Entry, hardware: Target) -> Pair:
        return cls(entry.kernel, hardware.with_flags(entry.flags).key)

    def __str__(self) -> str:
        return f"{self.kernel}:{self.target}"
