"""Find the records that may serve each kernel, say why a kernel has none, and keep count of what ran."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune import picking
from autotune.compiler.kernel import layers
from autotune.compiler.serving.offers import UNUSABLE, Answer, Offer, Question, Runs
from autotune.errors import AutotuneError, FormatError, UsageError
from autotune.lookup import copy, usage
from autotune.lookup.file_reader import FileReader
from autotune.lookup.reader import Reader
from autotune.store import KernelRecords, Store
from autotune.types import Pair, Target, Verdict, Workload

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
            return [self._offered.get(pair) or self._answer(pair.kernel, target, None) for pair in pairs]
        answers = [self._answer(kernel, target, held) for kernel, held in zip(question.kernels, stored)]
        if lacking := [at for at in range(len(question.layers)) if answers[at].cause]:
            with contextlib.suppress(AutotuneError):  # the next read says what is wrong
                for at, more in zip(lacking, self._other_sizes(target, [question.layers[at] for at in lacking])):
                    answers[at] = replace(answers[at], offers=(*answers[at].offers, *more))
        for pair, answer in zip(pairs, answers):
            self._offered.pop(pair, None)
            if answer.offers:
                self._offered[pair] = answer
        return answers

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

    def _answer(self, kernel: str, target: Target, stored: KernelRecords | None) -> Answer:
        """`stored` is None while Redis is away."""
        held = stored or KernelRecords(copy.read(kernel), True)
        try:
            records, answer = picking.pick(kernel, target, held)
        except FormatError as error:
            self.failed(f"{error}; used tinygrad's default", kernel)
            return Answer(cause=UNUSABLE)
        if stored is not None and isinstance(self._reader, Reader):
            copy.update(kernel, held.records, {record.target.key for record in records})
        if stored is None and not records:
            return Answer(cause="not in the local copy")
        if isinstance(self._reader, FileReader) and not held.records:
            return Answer(cause="not in the store file")
        return answer

    def _other_sizes(self, target: Target, wanted: Sequence[tuple[str, tuple[int, ...]]]) -> list[list[Offer]]:
        """For each layer and size, the winners of the closest sizes. One that kept its default ends the list."""
        closest = []
        for (_, ours), known in zip(wanted, self._reader.sizes(target, [layer for layer, _ in wanted])):
            gaps = sorted((layers.distance(ours, theirs), kernel) for kernel, theirs in known.items())
            closest.append([kernel for gap, kernel in gaps[:_MOST_SIZES] if gap < math.inf])
        keys = list({kernel for kernels in closest for kernel in kernels})
        offers: dict[str, list[Offer]] = {}
        for key, held, kernel in zip(keys, self._reader.read(keys), self._reader.kernels(keys)):
            records = [each for each in picking.of_family(key, target, held.records) if not each.is_doubtful]
            if records and kernel.data:
                gains = (
                    o
                    for o in picking.offers_of(records[0], target)
                    if o.verdict is Verdict.TUNED and o.tuned_s < o.default_s
                )
                offers[key] = [replace(each, code="", other_size=kernel.data) for each in gains]
        listed = (itertools.takewhile(bool, (offers[key] for key in kernels if key in offers)) for kernels in closest)
        return [list(itertools.chain.from_iterable(each)) for each in listed]
