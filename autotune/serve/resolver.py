"""Find the records that may serve each kernel, say why a kernel has none, and keep count of what ran."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.compiler.kernel import layers
from autotune.errors import AutotuneError, FormatError, UsageError
from autotune.model.kernel import Kernel
from autotune.model.record import Pair, Record, Verdict
from autotune.model.target import Target
from autotune.model.workload import Workload
from autotune.serve import local_copy, picking, usage
from autotune.serve.file_reader import FileReader, merit
from autotune.serve.offers import UNUSABLE, Answer, Offer, Question, Runs
from autotune.serve.options import ONLY_A_FILE
from autotune.serve.redis_reader import Reader
from autotune.store import KernelRecords, Store, readable

_MOST_SIZES = 3
_MOST_PROBLEMS = 1000


class Resolver:
    def __init__(
        self,
        url: str | None,
        files: Sequence[str] = (),
        submit_misses: bool = False,
        warn: Callable[[str], None] = lambda problem: None,
        say: Callable[[str], None] = lambda news: None,
    ) -> None:
        """`warn` is called for the first problem only. Given `files` here, it asks no Redis."""
        if files and (url or submit_misses):
            raise UsageError(ONLY_A_FILE)
        self._files = FileReader()
        for path in files:
            self.add_file(path)
        self._redis = None if files else Reader(url, submit_misses)
        self._warn, self.say = warn, say
        self._submitted, self._is_live = 0, False
        self._usage = usage.Usage()
        self._offered: dict[Pair, Answer] = {}  # these stand while Redis is away
        self._could_borrow: set[Pair] = set()  # the kernels that `--nearby` would have had offers for
        self._problems: dict[object, str] = {}

    def add_file(self, path: str) -> bool:
        """Raises FormatError for a bad file. It always returns True, where a `Client` may not."""
        self._files.add(Path(path))
        return True

    def close(self) -> None:
        if self._redis:
            self._redis.close()

    def offers(self, question: Question) -> list[Answer]:
        target, pairs = question.target, [Pair(kernel, question.target.key) for kernel in question.kernels]
        self._is_live |= question.is_live
        try:
            stored = self._in_redis(question.kernels)
        except AutotuneError as error:
            self.failed(f"{error}; used the local copy and tinygrad's defaults")
            return [self._standing(pair, question) or self._answer(pair.kernel, question, None) for pair in pairs]
        answers = [self._answer(kernel, question, held) for kernel, held in zip(question.kernels, stored)]
        if lacking := [at for at in range(len(question.layers)) if answers[at].cause]:
            with contextlib.suppress(AutotuneError):  # the next read says what is wrong
                for at, more in zip(lacking, self._other_sizes(target, [question.layers[at] for at in lacking])):
                    if question.takes_other_sizes:
                        answers[at] = replace(answers[at], offers=(*answers[at].offers, *more))
                    elif more:
                        self._could_borrow.add(pairs[at])
        for pair, answer in zip(pairs, answers):
            self._offered.pop(pair, None)
            if answer.offers:
                self._offered[pair] = answer
        return answers

    def report(self, runs: Sequence[Runs], wait: bool = False) -> None:
        for each in self._usage.add(runs):
            if self._redis:
                self._redis.count(each.device, not usage.is_miss(each))

    def failed(self, problem: str, kernel: str = "") -> None:
        """Each problem counts once, or once for each kernel that is named with it."""
        if not self._problems:
            self._warn(problem)
        if len(self._problems) < _MOST_PROBLEMS:
            self._problems[problem, kernel] = problem

    def submit(self, target: Target, workload: Workload) -> bool:
        """Returns False if it should be tried again later."""
        if not self._redis:
            return True
        from autotune.fleet.submissions import Submissions

        try:
            count = self._redis.call(
                lambda client: Submissions(Store(client)).add_misses(workload, target), len(workload.entries)
            )
        except AutotuneError as error:
            self.failed(f"{error}; the missed kernels were not submitted")
            return False
        self._submitted += count
        if count and self._is_live:
            self.say(f"submitted {count} kernel{'s' * (count > 1)} for tuning")
        return True

    def stats(self) -> dict[str, Any]:
        return self._usage.stats(len(self._problems))

    def summary(self) -> str:
        at_the_end = self._usage.covered_at_the_end() if self._is_live else None
        notes = [f"submitted {self._submitted} for tuning"] * bool(self._submitted)
        if count := len(self._could_borrow & self._usage.missed()):
            notes.append(f"--nearby would refit {count} from other sizes")
        return usage.summary(self.stats(), [*notes, *list(self._problems.values())[:1]], at_the_end)

    def _in_redis(self, kernels: Sequence[str]) -> list[KernelRecords]:
        return self._redis.read(kernels) if self._redis else [KernelRecords({}, False) for _ in kernels]

    def _with_files(self, kernel: str, held: KernelRecords) -> KernelRecords:
        """Where Redis and a file both have a record for a target, the better one counts."""
        try:
            [in_files] = self._files.read([kernel])
        except FormatError as error:
            self.failed(f"{error}; used tinygrad's default", kernel)
            return held
        records = dict(held.records)
        for target, data in in_files.records.items():
            other = readable(Record, records.get(target))
            if not other or ((record := readable(Record, data)) and merit(record) > merit(other)):
                records[target] = data
        return replace(held, records=records)

    def _standing(self, pair: Pair, question: Question) -> Answer | None:
        """The last answer for this kernel, unless that was for another process that takes more than this one."""
        answer = self._offered.get(pair)
        if answer and not question.takes_similar and any(each.is_similar for each in answer.offers):
            return None
        return answer

    def _answer(self, kernel: str, question: Question, stored: KernelRecords | None) -> Answer:
        """`stored` is None while Redis is away."""
        held = self._with_files(kernel, stored or KernelRecords(local_copy.read(kernel), True))
        try:
            records, answer = picking.pick(kernel, question.target, held, question.takes_similar)
        except FormatError as error:
            self.failed(f"{error}; used tinygrad's default", kernel)
            return Answer(cause=UNUSABLE)
        if stored is not None and self._redis:
            local_copy.update(kernel, stored.records, {record.target.key for record in records})
        if stored is None and not records:
            return Answer(cause="not in the local copy")
        if not self._redis and not held.records:
            return Answer(cause="not in the store file")
        return answer

    def _other_sizes(self, target: Target, wanted: Sequence[tuple[str, tuple[int, ...]]]) -> list[list[Offer]]:
        """For each layer and size, the winners of the closest sizes. One that kept its default ends the list."""
        closest = []
        for (_, ours), known in zip(wanted, self._sizes(target, [layer for layer, _ in wanted])):
            gaps = sorted((layers.distance(ours, theirs), kernel) for kernel, theirs in known.items())
            closest.append([kernel for gap, kernel in gaps[:_MOST_SIZES] if gap < math.inf])
        keys = list({kernel for kernels in closest for kernel in kernels})
        offers: dict[str, list[Offer]] = {}
        for key, held, kernel in zip(keys, self._in_redis(keys), self._kernels(keys)):
            records = picking.of_family(picking.records_in(self._with_files(key, held), key), target)
            if records and kernel.data:
                gains = (
                    o
                    for o in picking.offers_of(records[0], target)
                    if o.verdict is Verdict.TUNED and o.tuned_s < o.default_s
                )
                offers[key] = [replace(each, code="", binary="", other_size=kernel) for each in gains]
        listed = (itertools.takewhile(bool, (offers[key] for key in kernels if key in offers)) for kernels in closest)
        return [list(itertools.chain.from_iterable(each)) for each in listed]

    def _sizes(self, target: Target, names: Sequence[str]) -> list[dict[str, tuple[int, ...]]]:
        found = self._files.sizes(target, names)
        for known, more in zip(found, self._redis.sizes(target, names) if self._redis else ()):
            known |= more
        return found

    def _kernels(self, keys: Sequence[str]) -> list[Kernel]:
        found = self._files.kernels(keys)
        for at, kernel in enumerate(self._redis.kernels(keys) if self._redis else ()):
            found[at] = kernel if kernel.data else found[at]
        return found
