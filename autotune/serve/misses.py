"""Count the kernels that missed, and hand them to the fleet from a background thread and at exit."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from autotune.compiler.kernel import capture
from autotune.db.workload_names import MISSES_OF, NAME_VARIABLE
from autotune.model.kernel import Flags
from autotune.model.target import Target
from autotune.model.workload import Sighting, Workload
from autotune.serve.offers import Answer, Question, RecordSource, Runs
from autotune.serve.usage import is_miss
from autotune.system import scripts
from autotune.workloads.tally import Tally

MOST_KERNELS = 512  # in one process's life: a program that makes new shapes forever must not flood the fleet
QUIET_S, EVERY_S = 5.0, 60.0  # they are sent once no new one has turned up for a while, and at least this often


class Submitter(RecordSource, Protocol):
    def submit(self, target: Target, workload: Workload) -> bool:
        """Returns False if it should be tried again later."""


class Misses:
    """Wraps the hook's source of records, to note the kernels that it has no record for."""

    def __init__(self, source: Submitter) -> None:
        self._source, self._tally, self._pid = source, Tally(), os.getpid()
        self._unsent: dict[tuple[str, Flags], Target] = {}
        self._noted: set[tuple[str, Flags]] = set()
        self._targets: dict[str, Target] = {}
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._stop_watching = capture.watch(self._count)
        threading.Thread(target=self._send_now_and_then, daemon=True).start()

    def offers(self, question: Question) -> Sequence[Answer]:
        self._targets[question.target.key] = question.target
        return self._source.offers(question)

    def report(self, runs: Sequence[Runs], wait: bool) -> None:
        """A kernel whose record is unusable is sent too: a worker withdraws a wrong record, and searches again."""
        self._source.report(runs, wait)
        for each in (each for each in runs if each.target in self._targets):
            target = self._targets[each.target]
            if not is_miss(each):
                self._unsent.pop((each.kernel, target.flags), None)
            elif (each.kernel, target.flags) not in self._noted and len(self._noted) < MOST_KERNELS:
                self._noted.add((each.kernel, target.flags))
                self._unsent[each.kernel, target.flags] = target.with_flags(())

    def failed(self, problem: str, kernel: str = "") -> None:
        self._source.failed(problem, kernel)

    def say(self, news: str) -> None:
        self._source.say(news)

    def close(self) -> None:
        if not self._stopped.is_set():
            self._stopped.set()
            self._stop_watching()
            self._send()

    def _count(self, sightings: list[Sighting]) -> None:
        if os.getpid() == self._pid:  # in a fork, the lock may have been copied while held
            with self._lock:
                self._tally.add(sightings)

    def _send_now_and_then(self) -> None:
        noted, last_sent = 0, time.monotonic()
        while not self._stopped.wait(QUIET_S):
            if noted == len(self._noted) or time.monotonic() > last_sent + EVERY_S:
                self._send()
                last_sent = time.monotonic()
            noted = len(self._noted)

    def _send(self) -> None:
        if not self._unsent or os.getpid() != self._pid:
            return
        name = os.environ.get(NAME_VARIABLE) or MISSES_OF + (scripts.of_this_process() or "python")
        with self._lock:
            seen = self._tally.workload(name)
            listed = {(each.kernel, each.flags): each for each in (*seen.entries, *seen.grouped)}.values()
            targets = {entry: self._unsent.pop((entry.kernel, entry.flags), None) for entry in listed}
        for target in filter(None, set(targets.values())):
            entries = tuple(entry for entry in listed if targets[entry] == target)
            wanted = {entry.kernel for entry in entries}
            kernels = tuple(kernel for kernel in seen.kernels if kernel.key in wanted)
            missed = replace(seen, entries=entries, kernels=kernels, refused=(), grouped=())
            if not self._source.submit(target, missed):
                self._unsent.update({(entry.kernel, entry.flags): target for entry in entries})
