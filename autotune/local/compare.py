"""`autotune compare`: methods side by side, kernel by kernel. It uses no stored trial or record, and stores none."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from autotune.model.candidate import BARE, DEFAULT, Candidate
from autotune.model.program import KernelInstance, Program
from autotune.model.submission import STRATEGIES, Search
from autotune.model.workload import Entry, Workload
from autotune.system.child import ChildError
from autotune.tune.cost.history import History
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.measure.device_lock import DeviceLock
from autotune.tune.measure.measurer import Measurer, Untunable
from autotune.tune.search import strategies
from autotune.tune.search.joint import JointSearch
from autotune.tune.search.kernel_search import KernelSearch, Method

FIXED_METHODS = ("raw", "heuristic", "tc")
METHODS = (*FIXED_METHODS, *STRATEGIES)


@dataclass(frozen=True)
class MethodResult:
    method: str
    seconds: float | None = None
    gflops: float | None = None
    trials: int = 0
    search_s: float = 0.0
    opts: tuple[str, ...] = ()
    note: str = ""  # why it has no time
    source: str | None = None
    kind: str = "opts"
    recipe: str = ""


@dataclass(frozen=True)
class KernelComparison:
    index: int
    kernel: str
    label: str
    shape: str
    calls: int
    default_s: float | None
    flops: float
    winner: str | None
    methods: tuple[MethodResult, ...]
    ast: str | None = None


@dataclass(frozen=True)
class LabelTime:
    label: str
    seconds: float
    share: float


@dataclass(frozen=True)
class Comparison:
    workload: str
    target: str
    budget_s: float
    kernels: tuple[KernelComparison, ...]
    totals: tuple[MethodResult, ...]  # where a method has no time for a kernel, the default's counts
    winner: str | None
    labels: tuple[LabelTime, ...]  # the ten that take the most time with each kernel's winner


@dataclass(frozen=True)
class _Compared:
    index: int
    entry: Entry
    instance: KernelInstance
    start: History | None
    failure: str = ""

    @property
    def model_seconds(self) -> float:
        return self.entry.calls * self.start.default_s if self.start else 0.0


class Comparer:
    def __init__(
        self, measurer: Measurer, methods: Sequence[str], how: Search, checkpoint: bytes, with_source: bool
    ) -> None:
        self._measurer, self._methods, self._how, self._with_source = measurer, methods, how, with_source
        self._checkpoint, self._device_lock = checkpoint, DeviceLock(measurer.device)
        self._seen: dict[str, list[History]] = {method: [] for method in methods}  # each method's own trials

    def compare(
        self, workload: Workload, indices: Sequence[int], budget_s: float, on_kernel: Callable[[KernelComparison], None]
    ) -> Comparison:
        """Each method gets `budget_s`, shared among the kernels by their part in the model's time."""
        kernels = {kernel.key: kernel for kernel in workload.kernels}
        entries = [(index, workload.entries[index]) for index in indices]
        instances = [KernelInstance.of(kernels[entry.kernel], entry) for _, entry in entries]
        rows = []
        with self._device_lock.held_and_renewed():
            all_compared = [
                self._prepare(index, entry, instance) for (index, entry), instance in zip(entries, instances)
            ]
            total_s = sum(compared.model_seconds for compared in all_compared) or 1.0
            for compared in all_compared:
                rows.append(self._compare_one(compared, budget_s * compared.model_seconds / total_s))
                on_kernel(rows[-1])
        totals = tuple(_total(method, at, rows) for at, method in enumerate(self._methods))
        target = str(self._measurer.device.target)
        return Comparison(workload.name, target, budget_s, tuple(rows), totals, _winner(totals), _labels(rows))

    def _prepare(self, index: int, entry: Entry, instance: KernelInstance) -> _Compared:
        try:
            structure, default, seconds = self._measurer.baseline(instance)
        except Untunable as error:
            return _Compared(index, entry, instance, None, str(error))
        return _Compared(index, entry, instance, History(ScoredSpace(structure), [default], seconds))

    def _compare_one(self, compared: _Compared, budget_s: float) -> KernelComparison:
        entry, flops = compared.entry, compared.start.scored.space.structure.flops if compared.start else 0.0
        picks = [self._pick(method, compared, budget_s) for method in self._methods]
        times = self._measurer.time_together(compared.instance, [program for _, program in picks if program])
        results = tuple(
            replace(
                result,
                seconds=times[program.code],
                gflops=flops / times[program.code] / 1e9,
                opts=tuple(map(str, program.opts)),
                kind=program.candidate.kind,
                recipe=str(program.recipe or ""),
                source=program.source if self._with_source else None,
            )
            if program and program.code in times
            else replace(result, note=result.note or "it failed to run")
            for result, program in picks
        )
        ast = self._measurer.text(compared.instance) if self._with_source and compared.start else None
        default_s = compared.start.default_s if compared.start else None
        return KernelComparison(
            compared.index,
            entry.kernel,
            entry.label,
            entry.shape,
            entry.calls,
            default_s,
            flops,
            _winner(results),
            results,
            ast,
        )

    def _pick(self, method: str, compared: _Compared, budget_s: float) -> tuple[MethodResult, Program | None]:
        if compared.start is None:
            return MethodResult(method, note=f"skipped: {compared.failure}"), None
        result = MethodResult(method)
        candidate = DEFAULT
        try:
            if method == "raw":
                candidate = BARE
            elif method == "tc":
                if not (choices := compared.start.scored.space.structure.tensor_cores):
                    return replace(result, note="does not apply: no tensor core fits this kernel here"), None
                candidate = Candidate((choices[0][0],))
            elif method != "heuristic":
                result, candidate = self._search(method, compared.instance, compared.start, budget_s)
            return result, self._measurer.program(compared.instance, candidate)
        except (ChildError, Untunable) as error:
            return replace(result, note=f"failed: {error}"), None

    def _search(
        self, method: str, instance: KernelInstance, start: History, budget_s: float
    ) -> tuple[MethodResult, Candidate]:
        self._measurer.pool.forget_candidates()  # or a later method would get an earlier one's lowering for nothing
        seen, began = self._seen[method], time.monotonic()
        relatives = start.nearest(seen)
        how, strategy = replace(self._how, strategy=method), strategies.load(method, self._checkpoint)
        kernel_search = KernelSearch(self._measurer, instance, start, Method(how, strategy), lambda: relatives)
        JointSearch(self._measurer, [kernel_search]).measure_all(go_on=lambda: time.monotonic() - began < budget_s)
        result = MethodResult(method, trials=len(kernel_search.trials) - 1, search_s=time.monotonic() - began)
        seen.append(kernel_search.history)
        while (best := kernel_search.best).ratio < 1:
            if not (failure := self._measurer.verify(instance, best.candidate, start.default_s)):
                return result, best.candidate
            kernel_search.trials.append(failure)
        return result, DEFAULT


def _winner(results: Sequence[MethodResult]) -> str | None:
    timed = [result for result in results if result.seconds]
    return min(timed, key=lambda result: result.seconds or 0).method if timed else None


def _total(method: str, at: int, rows: Sequence[KernelComparison]) -> MethodResult:
    """One method's result for the whole model."""
    results = [row.methods[at] for row in rows]
    if not any(result.seconds for result in results):
        return MethodResult(method, note=results[0].note)
    seconds = sum(row.calls * (result.seconds or row.default_s or 0) for row, result in zip(rows, results))
    missing = sum(result.seconds is None for result in results)
    return MethodResult(
        method,
        seconds,
        gflops=sum(row.calls * row.flops for row in rows) / seconds / 1e9,
        trials=sum(result.trials for result in results),
        search_s=sum(result.search_s for result in results),
        note=f"{missing} kernels count at their default's time" if missing else "",
    )


def _labels(rows: Sequence[KernelComparison]) -> tuple[LabelTime, ...]:
    seconds: Counter[str] = Counter()
    for row in rows:
        best = min((result.seconds for result in row.methods if result.seconds), default=row.default_s or 0)
        seconds[row.label] += row.calls * best  # type: ignore[assignment]
    total = seconds.total() or 1
    return tuple(LabelTime(label, spent, spent / total) for label, spent in seconds.most_common(10))
