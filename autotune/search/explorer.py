"""The search loop for one kernel: keep the compile pool fed with a strategy's proposals, and measure what is ready."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from autotune.compiler.program import Subject
from autotune.learn.model import History, Landscape
from autotune.measure.lab import Lab
from autotune.measure.pool import Task
from autotune.search.problem import Problem, Proposal, Strategy, leader
from autotune.types import Opts, Search, Trial

_PATIENCE_S = 0.6


class Explorer:
    def __init__(
        self,
        lab: Lab,
        subject: Subject,
        history: History,
        search: Search,
        strategy: Strategy,
        relatives: Sequence[History] = (),
    ) -> None:
        self._lab, self._subject, self._search, self._strategy = lab, subject, search, strategy
        self._relatives, self._default_s = relatives, history.default_s
        self._landscape: Landscape = history.landscape
        self.trials = list(history.trials)
        tried = {trial.opts for trial in self.trials}
        self._pending = [task for task in lab.pool.made_ahead(subject) if task.opts not in tried]
        self._owed = not self._pending  # whoever chose this kernel gets one trial of it, whatever that promises

    @property
    def history(self) -> History:
        return History(self._landscape, self.trials, self._default_s)

    def promise(self) -> float | None:
        """What the next candidate would be worth, or None if the strategy has run out."""
        proposal = self._next_proposal()
        return proposal.promise if proposal else None

    def feed(self, wanted: Callable[[float], bool]) -> None:
        """Propose until every pool process has a candidate, or `wanted` turns down the next one's promise."""
        # On a GPU nothing pauses the pool, so a second row of candidates keeps the device from waiting.
        depth = self._lab.pool.size * (1 if self._lab.device.on_host_cores else 2)
        while len(self._pending) < depth:
            proposal = self._next_proposal()
            if proposal is None or not (wanted(proposal.promise) or self._owed):
                return
            self._owed = False
            self._pending.append(self._task(proposal))
            self._lab.pool.request(self._pending[-1], urgent=True)

    def compile_ahead(self) -> None:
        """Have an idle process compile one candidate. The pool keeps it for this kernel's next slice."""
        if len(self._pending) < self._lab.pool.size and (proposal := self._next_proposal()):
            self._lab.pool.request_ahead(self._task(proposal))

    def next_ready(
        self, give_up: Callable[[], bool], meanwhile: Callable[[], None] = lambda: None, may_leave: bool = False
    ) -> Opts | None:
        """Wait for a pending candidate to compile. None if there is none, or once `give_up` says so.

        With `may_leave`, also None when the last ones keep the rest of the pool waiting. They stay in the pool, for
        this kernel's next slice.
        """
        patience = time.monotonic() + _PATIENCE_S
        while self._pending and not give_up():
            if may_leave and time.monotonic() > patience:
                may_leave = False
                if len(self._pending) <= self._lab.pool.size // 2 and self._next_proposal():
                    for task in self._pending:
                        self._lab.pool.request_ahead(task)
                    return None
            for task in self._pending:
                self._lab.pool.request(task)  # its result may have been pushed out of the pool's cache
            meanwhile()
            if task_done := self._lab.pool.first_done(self._pending, timeout=0.03):
                self._pending.remove(task_done)
                return task_done.opts
        self._lab.pool.withdraw(self._pending)
        self._pending = []
        return None

    def measure(self, opts: Opts) -> Trial:
        trial = self._lab.trial(self._subject, opts, self.trials, leader(self.trials), self._default_s)
        self.trials.append(replace(trial, search=self._search.key))
        return self.trials[-1]

    def run(self, while_: Callable[[], bool]) -> None:
        """Search with no store: propose for as long as `while_` holds, and measure all that was proposed."""
        while True:
            if while_():
                self.feed(lambda _: True)
            if (opts := self.next_ready(give_up=lambda: False)) is None:
                return
            self.measure(opts)

    def _next_proposal(self) -> Proposal | None:
        pending = [task.opts or () for task in self._pending]
        return next(self._strategy(Problem(self.history, self._search, self._relatives, pending)), None)

    def _task(self, proposal: Proposal) -> Task:
        return Task("lower", self._subject, self._landscape.space.opts(proposal.plan))
