"""One kernel's search: its trials, the candidates that are being compiled, and those that its strategy wants next."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from autotune.model.candidate import Candidate
from autotune.model.program import KernelInstance
from autotune.model.progress import FIRST_PROMISE
from autotune.model.submission import Search
from autotune.model.trial import Trial
from autotune.tune.cost.history import History
from autotune.tune.measure.measurer import Measurer
from autotune.tune.measure.pool import Task
from autotune.tune.search.problem import Problem, Prospect, Strategy
from autotune.tune.search.proposers import Proposers
from autotune.tune.search.trials import fastest, leader


@dataclass(frozen=True)
class Method:
    """What the kernels of one search have in common."""

    search: Search
    strategy: Strategy
    proposers: Proposers = Proposers()  # noqa: RUF009 - with no process, it holds nothing
    policy: bytes = b""


class KernelSearch:
    def __init__(
        self,
        measurer: Measurer,
        instance: KernelInstance,
        history: History,
        method: Method,
        relatives: Callable[[], Sequence[History]] = tuple,
    ) -> None:
        self._measurer, self.instance, self._start, self._method, self._relatives = (
            measurer,
            instance,
            history,
            method,
            relatives,
        )
        self.trials = [*history.trials, *history.recipe_trials]  # only ever appended to
        self.calls, self.floor_s = 1, 0.0  # how often the model runs it, and the least time that it could take
        self.last_promise = FIRST_PROMISE  # stands in until the strategy has answered
        self.most_trials = math.inf  # for now
        self.compiling: dict[Task, float] = {}  # each with its promise
        self.error: BaseException | None = None  # what stopped its strategy
        self._batch_size = max(1, measurer.pool.size // 4)
        self._proposed: list[Prospect] = []
        self._answer: Future[list[Prospect]] | None = None
        self._asked_at: tuple[int, Candidate] | None = None  # how many trials there were, and which was the leader
        self._ran_out = False
        self._best: tuple[int, Trial] | None = None  # with the number of trials that it is the best of
        if method.search.tries_recipes:
            measurer.prepare_seeds(instance)

    @property
    def history(self) -> History:
        return self._start.with_trials(self.trials)

    @property
    def best(self) -> Trial:
        """The trial that this search has to beat."""
        if self._best is None or self._best[0] != len(self.trials):
            self._best = len(self.trials), (fastest if self._method.search.tries_recipes else leader)(self.trials)
        return self._best[1]

    @property
    def promise(self) -> float:
        """What its next candidate is worth, as far as that is known. 0 if there is none."""
        if self._proposed:
            return self._proposed[0].promise
        return 0.0 if self.error or (self._ran_out and not self.should_ask) else self.last_promise

    @property
    def rate(self) -> float:
        """The seconds of the model's time that a second of its search is expected to save."""
        return self.promise * self.calls * max(0.0, self._start.default_s * self.best.ratio - self.floor_s)

    @property
    def has_candidate(self) -> bool:
        return bool(self._proposed)

    @property
    def has_had_its_turn(self) -> bool:
        return len(self.trials) + len(self.compiling) >= self.most_trials

    @property
    def is_waiting(self) -> bool:
        return self._answer is not None

    @property
    def should_ask(self) -> bool:
        """Whether its strategy has nothing left on offer, or would now offer something else."""
        if self.is_waiting or self.error:
            return False
        if self._asked_at is None:
            return True
        news = len(self.trials) - self._asked_at[0]
        if self._ran_out and not self._proposed:
            return news > 0
        return not self._proposed or news >= self._batch_size or self.best.candidate != self._asked_at[1]

    def ask(self) -> None:
        method, pending = self._method, [task.candidate for task in self.compiling]
        seeds = self._measurer.seeds(self.instance) if method.search.tries_recipes else ()
        problem = Problem(self.history, method.search, self._relatives(), (), method.policy, seeds).with_pending(
            pending
        )
        self._asked_at = len(self.trials), self.best.candidate
        self._answer = method.proposers.ask(method.strategy, problem, self._batch_size)
        self._answer.add_done_callback(lambda _: self._measurer.pool.wake())
        self.collect()

    def collect(self) -> None:
        """Take in the strategy's answer, if it has come."""
        if self._answer is None or not self._answer.done():
            return
        answer, self._answer = self._answer, None
        self.error = answer.exception()
        found = [] if self.error else answer.result()
        taken = {*(trial.candidate for trial in self.trials), *(task.candidate for task in self.compiling)}
        self._proposed = [each for each in found if each.candidate not in taken]
        self._ran_out = not self._proposed  # it is asked again after the next trial, and never in a loop

    def compile_next(self) -> None:
        prospect = self._proposed.pop(0)
        task = Task("lower", self.instance, prospect.candidate)
        self.compiling[task] = self.last_promise = prospect.promise
        self._measurer.pool.request(task)

    def measure(self, candidate: Candidate) -> Trial:
        beside = self.best if candidate.recipe else leader(self.trials)
        trial = self._measurer.trial(self.instance, candidate, self.trials, beside, self._start.default_s)
        self.trials.append(replace(trial, search=self._method.search.key, beside=beside.code))
        return self.trials[-1]
