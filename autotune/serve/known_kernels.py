"""The kernels that a program has run: what each compiles to now, and when to look it up again."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from autotune.compiler.kernel import label, layers
from autotune.compiler.runtime import schedules
from autotune.compiler.runtime.builder import Builder
from autotune.compiler.runtime.recomputed import RecomputedSums
from autotune.compiler.runtime.schedules import Call, Schedule, Use
from autotune.model.target import Target
from autotune.serve.choices import Choice
from autotune.serve.offers import MISSED, Answer, Question, RecordSource, Runs
from autotune.serve.options import Options

FIRST_PAUSE_S, LONGEST_PAUSE_S = 2.0, 20.0  # between two lookups of one kernel


class KnownKernel:
    """There is one for each device and set of flags that the kernel has run under."""

    def __init__(self, use: Use, builder: Builder) -> None:
        self.builder, self.device, self.why_default = builder, use.device, use.why_default
        self.choice = Choice(use.ast)
        self.answer: Answer | None = None  # the last one that was acted on
        self.work = 0.0, 0.0  # operations and bytes, once it is compiled
        self.members_hit = False  # it is a group with no record, and each of its members has its own
        self._names = label.label(use.ast), label.shape(use.ast)
        self.make_due()

    def is_apart(self, choice: Choice) -> bool:
        """Whether it is a group whose members run one by one on this choice."""
        return bool(self.builder.members) and not choice.candidate.recipe

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def make_due(self) -> None:
        self._due, self._pause_s = 0.0, FIRST_PAUSE_S

    def was_looked_up(self) -> None:
        self._due, self._pause_s = time.monotonic() + self._pause_s, min(2 * self._pause_s, LONGEST_PAUSE_S)

    def take_runs(self, choice: Choice) -> Runs:
        """How often this choice has run since it was last asked. The count is then reset."""
        calls, choice.calls = choice.calls, 0
        offer, target = choice.offer, self.builder.target
        times = (offer.default_s, offer.tuned_s) if offer and not offer.other_size else (0.0, 0.0)
        state, cause = offer.state if offer else MISSED, "" if choice.is_hit else choice.cause
        where = self.builder.kernel.key, target.key, target.device
        return Runs(*where, state, cause, *self._names, calls, *times, *self.work, offer.startup_calls if offer else 0)


class KnownKernels:
    def __init__(self, source: RecordSource, options: Options) -> None:
        self._source, self._options = source, options
        self._known: dict[Use, KnownKernel | None] = {}  # None for one that cannot be tuned
        self._recomputed = RecomputedSums()
        self.misses_expire = not options.live  # under `--live`, a background thread looks them up again

    def __len__(self) -> int:
        return len(self._known)

    def all(self) -> list[KnownKernel]:
        return list(filter(None, self._known.copy().values()))

    def find(self, schedule: Schedule, misaligned_inputs: Mapping[int, int]) -> dict[Call, KnownKernel]:
        """The kernel of each call that can be tuned."""
        found = {}
        for call, use in schedules.uses(schedule, misaligned_inputs, self._recomputed).items():
            if use not in self._known:
                builder = schedules.builder_of(use)
                self._known[use] = KnownKernel(use, builder) if builder else None
            if known := self._known[use]:
                found[call] = known
        return found

    def is_wanted(self, known: KnownKernel) -> bool:
        """Whether a compile should look it up."""
        return known.answer is None or (self.misses_expire and not known.choice.is_hit and known.is_due())

    def new_answers(self, kernels: Iterable[KnownKernel]) -> Iterator[tuple[KnownKernel, Answer]]:
        """Look kernels up, and yield those whose answer has changed. This touches nothing of tinygrad's."""
        groups: defaultdict[Target, list[KnownKernel]] = defaultdict(list)
        for known in kernels:
            if not known.why_default:
                groups[known.builder.target].append(known)
            elif known.answer != (answer := Answer(cause=known.why_default)):
                known.answer = answer
                yield known, answer
        for target, group in groups.items():
            for known, answer in zip(group, self._source.offers(self._question(target, group))):
                known.was_looked_up()
                known.members_hit = bool(known.builder.members and answer.cause) and self._members_hit(known)
                if target.device == "CPU" and not (self._options.exact or known.members_hit):
                    answer = answer.with_the_guess()
                if answer != known.answer:
                    known.answer = answer
                    yield known, answer

    def _members_hit(self, group: KnownKernel) -> bool:
        """Their records then come before the group's guess, so a store that covered a program goes on doing so."""
        keys = tuple(member.key for member in group.builder.members)
        question = Question(group.builder.target, keys, is_live=self._options.live)
        return not any(answer.cause for answer in self._source.offers(question))

    def _question(self, target: Target, group: list[KnownKernel]) -> Question:
        options, kernels = self._options, [known.builder.kernel for known in group]
        sizes = tuple(map(layers.layer_of, kernels)) if options.nearby or target.device != "CPU" else ()
        keys = tuple(kernel.key for kernel in kernels)
        return Question(target, keys, sizes, options.nearby, not options.exact, options.live)
