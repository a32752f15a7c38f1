"""Choose the cases on which a kernel is checked, by trying them on a program that is taken to be right."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from autotune.tune.measure import extremes, needles, outputs
from autotune.tune.measure.cases import USUAL, Case, Fill, Needles, Size
from autotune.tune.measure.loaded import LoadedKernel, Outputs

# A small kernel gets more cases. Together they may take about this many iterations and elements.
_WORK, _MOST_ROUNDS, _MOST_WIDE_FILLS = 10_000_000, 64, 4
_LEAST_NEEDLES = 16
_CLEARLY = 4  # tolerances by which a needle must move an output
_ENOUGH_SHARE = 0.4  # of the outputs. Once a kind of needle moves this many, no other kind is tried


def choose(kernel: LoadedKernel, run: Callable[[Case], Outputs]) -> list[Case]:
    """The cases to check. There are none if the output ignores the inputs, since no comparison could then fail."""
    buffers = kernel.buffers
    affordable = _WORK // (buffers.operands.iterations() + sum(slot.size for slot in buffers.slots))
    cases = [USUAL, Case(Fill.SIGNED), *[Case(Fill.NEGATIVE)] * (not buffers.operands.is_layer)]
    if not buffers.operands.has_product:  # wide values overflow in one order of multiplying and not in another
        cases += [Case(Fill.WIDE, seed=seed) for seed in range(min(_MOST_WIDE_FILLS, 1 + affordable // 8))]
    if buffers.operands.has_integer_sum:
        cases.append(Case(Fill.SIGNED, whole_bytes=True))
    ends: tuple[Size, ...] = "least", "most"
    bounds = [size for size in ends if kernel.values(size) != kernel.values("usual")]
    cases += [Case(fill, size) for size in bounds for fill in (Fill.POSITIVE, Fill.SIGNED)]
    for load in range(len(buffers.operands.reduced_loads)):
        if kind := _best_kind(kernel, load, run):
            cases += _rounds(kernel, kind, "usual", min(affordable, _MOST_ROUNDS))
            cases += [case for size in bounds for case in _rounds(kernel, kind, size, 1)]

    def responds(case: Case) -> bool:
        return case.size == "usual" and kernel.error(run(case), run(USUAL), case) > 1

    if not buffers.operands.read or any(map(responds, cases[1:])):
        return cases + extremes.cases(buffers.operands, buffers.keeps_subnormals)
    return [*cases, Case(Fill.NOT_FINITE)] if responds(Case(Fill.NOT_FINITE)) else []


def _best_kind(kernel: LoadedKernel, load: int, run: Callable[[Case], Outputs]) -> Needles | None:
    """The kind of needle that moves the most outputs away from what the background alone gives."""
    operands, values = kernel.buffers.operands, kernel.values("usual")
    rows = operands.reduced_loads[load].rows(values)
    rounds = range(-(-4 // rows))
    movable = len(rounds) * operands.outputs(values) * min(1, needles.MOST_ROWS / rows)
    best, most_moved, limit = None, 0, _CLEARLY * kernel.tolerance(USUAL)
    for kind in (each._replace(load=load) for each in needles.kinds(operands.all_thresholds)):
        without = run(Case(needles=kind))
        runs = (run(Case(needles=kind._replace(round=number))) for number in rounds)
        moved = sum(outputs.count_off(ours, theirs, limit) for found in runs for ours, theirs in zip(found, without))
        if moved > most_moved:
            best, most_moved = kind, moved
        if moved >= _ENOUGH_SHARE * movable:
            break
    return best


def _rounds(kernel: LoadedKernel, kind: Needles, size: Size, most: int) -> Iterator[Case]:
    load, values = kernel.buffers.operands.reduced_loads[kind.load], kernel.values(size)
    count = max(-(-_LEAST_NEEDLES // load.rows(values)), min(most, needles.rounds_to_cover(load, values)))
    # The background alone is a case too: a count may be of the elements that are not needles.
    return (Case(size=size, needles=kind._replace(round=number)) for number in (None, *range(count)))
