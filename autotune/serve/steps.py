"""Serve a running program: count what each step executes, and take up new programs between steps."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from autotune.compiler.runtime.patches import Patches
from autotune.compiler.runtime.schedules import Schedule
from autotune.serve.checking import Checker
from autotune.serve.choices import Choice
from autotune.serve.hook import Hook
from autotune.serve.known_kernels import KnownKernel, KnownKernels
from autotune.serve.offers import RecordSource
from autotune.serve.options import Options

_REPORT_EVERY_S = 1.0


class Steps:
    """It is attached to tinygrad until it is closed."""

    def __init__(self, source: RecordSource, options: Options) -> None:
        self._source, self._kernels, checker = source, KnownKernels(source, options), Checker(source.say)
        self._hook = Hook(source, self._kernels, checker)
        self._unreported: dict[Choice, KnownKernel] = {}
        self._counting = threading.Lock()  # guards `_unreported`, and each choice's count
        self._next_report, self._pid = time.monotonic() + _REPORT_EVERY_S, os.getpid()
        self._first_thread = 0
        self.generation = 0  # goes up whenever kernels get new programs
        self._undo, self._updates = contextlib.ExitStack(), None
        self._undo.callback(checker.close)
        if options.live:
            from autotune.serve.live import Updates

            self._updates = self._undo.enter_context(contextlib.closing(Updates(source, self._kernels, checker)))
        Patches(self, self._undo)

    def close(self) -> None:
        self._undo.close()
        self.report(wait=True)

    def ask_again(self) -> None:
        """There are new records. Each miss is looked up when it is next compiled, or sooner by a background thread."""
        for known in self._kernels.all():
            known.make_due()

    def compile(
        self, schedule: Schedule, misaligned_inputs: Mapping[int, int], runs_now: bool
    ) -> tuple[Schedule, _Served | None]:
        compiled, kernels, changed = self._hook.compile(schedule, misaligned_inputs)
        served = _Served(self, kernels) if kernels else None
        if served and runs_now:
            served.count_a_run()
        if changed:
            self._note(changed)
            self.report(wait=True)
        return compiled, served

    def between_steps(self) -> None:
        self._notice_a_fork()
        self._first_thread = self._first_thread or threading.get_ident()
        if threading.get_ident() != self._first_thread:
            # While tinygrad compiles, no thread may use a device. So a threaded program must not recompile its misses.
            self._kernels.misses_expire = False
        if self._updates and (changed := self._updates.take_up()):
            self.generation += 1
            self._note(changed)
        if time.monotonic() > self._next_report:
            self.report(wait=False)

    def failed(self, problem: str) -> None:
        self._source.failed(problem)

    def say(self, news: str) -> None:
        self._source.say(news)

    def count(self, calls: Mapping[tuple[KnownKernel, Choice], int]) -> None:
        with self._counting:
            for (known, choice), count in calls.items():
                if not known.is_apart(choice):
                    choice.calls += count
                elif known.members_hit:
                    continue  # it is no miss, and its members are counted
                self._unreported[choice] = known

    def report(self, wait: bool) -> None:
        self._notice_a_fork()
        with self._counting:
            unreported, self._unreported = self._unreported, {}
            self._next_report = time.monotonic() + _REPORT_EVERY_S
            # A kernel's state is read from the last of its runs, so its current choice must come last.
            in_order = sorted(unreported.items(), key=lambda pair: pair[0] is pair[1].choice)
            runs = [known.take_runs(choice) for choice, known in in_order]
        if runs:
            self._source.report(runs, wait)

    def _note(self, changed: Iterable[KnownKernel]) -> None:
        self.count({(known, known.choice): 0 for known in changed})

    def _notice_a_fork(self) -> None:
        """In a new fork, drop the inherited counts. The parent reports what ran before the fork."""
        if self._pid != os.getpid():
            self._pid, self._counting = os.getpid(), threading.Lock()  # another thread may have held the old one
            for choice in self._unreported:
                choice.calls = 0


class _Served:
    """The choices that one compiled schedule runs."""

    def __init__(self, steps: Steps, kernels: Sequence[KnownKernel]) -> None:
        self._steps, self._generation = steps, steps.generation
        self._calls = Counter((known, known.choice) for known in kernels)
        self.flags = kernels[0].builder.target.flags
        self.devices = {known.device for known, choice in self._calls if choice.offer}

    def is_stale(self) -> bool:
        """Whether one of its kernels has got a new program since this was last asked."""
        before, self._generation = self._generation, self._steps.generation
        return before != self._generation and any(choice is not known.choice for known, choice in self._calls)

    def count_a_run(self) -> None:
        self._steps.count(self._calls)
