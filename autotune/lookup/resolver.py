"""Find the records that may serve each kernel, say why a kernel has none, and keep count of what ran."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.compiler import layers, version
from autotune.compiler.offers import MISSED, UNUSABLE, Answer, Offer, Question, Runs
from autotune.errors import AutotuneError, FormatError, UsageError
from autotune.lookup import copy, usage
from autotune.lookup.file_reader import FileReader
from autotune.lookup.reader import Reader
from autotune.store import EVERY_TARGET, KernelRecords, Store, read_record, readable
from autotune.types import Candidate, Pair, Record, Target, Verdict, Workload

_MOST_BUILDS = 3  # each costs a compile if its code turns out to differ
_MOST_SIZES = 3
_MOST_PROBLEMS = 1000


class Resolver:
    def __init__(
        self,
        url: str | None,
        file: str | os.PathLike[str] | None = None,
        submit_misses: bool = False,
        warn: Callable[[str], None] = lambda problem: None,
    ) -> None:
        """`warn` is called for the first problem only."""
        if file is not None and (url or submit_misses):
            raise UsageError(
                "a store file takes the place of Redis, so it goes with neither a URL nor submitting misses"
            )
        self._reader = Reader(url, submit_misses) if file is None else FileReader(Path(file))
        self._warn, self._submitted = warn, 0
        self._usage = usage.Usage()
        self._offered: dict[Pair, Answer] = {}  # these stand while Redis is away
        self._problems: dict[object, str] = {}

    def close(self) -> None:
        self._reader.close()

    def offers(self, question: Question) -> list[Answer]:
        target, pairs = question.target, [Pair(kernel, question.target.key) for kernel in question.kernels]
        try:
            stored = self._reader.read(question.kernels)
        except AutotuneError as error:
            self.failed(f"{error}; used the local copy and tinygrad's defaults")
            return [self._offered.get(pair) or self._answer(pair.kernel, question, None) for pair in pairs]
        answers = [self._answer(kernel, question, held) for kernel, held in zip(question.kernels, stored)]
        if lacking := [at for at in range(len(question.layers)) if answers[at].cause]:
            with contextlib.suppress(AutotuneError):  # the next read says what is wrong
                for at, more in zip(lacking, self._other_sizes(target, [question.layers[at] for at in lacking])):
                    answers[at] = replace(answers[at], offers=(*answers[at].offers, *more))
        for pair, answer in zip(pairs, answers):
            self._offered.pop(pair, None)
            if answer.offers:
                self._offered[pair] = answer
        return answers

    def find(self, target: Target, kernels: Sequence[str], former: Target | None = None) -> Mapping[str, Candidate]:
        """For a program that has release 0.1.0 of autotune, which takes only its own target's records."""
        found, runs = {}, []
        for kernel, answer in zip(kernels, self.offers(Question(target, tuple(kernels), former))):
            if not answer.cause:
                found[kernel] = answer.offers[-1].candidate  # its plain opts
            state = MISSED if answer.cause else answer.offers[0].state
            runs.append(Runs(kernel, target.key, target.device, state, answer.cause, calls=1))
        self.report(runs)
        return found

    def report(self, runs: Sequence[Runs], wait: bool = False) -> None:
        for each in self._usage.add(runs):
            self._reader.count(each.device, not usage.is_miss(each))

    def failed(self, problem: str, kernel: str = "") -> None:
        """Each problem counts once, or once for each kernel that is named with it."""
        if not self._problems:
            self._warn(problem)
        if len(self._problems) < _MOST_PROBLEMS:
            self._problems[problem, kernel] = problem

    def submit(self, target: Target, workload: Workload) -> bool:
        """Returns False if it should be tried again later."""
        from autotune.fleet.submissions import Submissions

        try:
            if isinstance(self._reader, Reader):
                self._submitted += self._reader.call(
                    lambda client: Submissions(Store(client)).add_misses(workload, target), len(workload.entries)
                )
        except AutotuneError as error:
            self.failed(f"{error}; the missed kernels were not submitted")
            return False
        return True

    def stats(self) -> dict[str, Any]:
        return self._usage.stats(len(self._problems))

    def summary(self) -> str:
        return usage.summary(self.stats(), self._submitted, list(self._problems.values()))

    def _answer(self, kernel: str, question: Question, stored: KernelRecords | None) -> Answer:
        """`stored` is None while Redis is away."""
        target, held = question.target, copy.read(kernel) if stored is None else stored.records
        try:
            records = _usable_records(kernel, target, question.former, held)
        except FormatError as error:
            self.failed(f"{error}; used tinygrad's default", kernel)
            return Answer(cause=UNUSABLE)
        if stored is not None and isinstance(self._reader, Reader):
            copy.update(kernel, held, {record.target.key for record in records})
        if records and (not records[0].code or _same_code(records[0].target, target)):
            return Answer(_offers(records[0], target))
        by_build = list(dict.fromkeys(_offers(record, target) for record in records))[:_MOST_BUILDS]
        offers = tuple(dict.fromkeys(offer for each in by_build for offer in each))
        if stored is None and not offers:
            return Answer(cause="not in the local copy")
        if isinstance(self._reader, FileReader) and not held:
            return Answer(cause="not in the store file")
        return Answer(offers, _why_missing(target, stored or KernelRecords(held, True)))

    def _other_sizes(self, target: Target, wanted: Sequence[tuple[str, tuple[int, ...]]]) -> list[list[Offer]]:
        """For each layer and size, the winners of the closest sizes. One that kept its default ends the list."""
        closest = []
        for (_, ours), known in zip(wanted, self._reader.sizes(target, [layer for layer, _ in wanted])):
            gaps = sorted((layers.distance(ours, theirs), kernel) for kernel, theirs in known.items())
            closest.append([kernel for gap, kernel in gaps[:_MOST_SIZES] if gap < math.inf])
        keys = list({kernel for kernels in closest for kernel in kernels})
        offers: dict[str, list[Offer]] = {}
        for key, held, kernel in zip(keys, self._reader.read(keys), self._reader.kernels(keys)):
            records = [each for each in _of_family(key, target, held.records) if not each.is_doubtful]
            if records and kernel.data:
                gains = (
                    o for o in _offers(records[0], target) if o.verdict is Verdict.TUNED and o.tuned_s < o.default_s
                )
                offers[key] = [replace(each, code="", other_size=kernel.data) for each in gains]
        listed = (itertools.takewhile(bool, (offers[key] for key in kernels if key in offers)) for kernels in closest)
        return [list(itertools.chain.from_iterable(each)) for each in listed]


def _usable_records(kernel: str, target: Target, former: Target | None, held: Mapping[str, bytes]) -> list[Record]:
    """The target's own record, or else other tinygrad builds' that name their code. Raises FormatError."""
    for name in filter(None, (target, former)):
        if (data := held.get(name.key, held.get(EVERY_TARGET))) is not None:
            return [read_record(data, Pair(kernel, name.key))]
    return [each for each in _of_family(kernel, target, held) if each.code or _same_code(each.target, target)]


def _of_family(kernel: str, target: Target, held: Mapping[str, bytes]) -> list[Record]:
    """The records of targets that differ in tinygrad's build at most, the likeliest to serve first."""
    records = [record for data in held.values() if (record := readable(Record, data))]
    return sorted(
        (each for each in records if each.kernel == kernel and each.target.family == target.family),
        key=lambda each: (not _same_code(each.target, target), each.verdict is Verdict.UNSEARCHED, -each.created),
    )


def _same_code(theirs: Target, ours: Target) -> bool:
    return version.same_generator(theirs.tinygrad, ours.tinygrad)


def _offers(record: Record, target: Target) -> tuple[Offer, ...]:
    """Its recipe, then its opts. Our own generators make a recipe's code, so its hash is always compared."""
    plain, code = record.without_recipe, "" if _same_code(record.target, target) else record.code
    opts = Offer(plain.served, record.verdict, record.default_s, plain.tuned_s, code)
    if not record.served.recipe:
        return (opts,)
    return Offer(record.served, record.verdict, record.default_s, record.tuned_s, record.recipe_code), opts


def _why_missing(target: Target, stored: KernelRecords) -> str:
    others = [record.target for data in stored.records.values() if (record := readable(Record, data))]
    if not others:
        return "submitted but not tuned yet" if stored.submitted else "never submitted"
    return f"tuned only for {target.unlike(others)}"
