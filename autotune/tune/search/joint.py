"""Search several kernels at once: each free compile process gets the candidate that promises the model the most."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

from autotune.model.candidate import Candidate
from autotune.tune.measure.measurer import Measurer
from autotune.tune.search.kernel_search import KernelSearch

_LONGEST_WAIT_S = 0.2  # a result or an answer ends a wait at once. This is for noticing a signal, or that time is up
_PATIENCE_S = 0.4  # at the end, how long a large pool waits for its last few candidates


class JointSearch:
    def __init__(
        self, measurer: Measurer, searches: Sequence[KernelSearch], least_rate: float = -1, ask_early: bool = False
    ) -> None:
        """The first kernel gets one trial however little that promises, so that a search always moves on.

        With `ask_early`, strategies are asked before the pool has room. That suits those that run in the background.
        """
        self._pool, self.searches, self._least_rate, self._ask_early = (
            measurer.pool,
            list(searches),
            least_rate,
            ask_early,
        )
        # On a GPU nothing pauses the pool, so more candidates wait, to cover for a worker that is busy elsewhere.
        self._depth = measurer.pool.size if measurer.device.on_host_cores else measurer.pool.size * 3 // 2
        self._owed = None if any(each.compiling for each in searches) else next(iter(searches), None)

    def compiled(
        self, go_on: Callable[[], bool], give_up: Callable[[], bool] = lambda: False, may_leave: bool = False
    ) -> Iterator[tuple[KernelSearch, Candidate]]:
        """Yields each candidate that is ready to be measured. New ones are started for as long as `go_on` holds.

        After that it waits for those that were started, or with `may_leave`, leaves them in the pool for later.
        """
        deadline, any_made = None, False
        while not give_up():
            if feeding := deadline is None and (self._owed is not None or go_on()):
                self.feed()
            elif any_made and may_leave:
                return
            elif any_made and deadline is None:
                deadline = time.monotonic() + _PATIENCE_S
                self._withdraw()
            owners = {task: each for each in self.searches for task in each.compiling}
            if not owners and not (feeding and any(each.is_waiting for each in self.searches)):
                return
            if deadline and time.monotonic() > deadline and len(owners) <= self._pool.size // 2 > 1:
                break
            if task := self._pool.first_done(owners, _LONGEST_WAIT_S):
                del owners[task].compiling[task]
                any_made = True
                yield owners[task], task.candidate
        self._withdraw()
        for each in self.searches:
            each.compiling.clear()

    def measure_all(self, go_on: Callable[[], bool]) -> None:
        """Run the whole search here, storing nothing."""
        for search, candidate in self.compiled(go_on):
            search.measure(candidate)
        for error in (each.error for each in self.searches if each.error):
            raise error

    def feed(self) -> None:
        """Fill the pool with the most promising candidates."""
        for each in self.searches:
            each.collect()
        while sum(len(each.compiling) for each in self.searches) < self._depth and self._take_a_step():
            pass
        for each in self.searches if self._ask_early else ():
            if each.should_ask:
                each.ask()

    def drop(self, search: KernelSearch) -> None:
        self._pool.withdraw(search.compiling)
        self.searches.remove(search)
        self._owed = None

    def _take_a_step(self) -> bool:
        """Ask the most promising kernel's strategy, or compile its candidate. False if there is nothing to do now."""
        open_to_more = (each for each in self.searches if not each.has_had_its_turn)
        for each in sorted(open_to_more, key=lambda each: (each is not self._owed, -each.rate)):
            if each.should_ask:
                each.ask()
                return True
            if each.has_candidate and (each is self._owed or each.rate > self._least_rate):
                each.compile_next()
                self._owed = None
                return True
            if each.is_waiting and not self._pool.idle:
                return False  # wait for this kernel's candidates, which promise more than the others'
            if each is self._owed and not each.is_waiting:
                self._owed = None  # it has run out
        return False

    def _withdraw(self) -> None:
        """Drop the candidates that no process has started on."""
        for each in self.searches:
            for task in self._pool.withdraw(each.compiling):
                del each.compiling[task]
