"""Tell the kernels that only set a program up, such as a rotary table's, from those of its loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.model.workload import Entry

_LEAST_TURNS = 3  # of a loop
_LEAST_LOOP_SHARE = 0.01  # of the set-up's iterations. Beside a smaller loop, what ran once is the program's real work


@dataclass
class Steps:
    """The steps of a program that a kernel ran in. A step is one realize, or one call of a TinyJit."""

    count: int = 0
    latest: tuple[int, ...] = ()  # the numbers of the last two

    def note(self, step: int) -> None:
        self.count, self.latest = self.count + 1, (*self.latest[-1:], step)


def marked(entries: Sequence[Entry], steps: Sequence[Steps]) -> list[Entry]:
    """A kernel sets up if it ran in one step only, and the loop's heaviest kernel then ran in two more.

    A reduction that ran several times in that step is taken for a layer of a model, such as an encoder's.
    """
    loop = [(entry, its) for entry, its in zip(entries, steps) if its.count >= _LEAST_TURNS]
    if not loop:
        return list(entries)
    steady_from = max(loop, key=lambda pair: pair[0].iterations)[1].latest[0]
    setting_up = {
        entry
        for entry, its in zip(entries, steps)
        if its.count == 1 and its.latest[0] < steady_from and not (entry.calls > 1 and entry.has_reduction)
    }
    if sum(entry.iterations for entry, _ in loop) < _LEAST_LOOP_SHARE * sum(entry.iterations for entry in setting_up):
        return list(entries)
    return [replace(entry, startup=entry in setting_up) for entry in entries]
