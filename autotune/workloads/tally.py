"""Add a run's sightings up into a workload."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from autotune.model.kernel import Flags, Kernel, WeightBuffers
from autotune.model.target import Target
from autotune.model.workload import Entry, Sighting, Workload
from autotune.workloads import startup


class Tally:
    def __init__(self, on_new: Callable[[Sighting], None] = lambda seen: None) -> None:
        self._on_new = on_new
        self._first: dict[tuple[bytes, Flags], Sighting] = {}
        self._calls: Counter[tuple[bytes, Flags]] = Counter()
        self._values: defaultdict[tuple[bytes, Flags], dict[str, Counter[int]]] = defaultdict(dict)
        self._weights: dict[tuple[bytes, Flags], WeightBuffers] = {}  # as in the largest step
        self._steps: defaultdict[tuple[bytes, Flags], startup.Steps] = defaultdict(startup.Steps)
        self._step = 0
        self._startup: set[tuple[bytes, Flags]] = set()  # as their sightings say
        self._refused: dict[str, None] = {}
        self._ungrouped: Tally | None = None  # from the first group on: the same, with members in place of groups
        self.count_as = 1  # how many runs each one that is seen stands for
        self.tinygrad: tuple[str, ...] = ()  # these two are as in Workload
        self.origin: Target | None = None
        self.script = ""  # of the process that ran the first kernel

    @property
    def kernels(self) -> int:
        return len(self._first)

    def add(self, sightings: Iterable[Sighting]) -> None:
        """The kernels of one step."""
        sightings = list(sightings)
        if self._ungrouped is None and any(seen.members for seen in sightings):
            self._ungrouped = copy.deepcopy(self, {id(self._on_new): lambda seen: None})
        if self._ungrouped is not None:
            self._ungrouped.count_as = self.count_as
            self._ungrouped.add(each for seen in sightings for each in seen.ungrouped())
        self._step += 1
        for seen in sightings:
            if seen.refusal:
                self._refused[f"{seen.label} {seen.shape}: {seen.refusal}"] = None
                continue
            key = seen.data, seen.flags
            if key not in self._first:
                self._first[key] = seen
                self._on_new(seen)
            if seen.startup:
                self._startup.add(key)
            self._calls[key] += seen.calls * self.count_as
            self._steps[key].note(self._step)
            self._weights[key] = max(
                self._weights.get(key, seen.weights), seen.weights, key=lambda each: each.step_bytes
            )
            for name, value in seen.values.items():
                self._values[key].setdefault(name, Counter())[value] += seen.calls

    def workload(self, name: str, is_a_program: bool = False) -> Workload:
        """In a program, the order of the steps shows which kernels only set it up."""
        entries, kernels = [], {}
        for key, seen in self._first.items():
            kernel = kernels[seen.data] = Kernel(seen.data)
            bindings = tuple(sorted((variable, _median(counts)) for variable, counts in self._values[key].items()))
            usage = seen.flags, bindings, self._weights[key], seen.line, seen.backward, key in self._startup
            entries.append(Entry(kernel.key, self._calls[key], seen.label, seen.shape, *usage))
        if is_a_program:
            entries = startup.marked(entries, [self._steps[key] for key in self._first])
        found = Workload(
            name, tuple(entries), tuple(kernels.values()), tuple(self._refused), self.tinygrad, self.origin
        )
        if self._ungrouped is None:
            return found
        apart = self._ungrouped.workload(name, is_a_program)
        every = tuple(dict.fromkeys((*apart.kernels, *found.kernels)))
        return replace(found, entries=apart.entries, kernels=every, grouped=found.entries)


def _median(counts: Counter[int]) -> int:
    """The median among the values that the program really used. A mean might break a variable's `multiple_of`."""
    left = counts.total() / 2
    return next(value for value in sorted(counts) if (left := left - counts[value]) < 0)
